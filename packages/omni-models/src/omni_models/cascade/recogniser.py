"""Finds the model that the listener runs, in whichever family transcribes."""

import pkgutil

from msgspec.structs import replace

from omni_core.deployment import Deployment
from omni_core.errors import ConfigError
from omni_core.hub import fetch, find_family
from omni_core.pipeline import Family, Files, Pipeline, StageSpec, deferred
from omni_models.cascade.messages import ListenerInput
from omni_models.cascade.parts import LISTENER, USUAL_TOKENS
from omni_models.text.messages import TextChunk

PREFIX = "listener."
"""Stands before the names that the recogniser's family gives its files."""


def fetch_files(model: str, deployment: Deployment) -> Files:
    folder, own = fetch(model, ["config.json"]), _own(deployment)
    family, without_weights = _family(folder), own.with_options(load_format="dummy")
    if not family.pipeline(family.fetch_configs(model, without_weights), without_weights).only_transcribes:
        raise ConfigError(f"The listener must be a speech recogniser, such as {LISTENER}; {model!r} is none.")
    return {"listener": folder} | {PREFIX + name: path for name, path in family.fetch(model, own).items()}


def read(files: Files, deployment: Deployment) -> Pipeline:
    """The pipeline that the recogniser has when it is served alone."""
    own = {name.removeprefix(PREFIX): path for name, path in files.items() if name.startswith(PREFIX)}
    return _family(files["listener"]).pipeline(own, _own(deployment))


def stage(recogniser: Pipeline, deployment: Deployment) -> StageSpec:
    return StageSpec(
        name="listener",
        build=deferred("omni_models.cascade.listener:build", recogniser, deployment),
        input=ListenerInput,
        sends=TextChunk,
        output="text",
        numbered=False,
        options=(*recogniser.numbered[0].options, "default_sampling_params"),
        stream_priority=-2,  # As the speaker's. All of an answer waits for it.
        usual_tokens=USUAL_TOKENS,
    )


def _family(folder: str) -> Family:
    return pkgutil.resolve_name(find_family(folder, None))


def _own(deployment: Deployment) -> Deployment:
    options = replace(deployment.options("listener"), model=None)
    return Deployment(defaults=options, mm_processor_cache_gb=deployment.mm_processor_cache_gb)
