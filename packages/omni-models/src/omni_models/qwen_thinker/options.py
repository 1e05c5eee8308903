"""The settings for media: how many a prompt may hold, how they are processed, how much is cached."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from omni_core.arrays import unpack_arrays
from omni_core.deployment import Deployment
from omni_core.errors import ConfigError, InvalidRequestError
from omni_models.qwen_thinker.config import Kind

DEFAULT_LIMITS: dict[Kind, int] = {"audio": 16, "image": 16, "video": 4}
MIN_FPS, MAX_FPS = 0.01, 1000

Area = Annotated[int, msgspec.Meta(ge=1, le=1 << 30)]


class Options(msgspec.Struct, forbid_unknown_fields=True):
    """`mm_processor_kwargs`. None leaves a value to the model or to the video."""

    use_audio_in_video: bool = False
    min_pixels: Area | None = None
    max_pixels: Area | None = None
    fps: Annotated[float, msgspec.Meta(ge=MIN_FPS, le=MAX_FPS)] | None = None

    def __post_init__(self) -> None:
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ValueError("min_pixels is above max_pixels")

    def areas(self, least: int, most: int) -> tuple[int, int]:
        """The bounds on an image's pixels, given the model's. One that was set overrules the other."""
        return (
            self.min_pixels or min(least, self.max_pixels or least),
            self.max_pixels or max(most, self.min_pixels or most),
        )


def read_options(deployment: Deployment, request: Mapping[str, Any] | None = None) -> Options:
    """A request's options over the deployment's, or the deployment's alone."""
    try:
        return msgspec.convert(unpack_arrays({**deployment.mm_processor_kwargs, **(request or {})}), Options)
    except msgspec.ValidationError as error:
        raise (ConfigError if request is None else InvalidRequestError)(
            f"Bad mm_processor_kwargs: {error}. The options are {', '.join(Options.__struct_fields__)}.",
            "mm_processor_kwargs",
        ) from None


def item_limits(deployment: Deployment) -> dict[Kind, int]:
    return DEFAULT_LIMITS | deployment.limit_mm_per_prompt


def cache_bytes(deployment: Deployment) -> int:
    return int(deployment.mm_processor_cache_gb * (1 << 30))
