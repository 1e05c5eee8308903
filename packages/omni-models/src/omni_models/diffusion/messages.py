"""What the processor sends the stage."""

from typing import Any

import msgspec
import numpy as np


class Drawing(msgspec.Struct, kw_only=True):
    """A checked request. Pictures are RGB uint8."""

    pipeline: str
    """The class to call."""
    arguments: dict[str, Any]
    """The call's arguments, but for those below."""
    texts: dict[str, str] = {}
    """Its prompt and negative prompt, by their names in the call."""
    settings: dict[str, float] = {}
    """`flow_shift` and `boundary_ratio`, which are in configs and not in the call."""
    asked: dict[str, int] = {}
    """The height, width and num_frames that the caller gave. The pixels are brought to them."""
    images: list[np.ndarray] = []
    mask: np.ndarray | None = None
    video: np.ndarray | None = None
    latents: np.ndarray | None = None
    seed: int | None = None
    generator_device: str | None = None
    generator_state: np.ndarray | None = None
    fps: float = 0.0
    wants_latents: bool = False
    wants_trajectory: bool = False
    batch_size: int = 1
    """How many requests like this one may share a call."""
