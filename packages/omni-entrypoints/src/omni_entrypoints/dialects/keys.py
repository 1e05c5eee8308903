"""Every key there is: its type if it is honoured, and otherwise why not."""

import re
from typing import Annotated, Any, Literal

import msgspec

from omni_core import Deployment, StageOptions
from omni_core.deployment import Count, DeviceName
from omni_entrypoints.dialects.layer import Layer


class FrontOptions(msgspec.Struct, kw_only=True, frozen=True):
    """The keywords that nothing below the front needs to know."""

    log_stats: bool = False
    async_chunk: bool = True
    trust_remote_code: bool = False
    """A permission that Omni never needs: it runs no code from a checkpoint."""
    custom_voice_dir: str | None = None
    tts_batch_max_items: Count = 32
    trace: str | None = None
    task_type: str | None = None
    """What the checkpoint must be."""
    chat_template: str | None = None
    """Jinja text, in place of the tokenizer's."""
    layers: tuple[Layer, ...] = ()
    """The file's and the keywords', for what can be settled only once the model is known."""


def _types(struct: type[msgspec.Struct], *but: str) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(struct) if field.name not in but}


Index = Annotated[int, msgspec.Meta(ge=0, le=63)]
_EnvName = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z")]
_EnvText = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*\Z", max_length=1 << 14)]

STAGE = _types(StageOptions, "replica_devices", "rank_devices") | {
    "devices": Annotated[tuple[DeviceName, ...], msgspec.Meta(min_length=1, max_length=512)],
    "env": dict[_EnvName, _EnvText | int],
}
WIDE = _types(Deployment, "defaults", "stages", "speech_only") | _types(FrontOptions, "layers")
"""They hold for the whole engine."""
CLAIMS: dict[str, Any] = {
    "stage_type": str,
    "model_stage": str,
    "final_output": bool,
    "final_output_type": Literal["text", "audio"],
    "is_comprehension": bool,
    "engine_input_source": list[int],
}
"""What a stage is. The model decides that, so these are checked against it."""
PIPELINE: dict[str, Any] = {"pipeline": str, "session_mode": str}
TYPES = WIDE | STAGE | CLAIMS | PIPELINE
TYPES |= {"stage_id": Index, "max_batch_size": STAGE["max_num_seqs"]}

SOURCES = ("stage_configs_path", "deploy_config", "stages")
OWN = ("default_sampling_params", "silence_ban_frames", "decode_batch_max_size")
"""They make sense for one stage, and not for all."""
SETTINGS = tuple(key for key in STAGE | WIDE if key not in OWN)
KEYWORDS = (*SETTINGS, *SOURCES, "stage_overrides")
RAISED = (
    "async_chunk",
    "distributed_executor_backend",
    "enable_sleep_mode",
    "limit_mm_per_prompt",
    "mm_processor_cache_gb",
    "mm_processor_kwargs",
    "revision",
    "shm_threshold_bytes",
    "task_type",
    "tokenizer",
    "trust_remote_code",
    "tts_max_instructions_length",
)
"""Those of `WIDE` that vLLM-Omni keeps by stage."""

IGNORED_SWITCHES = (
    "async_scheduling",
    "disable_hybrid_kv_cache_manager",
    "enable_flashinfer_autotune",
    "skip_mm_profiling",
)
IGNORED = (
    *IGNORED_SWITCHES,
    "active_stream_window",
    "batch_timeout",
    "codec_left_context_frames",
    "compilation_config",
    "connector_get_max_wait",
    "connector_get_max_wait_first_chunk",
    "connector_get_sleep_s",
    "engine_output_type",
    "hf_config_name",
    "max_inflight",
    "model_arch",
    "model_runner",
    "moe_backend",
    "scheduler_cls",
    "window_size",
    "worker_cls",
    "worker_type",
)
"""Names of vLLM-Omni's internals, which have no counterpart here."""
HARMLESS = {"pipeline_parallel_size": 1, "data_parallel_size": 1}
"""The value of a refused key that asks for what Omni does anyway."""

_REFUSALS = {
    r"(pipeline|data)_parallel_.*": (
        "Leave it out: copy a stage with num_replicas, and split a thinker with tensor_parallel_size."
    ),
    r"model_stage": "It describes one stage: put it in `stages`, or in a deployment file.",
    "|".join(OWN): "It is a stage's own: put it under that stage, or in stage_overrides.",
    r"hf_overrides": "Only its `architectures` is accepted. Edit a copy of the checkpoint's config.json.",
    r"custom_process_.*": "Omni runs no function that a file names. A family of models is a plug-in.",
    r"stage_id|replica_id|headless|omni_(master|replica|dp|lb|heartbeat)_.*": (
        "One process starts all stages. For several machines, use distributed_executor_backend='ray'."
    ),
    r"forced_aligner.*": "Omni has no forced aligner, and gives no word timestamps: leave it out.",
    r"(.*_)?duplex(_.*)?": "Duplex sessions are not supported. Conversation goes by turns, at /v1/realtime.",
    (
        r"(.*_)?(loras?|diffusion|diffusers|vae|dit|ulysses|usp|ring|hsdp|dlo|cfg|layerwise)(_.*)?"
        r"|cache_(backend|config)|flow_shift|boundary_ratio|enable_cpu_offload|parallel_config|num_gpus"
    ): "LoRA and diffusion are not supported: leave it out.",
}


def refusal(key: str) -> str | None:
    return next((reason for names, reason in _REFUSALS.items() if re.fullmatch(names, key)), None)
