"""What stages send to the front that owns a request."""

from typing import Literal

import msgspec
import numpy as np

__all__ = ["Audio", "FinishReason", "Finished", "Logprobs", "Output", "Text"]

FinishReason = Literal["stop", "length"]


class Logprobs(msgspec.Struct, array_like=True):
    """The model's own log-probabilities at one step, before penalties, temperature and filters."""

    chosen: float
    top: list[tuple[int, float]]
    """The likeliest ids, best first: as many as `SamplingParams.logprobs`."""


class Text(msgspec.Struct, tag=True, array_like=True):
    """New tokens, and the text that became final with them."""

    text: str
    token_ids: list[int] = []
    logprobs: list[Logprobs] = []
    """One for each token, if they were asked for."""


class Audio(msgspec.Struct, tag=True, array_like=True):
    """New float32 samples `[n]`, and the codec frames `[frames, codebooks]` they came from."""

    samples: np.ndarray
    codes: np.ndarray | None = None


class Finished(msgspec.Struct, tag=True, array_like=True):
    """A stage is done with the request. A stage cut short by the one before it says "length" too."""

    reason: FinishReason
    stop_reason: int | str | None = None
    tokens_in: int = 0
    tokens_out: int = 0
    seconds: float = 0.0


Output = Text | Audio | Finished
