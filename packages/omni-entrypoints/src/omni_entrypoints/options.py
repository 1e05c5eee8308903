"""Translates the keywords of `Omni` and `AsyncOmni`, which are also the command's flags."""

import logging
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from omni_core import ConfigError, Deployment, StageOptions
from omni_core.deployment import THINKER_KEYS, Count
from omni_entrypoints.names import unknown

T = TypeVar("T")
log = logging.getLogger("omni")

DEFAULT_MODEL = "cascade"


class FrontOptions(msgspec.Struct, kw_only=True, frozen=True):
    """The keywords that nothing below the front needs to know."""

    log_stats: bool = False
    async_chunk: bool = True
    trust_remote_code: bool = False
    """A permission that Omni never needs: it runs no code from a checkpoint."""
    custom_voice_dir: str | None = None
    tts_batch_max_items: Count = 32
    trace: str | None = None


STAGE_KEYS = (*(key for key in StageOptions.__struct_fields__ if key != "replica_devices"), "devices")
DEPLOYMENT_KEYS = tuple(
    key for key in Deployment.__struct_fields__ if key not in ("defaults", "stages", "speech_only")
)
KEYWORDS = (*STAGE_KEYS, *DEPLOYMENT_KEYS, *FrontOptions.__struct_fields__, "stage_overrides")

IGNORED = (
    "active_stream_window",
    "async_scheduling",
    "batch_timeout",
    "codec_left_context_frames",
    "compilation_config",
    "connector_get_max_wait",
    "connector_get_max_wait_first_chunk",
    "connector_get_sleep_s",
    "disable_hybrid_kv_cache_manager",
    "enable_flashinfer_autotune",
    "engine_output_type",
    "hf_config_name",
    "max_inflight",
    "model_arch",
    "model_runner",
    "moe_backend",
    "scheduler_cls",
    "skip_mm_profiling",
    "window_size",
    "worker_backend",
    "worker_cls",
    "worker_type",
)
"""Names of vLLM-Omni's internals, which have no counterpart here."""

_FILES = "Stage files and inline stages are not supported: use keywords and stage_overrides."
_PARALLEL = "Leave it out: copy a stage with num_replicas, and split a thinker with tensor_parallel_size."
REFUSED = {
    "stage_configs_path": _FILES,
    "deploy_config": _FILES,
    "stages": _FILES,
    "model_stage": _FILES,
    "pipeline_parallel_size": _PARALLEL,
    "data_parallel_size": _PARALLEL,
    "default_sampling_params": "Pass sampling settings with each request.",
    "task_type": "The checkpoint decides the task: leave it out.",
    "chat_template": "The model's own template is used: apply yours, and send the text as a prompt.",
    "hf_overrides": "It is not supported: leave it out.",
}
HARMLESS = {"pipeline_parallel_size": 1, "data_parallel_size": 1}
"""The value of a refused key that asks for what Omni does anyway."""


def translate(keywords: Mapping[str, Any]) -> tuple[Deployment, FrontOptions]:
    """Raises `ConfigError`. A keyword set to None counts as left out."""
    ignored: set[str] = set()
    given = _screen(_one_backend(keywords), KEYWORDS, "keyword", ignored)
    shared = _stage_fields({key: given[key] for key in STAGE_KEYS if key in given})
    thinker = {key: shared.pop(key) for key in THINKER_KEYS if key in shared}
    thinker = {key: value for key, value in thinker.items() if value != getattr(StageOptions(), key)}
    fields: dict[str, Any] = {key: _from_text(key, given[key]) for key in DEPLOYMENT_KEYS if key in given}
    fields["defaults"] = _convert(shared, StageOptions)
    fields["stages"] = {}
    overrides = _overrides(given.get("stage_overrides", {}))
    if thinker:  # A thinker is stage 0. The orchestrator refuses these keys on a stage 0 that is none.
        name = "thinker" if "thinker" in overrides else "0"
        overrides[name] = thinker | {k: v for k, v in overrides.get(name, {}).items() if v is not None}
    for stage, override in overrides.items():
        for key in sorted(override.keys() & set(KEYWORDS) - set(STAGE_KEYS)):
            raise ConfigError(f"{key} holds for all stages together: pass it outside stage_overrides.", key)
        own = _stage_fields(_screen(override, STAGE_KEYS, f"key of stage {stage}", ignored))
        if "device" in own:
            own.setdefault("replica_devices", ())
        fields["stages"][stage] = _convert(shared | own, StageOptions, f" of stage {stage}")
    front = {key: given[key] for key in FrontOptions.__struct_fields__ if key in given}
    for key in sorted(ignored):
        log.warning("%s is ignored: it names a part of vLLM-Omni that Omni does not have.", key)
    return _convert(fields, Deployment), _convert(front, FrontOptions)


