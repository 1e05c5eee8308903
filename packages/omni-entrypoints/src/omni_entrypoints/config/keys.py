"""Every configuration key: its type if it is supported, and otherwise the reason why not."""

import re
from typing import Annotated, Any, Literal

import msgspec

from omni_core import Deployment, StageOptions
from omni_core.deployment import Count, DeviceName
from omni_entrypoints.config.lora_modules import LoraModule
from omni_entrypoints.config.sources import ConfigLayer


class FrontendOptions(msgspec.Struct, kw_only=True, frozen=True):
    """The options that only the frontend uses."""

    log_stats: bool = False
    log_file: str | None = None
    """A file that the engine's log is appended to."""
    async_chunk: bool = True
    trust_remote_code: bool = False
    """Accepted and unused: Omni runs no code from a checkpoint."""
    custom_voice_dir: str | None = None
    tts_batch_max_items: Count = 32
    trace: str | None = None
    task_type: str | None = None
    """The task type that the checkpoint is required to have."""
    chat_template: str | None = None
    """Jinja text, in place of the tokenizer's."""
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] | None = None
    """The mode of the requests that name none."""
    lora_modules: tuple[LoraModule, ...] = ()
    layers: tuple[ConfigLayer, ...] = ()
    """The file's and the keywords' settings, kept for what can be resolved only once the model is known."""


def _types(struct: type[msgspec.Struct], *but: str) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(struct) if field.name not in but}


Index = Annotated[int, msgspec.Meta(ge=0, le=63)]
_EnvName = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z")]
_EnvText = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*\Z", max_length=1 << 14)]

STAGE = _types(StageOptions, "replica_devices", "rank_devices") | {
    "devices": Annotated[tuple[DeviceName, ...], msgspec.Meta(min_length=1, max_length=512)],
    "env": dict[_EnvName, _EnvText | int],
    "quantization": str | dict[str, str | None] | None,
    "quantization_config": str | dict[str, str | None] | None,
    "kv_cache_dtype": str | dict[str, str],
}
ENGINE_WIDE = _types(Deployment, "defaults", "stages", "speech_only") | _types(FrontendOptions, "layers")
"""The keys that apply to the whole engine."""
CLAIMS: dict[str, Any] = {
    "stage_type": str,
    "model_stage": str,
    "final_output": bool,
    "final_output_type": Literal["text", "audio", "image", "video"],
    "is_comprehension": bool,
    "engine_input_source": list[int],
}
"""The keys that describe a stage. The model decides that, so they are only checked against it."""
PIPELINE: dict[str, Any] = {"pipeline": str, "session_mode": str}
TYPES = ENGINE_WIDE | STAGE | CLAIMS | PIPELINE
TYPES |= {"stage_id": Index, "max_batch_size": STAGE["max_num_seqs"]}

DIFFUSION_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("height", "width", "num_frames", "num_inference_steps", "max_sequence_length"), Count),
    **dict.fromkeys(("guidance_scale", "guidance_scale_2", "true_cfg_scale", "strength", "fps"), float),
    **dict.fromkeys(("flow_shift", "boundary_ratio"), float),
    **dict.fromkeys(("negative_prompt", "generator_device"), str),
}
"""More keys of `default_sampling_params`, for images and video. They go into its `extra_args`."""
REQUEST_DEFAULTS = {"default_sampling_params": str, "flow_shift": float, "boundary_ratio": float}
"""The keywords that set a stage's `default_sampling_params`, with the types of their flags."""
ONE_ADAPTER = {"lora_path": str, "lora_scale": float}
"""vLLM-Omni's short form of `enable_lora` and `lora_modules`, likewise."""

SOURCES = ("stage_configs_path", "deploy_config", "stages")
STAGE_ONLY = ("default_sampling_params", "silence_ban_frames", "decode_batch_max_size")
"""The keys that can be set on one stage but not on all at once."""
SETTINGS = tuple(key for key in STAGE | ENGINE_WIDE if key not in STAGE_ONLY)
DEFAULT_MODEL = "cascade"
PARTS = ("listener", "thinker", "speaker")
"""Keywords for the `model` of the cascade's stage of that name."""
KEYWORDS = (
    *SETTINGS,
    *SOURCES,
    *REQUEST_DEFAULTS,
    *ONE_ADAPTER,
    *PARTS,
    "stage_overrides",
    "forced_aligner_device",
)
RESPELLED = ("worker_backend", "disable_log_stats", "parallel_config")
"""Keywords that are other spellings of one in `KEYWORDS`."""
HOISTED = (
    "async_chunk",
    "distributed_executor_backend",
    "enable_sleep_mode",
    "limit_mm_per_prompt",
    "logprobs_mode",
    "lora_modules",
    "mm_processor_cache_gb",
    "mm_processor_kwargs",
    "revision",
    "shm_threshold_bytes",
    "task_type",
    "tokenizer",
    "trust_remote_code",
    "tts_max_instructions_length",
)
"""The engine-wide keys that vLLM-Omni sets per stage."""

