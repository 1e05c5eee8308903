"""Translates the keywords of `Omni` and `AsyncOmni`, which are also the command's flags."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from omni_core import ConfigError, Deployment
from omni_core.arrays import unpack_arrays
from omni_core.deployment import ALIGNER
from omni_entrypoints.config import resolve
from omni_entrypoints.config.cli_args import without_script_arguments
from omni_entrypoints.config.keys import (
    DEFAULT_MODEL,
    KEYWORDS,
    PARTS,
    REQUEST_DEFAULTS,
    SETTINGS,
    SOURCES,
    FrontendOptions,
    is_known,
)
from omni_entrypoints.config.sources import ConfigLayer, Setting
from omni_entrypoints.config.validate import KeyValidator, raise_all, with_suggestion

__all__ = ["DEFAULT_MODEL", "DEFAULT_RECOGNISER", "FrontendOptions", "translate"]

log = logging.getLogger("omni")

DEFAULT_RECOGNISER = "openai/whisper-small"
NUMBERS = {"thinker": "0", "speaker": "1"}
"""The stages that have the same number in every pipeline. Their settings decide what is fetched, so those
given by name and by number must be joined before the pipeline is known."""
MAX_TEMPLATE_BYTES = 1 << 20


def translate(keywords: Mapping[str, Any]) -> tuple[Deployment, FrontendOptions]:
    """Split keywords into a deployment and frontend options, or raise `ConfigError`. None counts as left out.
    `resolve.fit` completes the deployment once the model is known."""
    ignored: set[str] = set()
    validator = KeyValidator("", ignored)
    given_keywords = _flattened(_unpacked(without_script_arguments(keywords)))
    plain = _checked(validator, _one_backend(_one_stats_switch(given_keywords)))
    _take_adapter(plain)
    sources = {key: plain.pop(key) for key in SOURCES if key in plain}
    overrides = _by_stage(plain.pop("stage_overrides", {}), "stage_overrides", '"max_num_seqs": 8')
    for stage, defaults in _request_defaults(plain).items():
        own = overrides.setdefault(stage, {})
        if "default_sampling_params" in own:
            raise ConfigError(f"Stage {stage} has default_sampling_params in stage_overrides too. Keep one.")
        own["default_sampling_params"] = defaults
    if "forced_aligner_device" in plain:
        overrides[ALIGNER] = {"devices": plain.pop("forced_aligner_device")} | overrides.get(ALIGNER, {})
    parts = {part: plain.pop(part) for part in PARTS if part in plain}
    given = ConfigLayer(validator.entries(plain, ""))
    given.stages = {
        stage: validator.stage(own, f"stage_overrides.{stage:.80}") for stage, own in overrides.items()
    }
    _name_parts(given, parts)
    file = _source(sources, given, ignored)
    values = resolve.engine_values(file, given)
    frontend = {key: values.pop(key) for key in FrontendOptions.__struct_fields__ if key in values}
    if "chat_template" in frontend:
        frontend["chat_template"] = _template(frontend["chat_template"])
    stages = resolve.stage_options(file, given, NUMBERS)
    for key in sorted(ignored):
        log.warning("%s is ignored: it names a part of vLLM-Omni that Omni does not have.", key)
    deployment = Deployment(defaults=resolve.defaults(file, given), stages=stages, **values)
    return deployment, FrontendOptions(**frontend, layers=(file, given))


def _name_parts(given: ConfigLayer, parts: Mapping[str, object]) -> None:
    for part, model in parts.items():
        names = model if isinstance(model, list | tuple) else [model]
        if not (names and all(name and isinstance(name, str | os.PathLike) for name in names)):
            raise ConfigError(f"{part} must be a model's name or folder, or 'none'.", part)
        number = NUMBERS.get(part, part)
        own = given.stages.setdefault(number if number in given.stages else part, {})
        if "model" in own:
            raise ConfigError(f"{part} and {own['model'].where} both name the model. Keep one.", part)
        own["model"] = Setting(",".join(map(str, names)), part)


def _checked(validator: KeyValidator, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that are honoured. One error names every unknown, refused or badly valued one."""
    unknown_keys = [key for key, value in keywords.items() if value is not None and not is_known(key)]
    honoured, errors = {}, [_unknown_keywords(unknown_keys)] if unknown_keys else []
    for key, value in keywords.items():
        try:
            if key not in unknown_keys and validator.pick({key: value}, "", KEYWORDS):
                if key in SETTINGS:
                    validator.entries({key: value}, "")
                honoured[key] = value
        except ConfigError as error:
            errors.append(error)
    raise_all(errors)
    return honoured


