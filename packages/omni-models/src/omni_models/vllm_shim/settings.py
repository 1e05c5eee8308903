"""Translates a stage's options, and a request's, into vLLM's, and estimates the memory that it will take."""

import math
import random
from collections.abc import Iterator
from typing import Any

import torch
from safetensors import safe_open
from vllm import SamplingParams
from vllm.config import KVTransferConfig, ModelConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind

from omni_core.device.budget import BLOCK_SIZE, MemoryDemand
from omni_core.errors import ConfigError, InvalidRequestError
from omni_core.runners.autoregressive.sequence import Sequence
from omni_core.sampling import MAX_LOGPROBS
from omni_core.stage import StageContext
from omni_models.vllm_shim import ARCHITECTURE, Thinker

PROCESS_BYTES = 2 << 30
"""The memory allowed for vLLM's own device context, activations, graphs and libraries."""
SPARE_TOKENS = 512
"""Extra KV cache tokens: vLLM's blocks are larger than the planner's, and it keeps one for itself."""


def engine_arguments(context: StageContext, thinker: Thinker) -> AsyncEngineArgs:
    """vLLM's arguments, except for those that the memory plan decides."""
    options, device = context.options, context.device
    slots, tokens = (128, 2048) if device.is_gpu else (16, 256)
    slots = options.max_num_seqs or min(slots, options.max_num_batched_tokens or slots)
    return AsyncEngineArgs(
        model=str(thinker.folder),
        skip_tokenizer_init=True,  # The handler makes the text, as on the native runner.
        generation_config="vllm",
        dtype=str(device.dtype).removeprefix("torch."),
        load_format=options.load_format,
        tensor_parallel_size=options.tensor_parallel_size,
        quantization=options.quantization,
        kv_cache_dtype=options.kv_cache_dtype,
        enforce_eager=not device.uses_graphs,
        max_model_len=options.max_model_len,
        max_num_seqs=slots,
        max_num_batched_tokens=options.max_num_batched_tokens
        or (max(tokens, 2 * slots) if options.enable_chunked_prefill else None),
        enable_prefix_caching=options.enable_prefix_caching,
        enable_chunked_prefill=options.enable_chunked_prefill,
        scheduling_policy="priority",
        seed=(random.getrandbits(32) if options.seed is None else options.seed) % 2**32,
        max_logprobs=MAX_LOGPROBS,
        disable_log_stats=True,
        use_tqdm_on_load=False,
        enable_sleep_mode=context.sleep_mode and device.is_gpu,
        worker_extension_cls="omni_models.vllm_shim.extension.Extension",
        **_devices(context),
        **_media(thinker),
        **_states(thinker),
    )


def sampling_parameters(sequence: Sequence, thinker: Thinker, extra: dict[str, Any]) -> SamplingParams:
    asked = sequence.job.sampling
    if asked.min_p and asked.temperature and thinker.state_layer is not None:
        raise InvalidRequestError(
            "vLLM takes no min_p while it gives hidden states to a talker. Use top_p or top_k.", "min_p"
        )
    for name in _refused(sequence, thinker):
        raise InvalidRequestError(
            f"{name} cannot be honoured on the vLLM engine. Leave it out, or start with engine='native'.",
            name.removeprefix("strict in "),
        )
    return SamplingParams(
        temperature=asked.temperature,
        top_p=asked.top_p,
        top_k=asked.top_k,
        min_p=asked.min_p,
        seed=None if asked.seed is None else asked.seed % 2**63,  # vLLM takes -1 for none.
        repetition_penalty=asked.repetition_penalty,
        presence_penalty=asked.presence_penalty,
        frequency_penalty=asked.frequency_penalty,
        max_tokens=sequence.limit,
        min_tokens=min(asked.min_tokens, sequence.limit),
        ignore_eos=True,  # The handler's end tokens count, not those that vLLM finds in the files.
        stop_token_ids=sorted(sequence.stop_ids),
        logprobs=asked.logprobs,
        prompt_logprobs=asked.prompt_logprobs,
        logit_bias=asked.logit_bias,
        allowed_token_ids=asked.allowed_token_ids,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        extra_args=extra or None,
    )


