"""Merges settings by precedence: the model's defaults, the file, keywords or flags, and overrides."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from omni_core import ConfigError, Deployment, StageOptions
from omni_core.deployment import ENGINE_KEYS, PRECISION_KEYS
from omni_entrypoints.config import keys, precision
from omni_entrypoints.config.keys import FrontendOptions
from omni_entrypoints.config.sources import ConfigLayer, Entries, Setting, merged

if TYPE_CHECKING:  # It imports numpy, which --help must not wait for.
    from omni_core.pipeline import Pipeline, StageSpec

THINKER_ONLY = "_thinker_only"
FOLLOWED = ("dtype", "load_format", "env", "node")
"""The keys that an encoder inherits from a file's stage 0, which it is a part of in vLLM-Omni."""
OF_VOCODER = ("final_output", "final_output_type", "gpu_memory_utilization", "max_num_batched_tokens")
_SWITCHES = {"async_chunk": False, "enable_sleep_mode": True, "trust_remote_code": True}
"""For each of these switches, the value that wins engine-wide if any stage has it."""


def engine_values(file: ConfigLayer, given: ConfigLayer) -> dict[str, Any]:
    entries = merged(_implied(file), file.shared, _hoisted(file), given.shared, _hoisted(given))
    return {key: setting.value for key, setting in entries.items() if key in keys.ENGINE_WIDE}


def defaults(file: ConfigLayer, given: ConfigLayer) -> StageOptions:
    return _options(_shared(file.shared, None) | _shared(given.shared, None))


def stage_options(
    file: ConfigLayer, given: ConfigLayer, numbers: Mapping[str, str]
) -> dict[str, StageOptions]:
    """The options of stages that differ from the defaults. `numbers` maps known names to numbers."""
    stages = _stage_entries(file, given, numbers)
    options = {stage: _options(entries) for stage, entries in stages.items()}
    if "0" not in file.stages | _overrides(given, numbers) and options["0"] == defaults(file, given):
        del options["0"]
    if "load_format" in file.stages.get("0", {}):  # It decides whether an encoder's weights are fetched.
        options["encoder"] = _encoder(file, given, stages["0"])
    return options


def fit(
    model: str, frontend: FrontendOptions, family: str, pipeline: Pipeline, deployment: Deployment
) -> Deployment:
    """Refuse settings that do not match this model, and resolve those that need its stage names."""
    if not frontend.layers:
        return deployment
    file, given = (_without_model(layer, model) for layer in frontend.layers)
    kinds = [point.name for point in entry_points(group="omni.pipelines") if point.value == family]
    if (name := file.shared.get("pipeline")) and name.value.removesuffix(THINKER_ONLY) not in kinds:
        name.refuse(f"This model's pipeline is {kinds[0]}.")
    if frontend.task_type is not None:
        _check_task(frontend.task_type, pipeline.task_type)
    _check_parts(given, pipeline)
    specs = {str(number): spec for number, spec in enumerate(pipeline.numbered)}
    if "audio" not in (deployment.output_modalities or ["audio"]):  # The speech stages were left out.
        file = ConfigLayer(file.shared, {n: entries for n, entries in file.stages.items() if n == "0"})
    _check_list(file, specs)
    numbers = {spec.name: number for number, spec in specs.items()}
    takers = [numbers.get(spec.name, spec.name) for spec in pipeline.stages if "quantization" in spec.options]
    named = [stage for layer in (file, given) for stage in precision.named_stages(layer.shared, numbers)]
    if "audio" not in (deployment.output_modalities or ["audio"]):
        named = [stage for stage in named if stage not in ("talker", "1") or stage in specs]
    stages = _stage_entries(file, given, numbers, [*takers, *named])
    for number, entries in stages.items():
        if number in specs:
            _check_claims(entries, specs[number], number, kinds, deployment)
        _check_diffusion_defaults(entries, pipeline)
        honoured = specs[number].options if number in specs else ()
        if _value(entries, "silence_ban_frames") and "silence_ban_frames" not in honoured:
            entries["silence_ban_frames"].refuse("It is for the talker of a model that clones. Set it to 0.")
    options = {stage: _options(entries) for stage, entries in stages.items()}
    if "0" in file.stages and any(spec.name == "encoder" for spec in pipeline.stages):
        options["encoder"] = _encoder(file, given, stages["0"])
    return replace(deployment, defaults=defaults(file, given), stages=options)


