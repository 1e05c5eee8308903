"""Upper bounds on the pixels that a model can see of an image or a video, so that no more are decoded.

They need neither the model nor the prompt. The model's processor then fits the media to the exact room.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from omni_core import Deployment
from omni_core.request import RgbImage

DEFAULT_CONTEXT = 8192
"""The most tokens that a stage has unless `max_model_len` says more."""
TOKEN_PIXELS = 32 * 32
"""The most pixels that one token covers in a supported model."""
IMAGE_PIXELS = 4096 * 3200
"""The most pixels that a supported model takes of an image, unless `min_pixels` or `max_pixels` is higher."""
VIDEO_FACTOR = 2.5
"""A token covers two frames, and a frame that is kept may be a quarter larger than the model takes it."""


class PixelBudget:
    def __init__(self, deployment: Deployment, mm_processor_kwargs: Mapping[str, Any]) -> None:
        context = max(DEFAULT_CONTEXT, deployment.options("0").max_model_len or 0)
        self._total = context * TOKEN_PIXELS
        # The processor refuses values of another type.
        bounds = {
            key: int(n) for key, n in mm_processor_kwargs.items() if isinstance(n, int | np.integer) and n > 0
        }
        self.max_pixels: float = bounds.get("max_pixels", math.inf)
        self._image = max(IMAGE_PIXELS, bounds.get("min_pixels", 0), bounds.get("max_pixels", 0))

    def for_image(self, earlier: Sequence[RgbImage]) -> int:
        """The next image's budget: an equal share of what smaller ones left. Later images only lower it,
        and are not counted, so that each turn of a conversation finds the earlier turns' in the cache."""
        areas = sorted(math.prod(image.full_size or image.pixels.shape[:2]) for image in earlier)
        left, sharing = self._total, len(areas) + 1
        for area in areas:
            if area * sharing < left:
                left, sharing = left - area, sharing - 1
        return min(left // sharing, self._image)

    def for_video(self) -> float:
        """The pixel budget of all of a video's frames together."""
        return VIDEO_FACTOR * self._total
