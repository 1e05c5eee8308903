"""Builds another family's stages inside one of the cascade's."""

import dataclasses
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from omni_core.deployment import ENGINE_KEYS, StageOptions
from omni_core.ipc.messages import convert
from omni_core.pipeline import Pipeline
from omni_core.request import Leg
from omni_core.stage import Stage, StageContext


def inner_stages(model: Pipeline, context: StageContext, left_out: Collection[str] = ()) -> dict[str, Stage]:
    """Each has the outer stage's settings, but for those `left_out` and those that it does not take."""
    stages = {}
    for spec in model.stages:
        unset = [*left_out, *(key for key in ENGINE_KEYS if key not in spec.options)]
        options = replace(context.options, **{key: getattr(StageOptions(), key) for key in unset})
        stages[spec.name] = spec.build(dataclasses.replace(context, options=options))
    return stages


def typed(model: Pipeline, legs: Sequence[Leg]) -> list[Leg]:
    """Legs that came inside another leg's input, with their inputs in their own types again."""
    inputs = {spec.name: spec.input for spec in model.stages}
    return [replace(leg, input=convert(leg.input, inputs[leg.stage])) for leg in legs]
