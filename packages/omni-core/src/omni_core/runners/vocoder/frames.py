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
    """Whether the frames only prime the vocoder's state, and their audio is dropped."""
    logprobs: np.ndarray | None = None
    """Float32 logprobs, one for each of `codes`. The vocoder passes them on with their audio."""
