"""What vLLM will take on each of its devices. The plan is made before vLLM starts, so this is an estimate."""

import math
from typing import Any

from safetensors import safe_open
from vllm.config import ModelConfig

from omni_core.device.budget import BLOCK_SIZE, MemoryDemand
from omni_core.stage import StageContext
from omni_models.vllm_shim import Thinker

PROCESS_BYTES = 2 << 30
"""Allowed for vLLM's own device context, activations, graphs and libraries."""
SPARE_TOKENS = 512
"""vLLM's blocks are larger than the planner's, and it keeps one for itself."""


def need(
    context: StageContext, thinker: Thinker, model: ModelConfig, length: int, slots: int
) -> MemoryDemand:
    options, itemsize = context.options, context.device.dtype.itemsize
    ranks = options.tensor_parallel_size
    kv_itemsize = 1 if "8" in options.kv_cache_dtype else itemsize
    layer = 2 * max(1, model.get_total_num_kv_heads() // ranks) * model.get_head_size() * kv_itemsize
    token = layer * model.get_total_num_hidden_layers()
    if thinker.state_layer is not None:
        # States take whole blocks of the same pool, and fill only one layer's page of each.
        token *= 1 + 2 ** max(0, math.ceil(math.log2(model.get_hidden_size() * itemsize / layer)))
    return MemoryDemand(
        weights=_weights(context, thinker, model) // ranks,
        working=PROCESS_BYTES + length * thinker.media_width * itemsize,
        slots=SPARE_TOKENS * token,
        block_bytes=BLOCK_SIZE * token,
        max_model_len=length,
        max_num_seqs=slots,
        may_shrink=options.max_model_len is None,
        cache_bytes=options.kv_cache_memory_bytes,
    )


def _weights(context: StageContext, thinker: Thinker, model: ModelConfig) -> int:
    itemsize = context.device.dtype.itemsize
    # Quantizing at load time leaves at most a byte for each number of a layer's matrices.
    at_load = context.options.quantization and not getattr(model.hf_config, "quantization_config", None)
    in_layers = 1 if at_load else itemsize
    if context.options.load_format == "dummy":
        return _from_config(model.hf_text_config, model.get_head_size(), itemsize, in_layers)
    total, prefixes = 0, ("thinker.model.", "thinker.lm_head.") if thinker.media_width else ("",)
    for path in thinker.folder.glob("model*.safetensors"):
        with safe_open(path, framework="pt") as file:
            for name in (name for name in file.keys() if name.startswith(prefixes)):  # noqa: SIM118
                tensor = file.get_slice(name)
                if tensor.get_dtype() in ("F32", "F16", "BF16"):
                    size = in_layers if ".layers." in name else itemsize
                else:
                    size = 4 if tensor.get_dtype() == "I32" else 1
                total += math.prod(tensor.get_shape()) * size
    return total


def _from_config(config: Any, head: int, itemsize: int, in_layers: int) -> int:
    heads = config.num_attention_heads + getattr(config, "num_key_value_heads", config.num_attention_heads)
    experts = getattr(config, "num_experts", 0) * getattr(config, "moe_intermediate_size", 0)
    mlp = experts or getattr(config, "intermediate_size", 4 * config.hidden_size)
    layers = config.num_hidden_layers * (2 * heads * head + 3 * mlp) * in_layers
    return config.hidden_size * (layers + 2 * config.vocab_size * itemsize)
