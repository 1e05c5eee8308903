"""LoRA adapters for the small checkpoints, written by PEFT, and the models that PEFT merges them into."""

import warnings
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from omni_core.outputs import Audio, Text
from testing.checkpoints import trained

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def trainable(family, folder):
    """The model as a trainer holds it. Qwen3-TTS's reference needs an environment of its own, so its stand-in
    has the talker's tensors under the reference's names, in layers of the same kinds, and cannot be run."""
    if family in trained.CLASSES:
        return getattr(transformers, trained.CLASSES[family]).from_pretrained(folder)
    root, tensors = nn.Module(), load_file(Path(folder, "model.safetensors"))
    for name, tensor in tensors.items():
        *path, last, kind = name.split(".")
        if path[0] == "talker" and kind == "weight" and tensor.dim() == 2 and "embedding" not in name:
            parent = root
            for step in path:
                if not hasattr(parent, step):
                    parent.add_module(step, nn.Module())
                parent = getattr(parent, step)
            parent.add_module(last, layer := nn.Linear(*tensor.T.shape, bias=False))
            layer.weight.data = tensor.clone()
    return root


def linear_layers(model, *parts):
    """The names of the linear layers in these parts, but not in their encoders."""
    layers = (name for name, module in model.named_modules() if isinstance(module, nn.Linear))
    return [
        name
        for name in layers
        if name.startswith(parts) and not {"visual", "audio_tower"} & {*name.split(".")}
    ]


def write(model, folder, seed=0, only=("",), **settings):
    """Save an adapter for `model`, which is left as it was. B is random in the layers whose names begin with
    one of `only`, and zero in the others, as in layers that a training never reached."""
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 8} | settings))
        for name, tensor in adapted.named_parameters():
            if ".lora_B." in name and name.removeprefix("base_model.model.").startswith(only):
                tensor.data.normal_(0, 0.1)
        # PEFT would ask for the embeddings, which a whole Omni model does not name.
        adapted.save_pretrained(folder, save_embedding_layers=not hasattr(model, "thinker") and "auto")
        _plain(adapted.unload())
    return str(folder)


def merge(model, folder, scale=1.0):
    """PEFT's merge of a saved adapter into `model`, in place."""
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.PeftModel.from_pretrained(model, folder)
        for layer in adapted.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.scale_layer(scale)
        return _plain(adapted.merge_and_unload())


async def answer(engine, request):
    return await read(engine.submit(engine.plan(request)))


async def read(stream):
    """Token ids, codes and samples, as `Chain.answer` gives them."""
    said = [item async for _, item in stream]
    sounds = [item for item in said if isinstance(item, Audio)]
    return (
        [id for item in said if isinstance(item, Text) for id in item.token_ids],
        [row for item in sounds if item.codes is not None for row in item.codes.tolist()],
        np.concatenate([np.zeros(0), *(item.samples for item in sounds)]),
    )


def _plain(model):
    vars(model).pop("peft_config", None)
    return model.eval()
