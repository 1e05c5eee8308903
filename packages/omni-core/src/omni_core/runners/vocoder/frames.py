"""What a streaming vocoder is given."""

import msgspec
import numpy as np

__all__ = ["Frames", "StreamInput"]


class StreamInput(msgspec.Struct):
    initial_chunk_frames: int | None = None
    """Frames in the first chunk of audio. None is the stage's setting, and 0 a full chunk."""


class Frames(msgspec.Struct):
    codes: np.ndarray
    """Integers `[frames, codebooks]`."""
    silent: bool = False
    """The frames only prime the vocoder's state: their sound is dropped."""
    logprobs: np.ndarray | None = None
    """Float32, one for each of `codes`. The vocoder passes them on with their sound."""