def _unknown_keywords(names: list[str]) -> ConfigError:
    listed = ", ".join(with_suggestion(name, KEYWORDS) for name in names)
    return ConfigError(
        f"Unknown keyword{'s' * (len(names) > 1)} {listed}. If you pass a script's parsed arguments, use "
        "from_cli_args(args), which takes only the engine's.",
        names[0],
    )


def _one_stats_switch(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """`disable_log_stats` is vLLM's switch, and wins over `log_stats` as the flag does."""
    given = dict(keywords)
    if given.pop("disable_log_stats", None):
        given["log_stats"] = False
    return given


def _source(sources: dict[str, Any], given: ConfigLayer, ignored: set[str]) -> ConfigLayer:
    if not sources:
        return ConfigLayer()
    from omni_entrypoints.config import stage_file

    (key, source), *others = sources.items()
    if others:
        raise ConfigError(f"Give only one of {' and '.join(sources)}.", key)
    if key == "stages":
        file = stage_file.read_inline(source, ignored)
    elif isinstance(source, str | os.PathLike):
        file = stage_file.read_file(Path(os.path.expanduser(source)), given.shared.get("devices"), ignored)
    else:
        raise ConfigError(f"{key} must be the path of a YAML file. Inline, pass a list as stages.", key)
    resolve.split_single_stage(file)
    return file


def _unpacked(keywords: Mapping[str, Any]) -> dict[str, Any]:
    unpacked = {}
    for key, value in keywords.items():
        try:
            unpacked[key] = unpack_arrays(value)
        except RecursionError:
            raise ConfigError(f"{key} is nested too deeply, or holds itself.", key) from None
    return unpacked


def _flattened(keywords: dict[str, Any]) -> dict[str, Any]:
    """The entries of `parallel_config` count as keywords."""
    if not isinstance(keywords.get("parallel_config"), dict):
        return keywords
    degrees = keywords.pop("parallel_config")
    return degrees | {key: value for key, value in keywords.items() if value is not None}


def _take_adapter(plain: dict[str, Any]) -> None:
    """`lora_path` loads one adapter, under the name of its file or folder."""
    path, scale = plain.pop("lora_path", None), plain.pop("lora_scale", None)
    if path is None and scale in (None, 1):
        return
    if not isinstance(path, str | os.PathLike) or "lora_modules" in plain:
        raise ConfigError(
            "Give one adapter as lora_path, with its lora_scale, or any number as lora_modules.",
            "lora_path",
        )
    plain.setdefault("enable_lora", True)
    plain["lora_modules"] = [{"name": Path(path).stem, "path": path, "scale": scale}]


def _request_defaults(plain: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Take `REQUEST_DEFAULTS` out of the keywords, and give them by stage."""
    stages = _by_stage(plain.pop("default_sampling_params", {}), "default_sampling_params", '"seed": 1')
    for key in plain.keys() & REQUEST_DEFAULTS.keys():
        stages.setdefault("0", {})[key] = plain.pop(key)
    return stages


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


def _by_stage(value: object, key: str, example: str) -> dict[str, dict[str, Any]]:
    try:
        parsed = msgspec.json.decode(value) if isinstance(value, str) else value
        stages = msgspec.convert(parsed, dict[int | str, dict[str, Any]])
    except (ValueError, RecursionError) as error:
        raise ConfigError(f'{key} must look like {{"0": {{{example}}}}}: {error}.', key) from None
    return {str(stage): override for stage, override in stages.items()}


def _template(given: str) -> str:
    """Jinja text, or the path of a file that holds it."""
    if "{{" in given or "{%" in given:
        return given
    path = Path(os.path.expanduser(given))
    try:
        if not path.is_file() or path.stat().st_size > MAX_TEMPLATE_BYTES:
            raise ValueError("it is neither Jinja text nor a file of at most 1 MiB")
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read chat_template {given!r:.200}: {error}.", "chat_template") from None
