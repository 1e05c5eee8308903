"""One request's side of an autoregressive model: its rows in, its samples out. No tensors here.

A model's input is a sequence of rows. A row is a few integer ids (-1 for none) and, optionally, a
ready-made embedding that is added to theirs. The first `codebooks` ids of a generated row are what the
step before sampled; the rest come from the request's `RequestHandler`.
"""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from omni_core.outputs import Logprobs, PromptLogprobs
from omni_core.runners.vocoder.frames import Frames
from omni_core.stage import Job

if TYPE_CHECKING:
    import torch

__all__ = ["Encoding", "Feed", "FrameHandler", "PredictorSampling", "RequestHandler", "Rows"]

BUNDLE, UNBUNDLED = 4, 16
"""In a crowded step, a talker sends its frames in fours after the first 16. The vocoder's chunks are longer
than that by then, and passing a frame on is much of its cost to the host."""


class Encoding(NamedTuple):
    """An encoder's embeddings for some of a prompt's rows."""

    rows: np.ndarray
    """Row indices, ascending."""
    values: "np.ndarray | torch.Tensor"
    """`[len(rows), width]`, finite: float32 on the host, or complete on the stage's device. Zeros fill them
    up to `ModelSpec.embedding_width`."""
    digest: bytes
    """A hash of what was encoded. Block hashes cover it in place of the values."""


@dataclass
class Rows:
    ids: np.ndarray
    """Integers `[rows, len(id_limits)]`."""
    embeddings: dict[int, np.ndarray] = field(default_factory=dict)
    """Float32 `[ModelSpec.embedding_width]`, by row."""
    encodings: list[Encoding] = field(default_factory=list)
    """Embeddings for other rows, many at a time."""
    positions: np.ndarray | None = None
    """For a model with three rotary axes: `[rows, 3]`. None is each row's number on every axis."""
    next_position: float | None = None
    """The first generated row's position on every axis. None is one past the largest of `positions`."""


class Feed(NamedTuple):
    """The part of a generated row that is not sampled."""

    ids: tuple[int, ...] = ()
    embedding: np.ndarray | None = None


class PredictorSampling(NamedTuple):
    temperature: float
    top_k: int
    top_p: float


class RequestHandler(ABC):
    """One request's inputs and outputs, on the host. An exception here fails that request alone."""

    prompt: Rows | None = None
    """The prompt, or None until it is known, which may take chunks from the stage before."""
    may_stay_silent = False
    """Whether it is no error to have no prompt when the stage before ends. The request then just finishes."""
    eos_ids: Sequence[int] = ()
    penalized_ids: Sequence[int] = ()
    """Ids that the repetition penalty counts as seen from the start."""
    writes_text = False
    """Whether it is a language model's, which honours `SamplingParams.text_options`. Its `penalized_ids` are
    then the ids of its prompt."""
    bad_words: Sequence[list[int]] = ()
    """Runs of ids that are never sampled in a row."""
    grammar: Any = None
    """What the runner's `Grammars` are to hold the samples to."""
    residual_filter = PredictorSampling(0.0, 0, 1.0)
    """How codebooks after the first are sampled."""
    first_steps = 0
    """How many samples may not be among the model's `banned_at_first`."""
    max_samples: int | None = None
    """A limit beside `max_tokens`, which `close` may set. It must be above the samples drawn by then."""
    state_rows: Container[int] = ()
    """The rows whose states `states` is given. A `range` may reach past the prompt."""
    takes_device_states = False
    """Whether a long prompt's states may go to `device_states`, in place of `states`."""
    reads_last_state = False
    """Whether `states` also needs the row of a last sample that is no end token. That costs one more step,
    whose sample is discarded."""
    seconds_per_step: float | None = None
    """In place of `ModelSpec.seconds_per_step`, if the next stage sets the pace."""
    is_crowded = False
    """Whether the step has so many requests that the host's time for each counts. The runner sets it."""
    logprobs: Logprobs | None = None
    """The step's logprobs, which the runner sets before each `emit` if the request asked for them."""
    prompt_logprobs: PromptLogprobs | None = None
    """The prompt's, which the runner has filled in by the first `emit` if the request asked for them."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def receive(self, payload: Any) -> None:
        """Take a chunk from the stage before. Call `job.consumed` once it is no longer held."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027 (optional)
        """The stage before has ended."""

    def feed(self, step: int) -> Feed | None:
        """What goes in beside sample number `step`, or None while that has not arrived."""
        return Feed()

    def states(self, states: np.ndarray) -> None:
        """Take float32 `[rows, ModelSpec.state_width]` for the next of `state_rows`: each row once, in
        order, and before the `emit` of any sample that was drawn after it. Copy what is kept past that."""
        raise NotImplementedError

    def device_states(self, states: "torch.Tensor") -> None:
        """Take those of all of the prompt's `state_rows`, on the device and in its dtype, to keep."""
        raise NotImplementedError

    @abstractmethod
    def emit(self, codes: np.ndarray, is_stop: bool) -> str | None:
        """Pass on a step's ids `[codebooks]` as at most one chunk to each reader. `is_stop` marks an
        end token. Returning a matched stop string ends the request."""

    def flush(self) -> None:  # noqa: B027 (optional)
        """Pass on whatever was held back. Called once, before the request finishes. A prefill-only request
        gets no `emit` before it."""


class FrameHandler(RequestHandler):
    """A talker's handler: every step but the end token's is a frame for the vocoder."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._frames = 0
        self._held: list[np.ndarray] = []

    def emit(self, codes: np.ndarray, is_stop: bool) -> None:
        if is_stop:
            return
        self._frames += 1
        if (own := self.logprobs) is not None:
            return self.job.send(
                Frames(codes[None], logprobs=np.array([[own.chosen, *own.residual]], np.float32))
            )
        self._held.append(codes)
        may_wait = self.is_crowded and self._frames > UNBUNDLED and not self.job.paced
        if not (may_wait and self._frames % BUNDLE):
            self.flush()

    def flush(self) -> None:
        if held := self._held:
            self._held = []
            self.job.send(Frames(held[0][None] if len(held) == 1 else np.array(held)))
