"""Request checks that several families share."""

import msgspec
import numpy as np

from omni_core.deployment import Deployment
from omni_core.errors import ConfigError, InvalidRequestError
from omni_core.request import Clip
from omni_core.sampling import SamplingParams

MAX_SAMPLE = 100
"""The largest amplitude: far above real audio, far below overflow in a model. Unscaled integers reach it."""
NO_MEDIA = {
    "images": "This model takes no image. Leave it out, or use Qwen3-Omni or Qwen2.5-Omni.",
    "videos": "This model takes no video. Leave it out, or use Qwen3-Omni or Qwen2.5-Omni.",
    "mm_processor_kwargs": "This model reads no mm_processor_kwargs. Leave them out.",
}
"""The `Pipeline.refusals` of a model that takes no images or videos."""
CHAT_FIELDS = frozenset(
    {"prompt", "prompt_token_ids", "messages", "tools", "parallel_tool_calls", "chat_template_kwargs"}
)
"""The `Pipeline.accepts` fields that every language model reads."""
HARMLESS = {"seed", "output_kind", "max_tokens", "detokenize"}
"""Sampling fields that make no difference where no token is drawn."""


def refuse_media_options(deployment: Deployment) -> None:
    if deployment.mm_processor_kwargs:
        raise ConfigError(NO_MEDIA["mm_processor_kwargs"], "mm_processor_kwargs")


def refuse_sampling(given: SamplingParams, default: SamplingParams, message: str) -> None:
    """Where no token is drawn, only defaults and greedy settings pass. `message` has a {} for the field."""
    neutral = (default, SamplingParams(), SamplingParams(temperature=0.0, top_k=-1))
    for name, value in msgspec.structs.asdict(given).items():
        if name not in HARMLESS and all(value != getattr(other, name) for other in neutral):
            raise InvalidRequestError(message.format(name), name)


def check_unicode(text: str, field: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"{field} is not valid Unicode at character {error.start}. Send it as UTF-8.", field
        ) from None


def checked_samples(clip: Clip, name: str, field: str) -> np.ndarray:
    samples = np.ascontiguousarray(clip.samples, np.float32)
    if not (peak := np.abs(samples).max()) <= MAX_SAMPLE:
        raise InvalidRequestError(f"{name} reaches {peak:g}. Scale it to between -1 and 1.", field)
    return samples
