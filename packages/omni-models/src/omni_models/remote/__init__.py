"""A thinker elsewhere: any server with OpenAI's chat completions, named by its URL."""

import math

from omni_core.pipeline import StageSpec, deferred
from omni_core.sampling import SamplingParams
from omni_models.remote.messages import RemoteInput

__all__ = ["is_url", "remote_spec"]

SAMPLING = SamplingParams(temperature=math.nextafter(1, 2), top_p=math.nextafter(1, 0), max_tokens=None)
"""Only changes of these are sent. No caller gives these two values, so that 1 counts as a change too."""


def is_url(model: str) -> bool:
    return model.lower().startswith(("http://", "https://"))


def remote_spec(url: str) -> StageSpec:
    return StageSpec(
        name="thinker",
        build=deferred("omni_models.remote.stage:RemoteThinker", url),
        input=RemoteInput,
        output="text",
        sampling=SAMPLING.clone(),
        cpu_only=True,
        options=("remote_model",),
    )