def split_single_stage(file: ConfigLayer) -> None:
    """Split a one-stage Qwen3-TTS file in two. vLLM-Omni 0.14 gave that stage a vocoder's limits."""
    only = file.stages.get("0", {})
    if len(file.stages) == 1 and "listed" in only and _value(only, "model_stage") == "qwen3_tts":
        own = ("model_stage", "is_comprehension", "default_sampling_params", "subtalker")
        file.stages["1"] = {key: setting for key, setting in only.items() if key not in own}
        file.stages["0"] = {key: setting for key, setting in only.items() if key not in OF_VOCODER}


def _value(entries: Entries, key: str) -> Any:
    return entries[key].value if key in entries else None


def _without_model(layer: ConfigLayer, model: str) -> ConfigLayer:
    """Drop the `model` settings that name the engine's own model, since they change nothing."""

    def kept(entries: Entries) -> Entries:
        return {key: setting for key, setting in entries.items() if (key, setting.value) != ("model", model)}

    return ConfigLayer(kept(layer.shared), {stage: kept(entries) for stage, entries in layer.stages.items()})


def _implied(file: ConfigLayer) -> Entries:
    first = file.stages.get("0", {})
    listed = [entries for entries in file.stages.values() if "listed" in entries]
    is_lone_thinker = len(listed) == 1 and _value(first, "stage_type") != "diffusion"
    if is_lone_thinker or (_value(file.shared, "pipeline") or "").endswith(THINKER_ONLY):
        return {"output_modalities": Setting(("text",), "")}
    if _value(first, "final_output") is False:
        return {"output_modalities": Setting(("audio",), "")}
    return {}


def _hoisted(layer: ConfigLayer) -> Entries:
    hoisted: Entries = {}
    for entries in layer.stages.values():
        for key in entries.keys() & keys.HOISTED:
            if (first := hoisted.setdefault(key, entries[key])).value != entries[key].value:
                if key not in _SWITCHES:
                    entries[key].refuse(f"It holds for all stages, and contradicts {first.where}.")
                hoisted[key] = Setting(_SWITCHES[key], first.where)
    return hoisted


def _shared(shared: Entries, stage: str | None) -> Entries:
    """The shared settings that apply to a stage, but for its precision. A thinker is stage 0."""
    entries = {key: setting for key, setting in shared.items() if key in keys.STAGE}
    entries.pop("gpu_memory_utilization", None)  # Here it is the device's total.
    entries = {key: setting for key, setting in entries.items() if key not in PRECISION_KEYS}
    if stage == "0":
        return entries
    if "devices" in entries and (width := _value(entries, "tensor_parallel_size")):
        entries["devices"] = Setting(entries["devices"].value[::width], entries["devices"].where)
    return {key: setting for key, setting in entries.items() if key not in ENGINE_KEYS}


def _overrides(given: ConfigLayer, numbers: Mapping[str, str]) -> dict[str, Entries]:
    for name in given.stages.keys() & numbers.keys():
        if numbers[name] in given.stages:
            raise ConfigError(
                f"Stages {numbers[name]!r} and {name!r} are the same stage. Keep one of the two."
            )
    return {numbers.get(stage, stage): entries for stage, entries in given.stages.items()}


def _stage_entries(
    file: ConfigLayer, given: ConfigLayer, numbers: Mapping[str, str], takers: Collection[str] = ()
) -> dict[str, Entries]:
    """`takers` are the stages that a shared precision reaches, besides stage 0."""
    overrides, stages = _overrides(given, numbers), {}
    for stage in dict.fromkeys(("0", *takers)) | file.stages | overrides:
        own = dict(file.stages.get(stage, {}))
        if "gpu_memory_utilization" in given.shared:
            own.pop("gpu_memory_utilization", None)
        below, above = (
            _shared(shared, stage) | precision.of_stage(shared, stage, numbers, stage in takers)
            for shared in (file.shared, given.shared)
        )
        stages[stage] = merged(below, own, above, overrides.get(stage, {}))
    return stages


def _encoder(file: ConfigLayer, given: ConfigLayer, first: Entries) -> StageOptions:
    inherited = {key: setting for key, setting in first.items() if key in FOLLOWED}
    inherited["devices"] = Setting((_options(first).device,), "")
    shared = _shared(file.shared, None) | _shared(given.shared, None)
    return _options(merged(shared, inherited, given.stages.get("encoder", {})))


