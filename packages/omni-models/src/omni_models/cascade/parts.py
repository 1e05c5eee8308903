"""The cascade's default parts, and which of them a deployment loads."""

from typing import NamedTuple

from omni_core.deployment import Deployment
from omni_core.errors import InvalidRequestError
from omni_core.sampling import SamplingParams

LISTENER = "openai/whisper-base"
THINKER = "HuggingFaceTB/SmolLM2-360M-Instruct"
SPEAKER = "en_US-ljspeech-medium"
LEFT_OUT = "none"
"""The model name that leaves a part out: nothing is loaded for it, and requests that need it are refused."""

SYSTEM_PROMPT = "You are a helpful voice assistant. Answer in one or two short sentences."
SAMPLING = SamplingParams(temperature=0.0, repetition_penalty=1.1, max_tokens=256)
USUAL_TOKENS = 512
"""A turn in the listener or the speaker. They keep nothing between turns, so most memory is the thinker's."""


class Models(NamedTuple):
    """Each part's model, or None if it is left out."""

    listener: str | None
    thinker: str | None
    speaker: str | None


def models(deployment: Deployment) -> Models:
    answers = not deployment.speech_only
    listens = answers and deployment.limit_mm_per_prompt.get("audio") != 0
    speaks = "audio" in (deployment.output_modalities or ["audio"])
    names = (
        deployment.options("listener").model or (LISTENER if listens else LEFT_OUT),
        deployment.options("thinker", 0).model or (THINKER if answers else LEFT_OUT),
        deployment.options("speaker", 1).model or (SPEAKER if speaks else LEFT_OUT),
    )
    return Models(*(None if name == LEFT_OUT else name for name in names))


def left_out(part: str, field: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"This request needs the {part}, which was left out (model 'none'). Start with a model for it.", field
    )