def _refused(sequence: Sequence, thinker: Thinker) -> Iterator[str]:
    """vLLM needs a tokenizer for words and grammars, and has none here. It gives hidden states through its
    speculative decoding, which takes no bias."""
    asked, grammar = sequence.job.sampling, sequence.handler.grammar
    if asked.bad_words:
        yield "bad_words"
    if grammar and grammar.is_promised:
        yield grammar.field if grammar.output else "strict in tools"
    if asked.logit_bias and thinker.state_layer is not None:
        yield "logit_bias"


def _devices(context: StageContext) -> dict[str, Any]:
    device, count = context.device.torch, context.options.tensor_parallel_size
    if current_platform.device_type != device.type:
        raise ConfigError(
            f"Stage '{context.name}' is on {device}, but this build of vLLM runs on "
            f"{current_platform.device_type or 'no device that is present'}. Change the device or the build."
        )
    if device.type == "cpu":
        return {}
    if device.index + count > torch.accelerator.device_count():
        raise ConfigError(
            f"tensor_parallel_size={count} needs {count} GPUs from {device} on, and PyTorch sees "
            f"{torch.accelerator.device_count()} in all. Lower it."
        )
    return {"device_ids": list(range(device.index, device.index + count))}


def check_ranks(context: StageContext, model: ModelConfig) -> None:
    """vLLM finds these only as it starts its ranks, and one of them by a bare assertion."""
    heads, kv_heads = model.hf_text_config.num_attention_heads, model.get_total_num_kv_heads()
    sizes = [n for n in range(1, heads + 1) if heads % n == 0 and max(n, kv_heads) % min(n, kv_heads) == 0]
    if (ranks := context.options.tensor_parallel_size) not in sizes:
        raise ConfigError(
            f"tensor_parallel_size={ranks} cannot split the {heads} attention heads and {kv_heads} KV heads "
            f"of stage '{context.name}' evenly. Use one of {', '.join(map(str, sizes))}.",
            "tensor_parallel_size",
        )


def ranks_on_device(context: StageContext) -> int:
    """How many ranks take their memory from the stage's device. On GPUs, each has its own."""
    return 1 if context.device.is_gpu else context.options.tensor_parallel_size


def _media(thinker: Thinker) -> dict[str, Any]:
    if not thinker.media_width:
        return {}
    return {
        "hf_overrides": {"architectures": [ARCHITECTURE]},
        "skip_mm_profiling": True,
        "mm_processor_cache_gb": 0,
    }


def _states(thinker: Thinker) -> dict[str, Any]:
    if thinker.state_layer is None:
        return {}
    return {
        "speculative_config": {
            "method": "extract_hidden_states",
            "num_speculative_tokens": 1,
            "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": [thinker.state_layer]}},
        },
        "kv_transfer_config": KVTransferConfig(
            kv_connector="StateConnector",
            kv_connector_module_path="omni_models.vllm_shim.states",
            kv_role="kv_producer",
        ),
        # The connector must know which rows a step computes, and a scheduler that runs ahead only guesses.
        "async_scheduling": False,
    }


def memory_demand(
    context: StageContext, thinker: Thinker, model: ModelConfig, length: int, slots: int
) -> MemoryDemand:
    """An estimate for each of vLLM's devices: the memory plan is made before vLLM starts."""
    options, itemsize = context.options, context.device.dtype.itemsize
    ranks, sharing = options.tensor_parallel_size, ranks_on_device(context)
    kv_itemsize = 1 if "8" in options.kv_cache_dtype else itemsize
    layer = 2 * max(1, model.get_total_num_kv_heads() // ranks) * model.get_head_size() * kv_itemsize
    token = layer * model.get_total_num_hidden_layers()
    if thinker.state_layer is not None:
        # States take whole blocks of the same pool, and fill only one layer's page of each.
        token *= 1 + 2 ** max(0, math.ceil(math.log2(model.get_hidden_size() * itemsize / layer)))
    return MemoryDemand(
        weights=sharing * _weights(context, thinker, model) // ranks,
        working=sharing * (PROCESS_BYTES + length * thinker.media_width * itemsize),
        slots=sharing * SPARE_TOKENS * token,
        block_bytes=sharing * BLOCK_SIZE * token,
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