def _options(entries: Entries) -> StageOptions:
    values = {key: setting.value for key, setting in entries.items() if key in keys.STAGE}
    if names := values.pop("devices", None):
        width = values.get("tensor_parallel_size", 1)
        if width > 1 and len(names) > 1:
            values["rank_devices"] = names
            groups = (names[start : start + width] for start in range(0, len(names), width))
            names = tuple(min(group, key=lambda name: (len(name), name)) for group in groups)
        values |= {"device": names[0], "replica_devices": names if len(names) > 1 else ()}
    values["env"] = {name: str(value) for name, value in values.get("env", {}).items()}
    if predictor := dict(_value(entries, "subtalker") or {}):
        if not predictor.pop("do_sample", True):
            predictor["temperature"] = 0.0
        sampling = values.get("default_sampling_params", {})
        extra = sampling.get("extra_args", {}) | {f"subtalker_{key}": predictor[key] for key in predictor}
        values["default_sampling_params"] = sampling | {"extra_args": extra}
    return StageOptions(**values)


def _check_parts(given: ConfigLayer, pipeline: Pipeline) -> None:
    swappable = [spec.name for spec in pipeline.stages if "model" in spec.options]
    for model in (entries["model"] for entries in given.stages.values() if "model" in entries):
        if model.where in keys.PARTS and model.where not in swappable:
            advice = " A request names its voice with `voice`." if model.where == "speaker" else ""
            model.refuse(f"It names a part of the model 'cascade', and this model is another.{advice}")


def _check_list(file: ConfigLayer, specs: Mapping[str, StageSpec]) -> None:
    known = ", ".join(f"{number} ({spec.name})" for number, spec in specs.items())
    for number in file.stages.keys() - specs.keys():
        file.stages[number]["stage_id"].refuse(f"This model has no stage {number}. Its stages are {known}.")
    if listed := next((entries["listed"] for entries in file.stages.values() if "listed" in entries), None):
        needed = max(int(number) for number, spec in specs.items() if spec.output or number == "0")
        if any("listed" not in file.stages.get(str(number), {}) for number in range(needed + 1)):
            listed.refuse(
                f"It is the whole pipeline, so it must list the stages {known}, or a thinker alone."
            )


def _check_claims(
    entries: Entries, spec: StageSpec, number: str, kinds: list[str], deployment: Deployment
) -> None:
    is_first = number == "0"
    allowed: dict[str, list[object]] = {
        "stage_type": ["diffusion" if spec.output in ("image", "video") else "llm"],
        "model_stage": [spec.name, *(kinds if is_first else [])],  # Some files name stage 0 after the model.
        "is_comprehension": [True, False] if is_first else [False],
        "engine_input_source": [[], [int(number) - 1]],
    }
    if not deployment.speech_only:  # Otherwise a thinker may have been left out.
        muted = is_first and deployment.output_modalities != ("text",)
        allowed["final_output"] = [spec.output is not None, *([False] if muted else [])]
        allowed["final_output_type"] = [spec.output]
    for key, values in allowed.items():
        if key in entries and entries[key].value not in values:
            entries[key].refuse(
                f"Stage {number} of this model is its {spec.name}, for which it is {values[0]}."
            )
    if "model" in entries and "model" not in spec.options:
        entries["model"].refuse(
            f"Stage '{spec.name}' cannot take another model than the engine's. Remove it."
        )
    if "subtalker" in entries and "code_predictor" not in spec.options:
        entries["subtalker"].refuse(f"This model's {spec.name} has no code predictor. Leave it out.")
    for key in (entries.keys() & ENGINE_KEYS) - {*spec.options}:
        if entries[key].value != getattr(StageOptions(), key):
            takers = "a thinker or a talker" if key in PRECISION_KEYS else "a thinker"
            raise ConfigError(
                f"{entries[key].where} applies to {takers}, not to stage '{spec.name}'. Remove it.", key
            )


def _check_diffusion_defaults(entries: Entries, pipeline: Pipeline) -> None:
    extra = (_value(entries, "default_sampling_params") or {}).get("extra_args") or {}
    imaging = pipeline.imaging
    lacking = extra.keys() - imaging.parameters if imaging else extra.keys() & keys.DIFFUSION_DEFAULTS
    if lacking:
        entries["default_sampling_params"].refuse(f"This model has no use for {', '.join(sorted(lacking))}.")


def _check_task(asked: str, served: str | None) -> None:
    if served is None:
        raise ConfigError("This model has no task_type. Leave it out.", "task_type")
    if asked.lower() != served.lower():
        raise ConfigError(
            f"task_type is {asked!r:.60}, but this is a {served} checkpoint. Leave it out, or load the "
            "checkpoint for your task.",
            "task_type",
        )
