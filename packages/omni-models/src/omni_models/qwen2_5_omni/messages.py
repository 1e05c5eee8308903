"""What the processor tells Qwen2.5-Omni's talker and vocoder."""

import msgspec
import numpy as np

TAIL_ROWS = 2
"""The rows of the talker's prompt that follow the thinker's: the voice, and the reply's first token."""


class TalkerInput(msgspec.Struct, kw_only=True):
    prompt_ids: list[int]
    """The thinker's prompt, with -1 at media rows."""
    positions: np.ndarray | None = None
    """Float32 `[len(prompt_ids) + TAIL_ROWS, 3]`. None means each row's index on every axis."""
    voice_token: int


class VocoderInput(msgspec.Struct, kw_only=True):
    voice: int
    """The voice's index among the checkpoint's voices."""
    whole: bool = False
    """Whether to wait for the last code, and decode exactly."""