def _one_backend(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """`worker_backend="ray"` is an older spelling of `distributed_executor_backend="ray"`."""
    given = dict(keywords)
    if given.get("worker_backend") == "multi_process":
        return given
    if (backend := given.pop("worker_backend", None)) is not None:
        if backend != "ray" or given.get("distributed_executor_backend") not in (None, "ray"):
            raise ConfigError(
                "worker_backend must be 'multi_process' or 'ray', and agree with "
                "distributed_executor_backend.",
                "worker_backend",
            )
        given["distributed_executor_backend"] = "ray"
    return given


def _screen(given: Mapping[str, Any], valid: tuple[str, ...], kind: str, ignored: set[str]) -> dict[str, Any]:
    """The entries that are honoured. Keys that are ignored are added to `ignored`."""
    kept = {}
    for key, value in given.items():
        if key in valid:
            if value is not None:
                kept[key] = value
        elif key in IGNORED:
            ignored.add(key)
        elif key in REFUSED:
            if value is not None and value != HARMLESS.get(key):
                raise ConfigError(f"{key} is refused. {REFUSED[key]}", key)
        elif {"lora", "loras", "diffusion", "vae"} & set(key.split("_")):
            raise ConfigError(f"{key} is refused. LoRA and diffusion are not supported: leave it out.", key)
        else:
            raise ConfigError(unknown(kind, key, valid), key)
    return kept


def _from_text(key: str, value: object) -> object:
    """A list or a dict from the text that a flag gives."""
    if not isinstance(value, str):
        return value
    if key == "output_modalities":
        return [name.strip() for name in value.split(",")]
    if key not in ("limit_mm_per_prompt", "mm_processor_kwargs", "connector_options"):
        return value
    try:
        return msgspec.json.decode(value)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{key} must be a JSON object: {error}.", key) from None


def _overrides(value: object) -> dict[str, dict[str, Any]]:
    try:
        parsed = msgspec.json.decode(value) if isinstance(value, str) else value
        stages = msgspec.convert(parsed, dict[int | str, dict[str, Any]])
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f'stage_overrides must look like {{"0": {{"max_num_seqs": 8}}}}: {error}.', "stage_overrides"
        ) from None
    return {str(stage): override for stage, override in stages.items()}


def _stage_fields(given: dict[str, Any]) -> dict[str, Any]:
    """Turn vLLM's spellings into `StageOptions`' own."""
    if "devices" in given:
        if "device" in given:
            raise ConfigError("Give device or devices, not both.", "devices")
        names = [name.strip() for name in str(given.pop("devices")).split(",")]
        names = [f"cuda:{name}" if name.isdigit() else name for name in names]
        given |= {"device": names[0], "replica_devices": names if len(names) > 1 else ()}
    if "dtype" in given:
        dtype = str(given["dtype"]).removeprefix("torch.")
        given["dtype"] = {"half": "float16", "float": "float32"}.get(dtype, dtype)
    return given


def _convert(fields: dict[str, Any], kind: type[T], where: str = "") -> T:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise ConfigError(f"Bad option{where}: {str(error).replace('`$.', '`')}.") from None
