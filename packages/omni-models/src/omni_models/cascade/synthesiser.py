"""Finds the model that the speaker runs, in whichever family reads text aloud, and makes stages of it.

A model that takes text as it is written keeps its own stages. Any other is nested in one stage, which gives
it a clause or a sentence at a time.
"""

import pkgutil
from dataclasses import replace

import msgspec

from omni_core.deployment import Deployment
from omni_core.errors import ConfigError
from omni_core.hub import family_by_name, fetch, find_family
from omni_core.pipeline import Family, Files, Pipeline, StageSpec, deferred
from omni_models.cascade.messages import SpeakerInput
from omni_models.cascade.parts import SPEAKER, USUAL_TOKENS

PREFIX = "speaker."
"""Stands before the names that the speech model's family gives its files."""
STREAM_PRIORITY = -2
"""Above the thinker's, whose kernels are the long ones."""


def fetch_files(model: str, deployment: Deployment, weights: bool) -> Files:
    found = {} if family_by_name(model) else {"speaker": fetch(model, ["config.json"])}
    family, own = _family(model, found), _own(deployment)
    without_weights = own.with_options(load_format="dummy")
    files = family.fetch_configs(model, without_weights)
    pipeline = family.pipeline(files, without_weights)
    outputs = {stage.output for stage in pipeline.numbered} - {None}
    if outputs != {"audio"} or "speech" not in (pipeline.accepts or ["speech"]):
        raise ConfigError(
            f"The speaker must be a model that reads text aloud, such as {SPEAKER}; {model!r} is none."
        )
    if is_fed(pipeline):
        outer = zip(pipeline.stages, stages(pipeline), strict=True)
        options = {one.name: deployment.options(its.name, _number(pipeline, one)) for one, its in outer}
        own = msgspec.structs.replace(own, stages=options)
    if weights:
        files = family.fetch(model, own)
    return found | {PREFIX + name: path for name, path in files.items()}


def read(model: str, files: Files, deployment: Deployment) -> Pipeline:
    """The pipeline that the speech model has when it is served alone."""
    own = {name.removeprefix(PREFIX): path for name, path in files.items() if name.startswith(PREFIX)}
    return _family(model, files).pipeline(own, _own(deployment))


def is_fed(speech: Pipeline) -> bool:
    return speech.numbered[0].build_for_answers is not None


def stages(speech: Pipeline) -> list[StageSpec]:
    if is_fed(speech):
        return [
            replace(
                stage,
                name=stage_name(speech, stage.name),
                build=stage.build_for_answers or stage.build,
                stream_priority=STREAM_PRIORITY,
                usual_tokens=USUAL_TOKENS,
            )
            for stage in speech.stages
        ]
    nested = StageSpec(
        name="speaker",
        build=deferred("omni_models.cascade.speaker:build", speech),
        input=SpeakerInput,
        output="audio",
        sampling=speech.numbered[0].sampling,
        cpu_only=all(stage.cpu_only for stage in speech.stages),
        options=speech.numbered[0].options,
        stream_priority=STREAM_PRIORITY,
        usual_tokens=USUAL_TOKENS,
    )
    return [nested]


def stage_name(speech: Pipeline, name: str) -> str:
    """A stage's name in the cascade. The first numbered one is "speaker", whatever the model."""
    number = speech.number(name)
    return "speaker" if number == 0 else f"speaker_{name}" if number is None else name


def _number(speech: Pipeline, stage: StageSpec) -> int | None:
    number = speech.number(stage.name)
    return None if number is None else number + 1


def _family(model: str, files: Files) -> Family:
    return pkgutil.resolve_name(find_family(files.get("speaker", model), None))


def _own(deployment: Deployment) -> Deployment:
    return Deployment(
        defaults=msgspec.structs.replace(deployment.options("speaker", 1), model=None),
        mm_processor_cache_gb=deployment.mm_processor_cache_gb,
        tts_max_instructions_length=deployment.tts_max_instructions_length,
    )