IGNORED_SWITCHES = (
    "async_scheduling",
    "disable_custom_all_reduce",
    "disable_hybrid_kv_cache_manager",
    "disable_log_requests",
    "enable_ar_profiler",
    "enable_flashinfer_autotune",
    "enable_log_requests",
    "enable_orch_monitor",
    "skip_mm_profiling",
    "step_execution",
    "vae_use_slicing",
)
IGNORED = (
    *IGNORED_SWITCHES,
    "active_stream_window",
    "attention_backend",
    "batch_timeout",
    "block_size",
    "code_predictor_prefix_graph_buckets",
    "code_predictor_prefix_graph_seq_lens",
    "code_predictor_prefix_graphs",
    "codec_chunk_adaptive",
    "codec_chunk_min_frames",
    "codec_chunk_ramp",
    "codec_chunk_ramp_delta_min",
    "codec_chunk_ramp_divisor",
    "codec_chunk_safety_margin_ms",
    "codec_left_context_frames",
    "compilation_config",
    "connector_get_max_wait",
    "connector_get_max_wait_first_chunk",
    "connector_get_sleep_s",
    "cudagraph_capture_sizes",
    "decode_cudagraph_batch_sizes",
    "decode_cudagraph_capture_sizes",
    "decode_enable_tf32",
    "engine_output_type",
    "hf_config_name",
    "max_cpu_loras",
    "max_cudagraph_capture_size",
    "max_inflight",
    "mm_encoder_attn_backend",
    "mm_encoder_tp_mode",
    "mm_processor_cache_type",
    "mode",
    "model_arch",
    "model_runner",
    "moe_backend",
    "profiler_config",
    "ref_audio_artifact_cache_max_entries",
    "ref_code_context_frames",
    "scheduler_cls",
    "swap_space",
    "window_size",
    "worker_cls",
    "worker_type",
)
"""Names of vLLM-Omni's internals, which have no counterpart here."""
HARMLESS: dict[str, Any] = {
    "api_server_count": 1,
    "cache_backend": "none",
    "config_format": "auto",
    "cpu_offload_gb": 0.0,
    "data_parallel_size": 1,
    "diffusion_load_format": "diffusers",
    "enable_expert_parallel": False,
    "generation_config": "auto",
    "lora_dtype": "auto",
    "num_gpus": 1,
    "pipeline_parallel_size": 1,
    "skip_tokenizer_init": False,
    "tokenizer_mode": "auto",
    "ulysses_mode": "strict",
}
"""For refused keys, the value that is accepted because it asks for what Omni does anyway."""
MISSING_CONNECTORS = re.compile(r"(Mooncake|Yuanrong|Mori)\w*Connector")
"""vLLM-Omni's connectors for the transports that Omni lacks."""

_REFUSALS = {
    r"(pipeline|data)_parallel_.*": (
        "Leave it out: copy a stage with num_replicas, and split a thinker with tensor_parallel_size."
    ),
    r"enable_expert_parallel": "Omni has no expert parallelism. Split a thinker with tensor_parallel_size.",
    r"api_server_count": "Only `omni serve` has several frontends, set by its flag: leave it out.",
    r"cpu_offload_gb|enable_(cpu|layerwise)_offload": (
        "Omni keeps all weights on their device. Move a whole stage with devices='cpu'."
    ),
    r"config_format|tokenizer_mode|generation_config|skip_tokenizer_init": (
        "Omni always reads the checkpoint's own configs and tokenizer, in Transformers' format: leave it out."
    ),
    r"speculative_config": "Omni has no speculative decoding: leave it out.",
    r"download_dir": "Models go to the hub's cache. Move that with the variable HF_HUB_CACHE.",
    r"hf_token": "Set the variable HF_TOKEN, or run `hf auth login`.",
    r"engine_args": "Pass its fields as keywords.",
    r"model_stage": "It describes one stage: put it in `stages`, or in a deployment file.",
    "|".join(STAGE_ONLY): "It is a stage's own: put it under that stage, or in stage_overrides.",
    r"hf_overrides": "Only its `architectures` is accepted. Edit a copy of the checkpoint's config.json.",
    r"custom_process_.*": "Omni runs no function that a file names. A family of models is a plug-in.",
    r"stage_id|replica_id|headless|omni_(master|replica|dp|lb|heartbeat)_.*": (
        "One process starts all stages. For several machines, use distributed_executor_backend='ray'."
    ),
    r"forced_aligner_config": (
        "Name the model as forced_aligner, and put its settings in stage_overrides, under 'aligner'."
    ),
    r"(.*_)?duplex(_.*)?": "Duplex sessions are not supported. Conversation goes by turns, at /v1/realtime.",
    r"(.*_)?loras?(_.*)?": (
        "Adapters take enable_lora, lora_modules, max_loras and max_lora_rank, and a request its lora_scale."
    ),
    r"cache_(backend|config)|.*cache_dit.*": "Omni computes every denoising step in full: leave it out.",
    r"flow_shift|boundary_ratio": "In a stage, put it in default_sampling_params.",
    (
        r"(.*_)?(diffusion|diffusers|vae|dit|ulysses|usp|ring|hsdp|dlo|cfg|layerwise)(_.*)?"
        r"|parallel_config|num_gpus|custom_pipeline_args|model_class_name"
    ): "Omni runs the diffusers pipeline that a model names, whole and on one device: leave it out.",
}


def is_known(key: str) -> bool:
    """Whether a keyword is the engine's, be it honoured, ignored or refused."""
    return key in (*KEYWORDS, *IGNORED, *RESPELLED) or refusal(key) is not None


def asks_for_nothing(key: str, value: object) -> bool:
    """Whether a refused key has the value that leaves its feature off."""
    off = 1 if key.endswith(("_degree", "_parallel_size")) else HARMLESS.get(key)
    return value is False or value in (off, {}, [])


def refusal(key: str) -> str | None:
    return next((reason for names, reason in _REFUSALS.items() if re.fullmatch(names, key)), None)
