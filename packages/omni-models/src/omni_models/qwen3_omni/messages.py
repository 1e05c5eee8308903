"""What the processor tells Qwen3-Omni's talker."""

import msgspec
import numpy as np

from omni_core.runners.autoregressive.handler import PredictorSampling

TAIL_ROWS = 9
"""The rows of the prompt that follow the user's turns."""


class TalkerInput(msgspec.Struct, kw_only=True):
    prompt_ids: list[int]
    """The ids of the user's turns. -1 is a media row, whose state the thinker sends."""
    positions: np.ndarray | None = None
    """Float32 `[len(prompt_ids) + TAIL_ROWS, 3]`. None means each row's index on every axis."""
    role: list[int]
    """The three ids of `<|im_start|>assistant\\n`."""
    opening: list[int] = []
    """The beginning of the reply, if the thinker's prompt holds one."""
    speaker_id: int
    residual_filter: PredictorSampling
    """How the code predictor samples."""
