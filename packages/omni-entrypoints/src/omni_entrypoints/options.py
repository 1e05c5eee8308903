"""Translates the keywords of `Omni` and `AsyncOmni`, which are also the command's flags."""

import logging
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from omni_core import ConfigError, Deployment, StageOptions
from omni_entrypoints.names import unknown

T = TypeVar("T")
log = logging.getLogger("omni")

DEFAULT_MODEL = "cascade"


class FrontOptions(msgspec.Struct, kw_only=True, frozen=True):
    """The keywords that nothing below the front needs to know."""

    log_stats: bool = False
    output_modalities: list[str] | None = None
    async_chunk: bool = True
    trust_remote_code: bool = False
    """A permission that Omni never needs: it runs no code from a checkpoint."""


STAGE_KEYS = (*StageOptions.__struct_fields__, "devices")
DEPLOYMENT_KEYS = tuple(key for key in Deployment.__struct_fields__ if key not in ("defaults", "stages"))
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
    "worker_cls",
    "worker_type",
)
"""Names of vLLM-Omni's internals, which have no counterpart here."""
LOCAL_BACKENDS = {"worker_backend": "multi_process", "distributed_executor_backend": "mp"}

_FILES = "Stage files and inline stages are not supported: use keywords and stage_overrides."
_RAY = "Ray is not supported: every worker runs on this machine."
_ONE_DEVICE = "A stage runs on one device: leave it out, and place stages with `devices`."
_PRECISION = "Quantization is not supported: choose a precision with `dtype`."
_LEAVE_OUT = "It is not supported: leave it out."
REFUSED = {
    "stage_configs_path": _FILES,
    "deploy_config": _FILES,
    "stages": _FILES,
    "model_stage": _FILES,
    "worker_backend": _RAY,
    "distributed_executor_backend": _RAY,
    "ray_address": _RAY,
    "tensor_parallel_size": _ONE_DEVICE,
    "pipeline_parallel_size": _ONE_DEVICE,
    "data_parallel_size": _ONE_DEVICE,
    "num_replicas": _ONE_DEVICE,
    "quantization": _PRECISION,
    "kv_cache_dtype": _PRECISION,
    "enable_sleep_mode": "Sleep is not supported: close the engine to free its memory.",
    "tts_batch_max_items": "There is no batch route: send requests at once, and they are batched.",
    "custom_voice_dir": "Saved voices are not supported: send ref_audio with each request.",
    "default_sampling_params": "Pass sampling settings with each request.",
    "task_type": "The checkpoint decides the task: leave it out.",
    "limit_mm_per_prompt": _LEAVE_OUT,
    "mm_processor_cache_gb": _LEAVE_OUT,
    "hf_overrides": _LEAVE_OUT,
}
HARMLESS = {
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "num_replicas": 1,
    "kv_cache_dtype": "auto",
    "enable_sleep_mode": False,
}
"""The value of a refused key that asks for what Omni does anyway."""


def translate(keywords: Mapping[str, Any]) -> tuple[Deployment, FrontOptions]:
    """Raises `ConfigError`. A keyword set to None counts as left out."""
    ignored: set[str] = set()
    given = _screen(keywords, KEYWORDS, "keyword", ignored)
    shared = _stage_fields({key: given[key] for key in STAGE_KEYS if key in given})
    fields = {key: given[key] for key in DEPLOYMENT_KEYS if key in given}
    fields["defaults"] = _convert(shared, StageOptions)
    fields["stages"] = {}
    for stage, override in _overrides(given.get("stage_overrides", {})).items():
        for key in sorted(override.keys() & set(KEYWORDS) - set(STAGE_KEYS)):
            raise ConfigError(f"{key} holds for all stages together: pass it outside stage_overrides.", key)
        own = _stage_fields(_screen(override, STAGE_KEYS, f"key of stage {stage}", ignored))
        fields["stages"][stage] = _convert(shared | own, StageOptions, f" of stage {stage}")
    front = {key: given[key] for key in FrontOptions.__struct_fields__ if key in given}
    for key in sorted(ignored):
        log.warning("%s is ignored: it names a part of vLLM-Omni that Omni does not have.", key)
    return _convert(fields, Deployment), _convert(front, FrontOptions)


def _screen(given: Mapping[str, Any], valid: tuple[str, ...], kind: str, ignored: set[str]) -> dict[str, Any]:
    """The entries that are honoured. Keys that are ignored are added to `ignored`."""
    kept = {}
    for key, value in given.items():
        if key in valid:
            if value is not None:
                kept[key] = value
        elif key in IGNORED or (key in LOCAL_BACKENDS and value == LOCAL_BACKENDS[key]):
            ignored.add(key)
        elif key in REFUSED:
            if value is not None and value != HARMLESS.get(key):
                raise ConfigError(f"{key} is refused. {REFUSED[key]}", key)
        elif {"lora", "loras", "diffusion", "vae"} & set(key.split("_")):
            raise ConfigError(f"{key} is refused. LoRA and diffusion are not supported: leave it out.", key)
        else:
            raise ConfigError(unknown(kind, key, valid), key)
    return kept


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
        devices = str(given.pop("devices")).strip()
        if "device" in given or "," in devices:
            raise ConfigError('A stage runs on one device: give it once, as in devices="0".', "devices")
        given["device"] = f"cuda:{devices}" if devices.isdigit() else devices
    if "dtype" in given:
        dtype = str(given["dtype"]).removeprefix("torch.")
        given["dtype"] = {"half": "float16", "float": "float32"}.get(dtype, dtype)
    return given


def _convert(fields: dict[str, Any], kind: type[T], where: str = "") -> T:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise ConfigError(f"Bad option{where}: {str(error).replace('`$.', '`')}.") from None
