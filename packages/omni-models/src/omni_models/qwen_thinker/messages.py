"""What the processor tells the encoder and the thinker, and what crosses the edges after each."""

from typing import Any

import msgspec
import numpy as np

from omni_models.processing.constraints import Constraints


class Spectrogram(msgspec.Struct, tag=True):
    digest: bytes
    features: np.ndarray
    """Float32 `[mel bins, width]`."""
    frames: int
    """How many of the columns hold audio. The rest are zeros."""


class Pixels(msgspec.Struct, tag=True):
    """An image or a video, at the size at which the encoder cuts it into patches."""

    digest: bytes
    frames: np.ndarray
    """RGB uint8 `[frames, height, width, 3]`."""


class EncoderInput(msgspec.Struct):
    items: list[Spectrogram | Pixels]


class Encoded(msgspec.Struct):
    """One item of `EncoderInput`. They cross the edge in their order."""

    parts: list[tuple[bytes, Any]]
    """For each window of a clip or step of a video: a digest of its content, and its rows `[rows, hidden]`.
    A row of pixels has `hidden` more for each DeepStack layer. They are a float32 array, or within a worker
    a tensor on the device."""


class Placement(msgspec.Struct):
    """Where one item of `EncoderInput` goes in the prompt."""

    rows: np.ndarray
    """Row indices, ascending. The rows of a video and of its audio are interleaved."""


class ThinkerInput(msgspec.Struct, kw_only=True):
    ids: list[int]
    """The prompt's token ids, with a placeholder at every media row."""
    positions: np.ndarray | None = None
    """Float32 `[len(ids), 3]`. None means each row's index on every axis."""
    media: list[Placement] = []
    state_rows: list[int] = []
    """The rows of the prompt whose states the talker reads, ascending."""
    reply_states: bool = False
    """Whether the talker reads the state of every spoken token too."""
    seconds_per_token: float | None = None
    """The speech that the talker makes for each token that it reads."""
    reply_prefix: str = ""
    """See `Plan.reply_prefix`."""
    constraints: Constraints | None = None


class ThinkerChunk(msgspec.Struct):
    """A chunk from the thinker to a talker. Each field continues the last chunk at its own pace: a token's
    state may come a step after the token. The prompt's states all come in the first chunk.

    A reply without prose sends no token, and so no chunk at all unless states were asked for.
    """

    token_ids: list[int]
    """The tokens of the reply's prose: no reasoning, tool call, stop string or end token."""
    states: np.ndarray | None = None
    """Float32 `[rows, hidden]`: of `ThinkerInput.state_rows`, then of the tokens if `reply_states`.
    Without those, and within a worker, it may be a tensor on the device."""
    runs: list[tuple[int, bytes]] = []
    """With the prompt's states: the rows and the digest of each run of them. See states.py."""
