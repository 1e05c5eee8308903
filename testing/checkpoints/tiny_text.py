"""A small language model with random weights, as Transformers saves it."""

import torch
import transformers


def write(folder, kind="llama", shard="1GB", **settings):
    """A fresh model has zero biases and unit norms, which would hide a tensor that is never read."""
    config = transformers.AutoConfig.for_model(kind, num_key_value_heads=2, **settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        for name, tensor in model.named_parameters():
            tensor.data.normal_(float("norm" in name), 0.2)
    model.save_pretrained(folder, max_shard_size=shard)
    return model
