"""What stages send to the frontend that owns a request."""

from collections.abc import Sequence
from typing import Literal, Self

import msgspec
import numpy as np

__all__ = [
    "Audio",
    "Chunk",
    "FinishReason",
    "Finished",
    "Frames",
    "Image",
    "Latents",
    "Logprobs",
    "Output",
    "Progress",
    "PromptLogprobs",
    "Segment",
    "Text",
    "Transcript",
    "VoiceEncoding",
    "Word",
]

FinishReason = Literal["stop", "length"]


class Logprobs(msgspec.Struct, array_like=True):
    """The log-probabilities at one step, as `SamplingParams.logprobs_mode` defines them."""

    chosen: float
    top: list[tuple[int, float]]
    """The likeliest ids, best first: as many as `SamplingParams.logprobs`, if that many are possible."""
    residual: list[float] = []
    """The logprobs of the ids chosen in the codebooks after the first."""


class PromptLogprobs(msgspec.Struct, array_like=True):
    """The model's own logprobs at a prompt's tokens. The first has none, so row n is for token n + 1."""

    token_ids: np.ndarray
    """The whole prompt."""
    chosen: np.ndarray
    ranks: np.ndarray
    """Each token's rank among all ids, from 1."""
    top_ids: np.ndarray
    """`[rows, SamplingParams.prompt_logprobs]`, best first."""
    top_logprobs: np.ndarray

    @classmethod
    def blank(cls, token_ids: Sequence[int], top: int) -> Self:
        rows = len(token_ids) - 1
        own = np.zeros(rows, np.float32), np.zeros(rows, np.int32)
        best = np.zeros((rows, top), np.int32), np.zeros((rows, top), np.float32)
        return cls(np.array(token_ids, np.int32), *own, *best)


class Text(msgspec.Struct, tag=True, array_like=True):
    """New tokens, and the text that became final with them."""

    text: str
    token_ids: list[int] = []
    logprobs: list[Logprobs] = []
    """An entry for each token, if logprobs were asked for."""
    prompt_logprobs: PromptLogprobs | None = None
    """With the first token, if they were asked for."""


class Audio(msgspec.Struct, tag=True, array_like=True):
    """New float32 samples `[n]`, and the codec frames `[frames, codebooks]` they came from."""

    samples: np.ndarray
    codes: np.ndarray | None = None
    logprobs: np.ndarray | None = None
    """Float32 logprobs, one for each of `codes`, if the talker was asked for them."""
    text: str = ""
    """The clause or sentence of an answer that begins with this chunk, as it was written. It lasts until the
    next chunk with a text. Only a speaker that is given an answer in such parts sets it."""


class VoiceEncoding(msgspec.Struct, tag=True, array_like=True):
    """A clip's voice, for `Speech.speaker_embedding` and `Speech.ref_codes`."""

    fingerprint: str
    """A hash of the encoder's weights. An encoding is of no use with other weights."""
    embedding: np.ndarray | None = None
    codes: np.ndarray | None = None


class Word(msgspec.Struct, array_like=True):
    """A word as it stands in the text, with or without its punctuation, and its times in seconds."""

    text: str
    start: float
    end: float


class Segment(msgspec.Struct, array_like=True):
    """A phrase or sentence, and its times in seconds."""

    text: str
    start: float
    end: float
    token_ids: list[int] = []


class Transcript(msgspec.Struct, tag=True, array_like=True):
    """What a recogniser knows of a clip beside its text. Times count from the clip's start."""

    language: str | None = None
    """The ISO 639 code of what is spoken."""
    segments: list[Segment] = []
    """With `Transcription.segment_times`. Joined, their texts are the clip's text."""
    words: list[Word] = []
    """With `Transcription.word_times`, in order."""
    avg_logprob: float = 0.0
    no_speech_prob: float = 0.0


class Progress(msgspec.Struct, tag=True, array_like=True):
    """`step` of `steps` denoising steps are done."""

    step: int
    steps: int


class Image(msgspec.Struct, tag=True, array_like=True):
    """One whole image: uint8 `[height, width, channels]`, RGB or RGBA."""

    pixels: np.ndarray
    seed: int | None = None
    """The seed of its request, also if that was drawn. None if the caller gave a generator's state."""


class Frames(msgspec.Struct, tag=True, array_like=True):
    """One whole video: RGB uint8 `[frames, height, width, 3]`."""

    pixels: np.ndarray
    fps: float
    seed: int | None = None


class Latents(msgspec.Struct, tag=True, array_like=True):
    """Float32 latents of all of a request's outputs, in the shapes that its pipeline has them."""

    final: np.ndarray | None = None
    """With `output_type="latent"`."""
    trajectory: np.ndarray | None = None
    """With `return_trajectory_latents`: `[steps, ...]`, the latents after each step."""
    timesteps: np.ndarray | None = None
    """`[steps]`, those steps' timesteps."""


class Traffic(msgspec.Struct, array_like=True):
    """A request's part in the transfers at one end of an edge. A transfer carries a step's chunks of all
    requests, and is split evenly among them."""

    chunks: int = 0
    size: float = 0.0
    seconds: float = 0.0
    in_flight: float = 0.0

    def add(self, chunks: int, size: float, seconds: float, in_flight: float) -> None:
        self.chunks += chunks
        self.size += size
        self.seconds += seconds
        self.in_flight += in_flight


class StageTiming(msgspec.Struct, array_like=True):
    """How a request went through a stage. Times are seconds since it reached the stage's worker."""

    first_input: float | None = None
    first_output: float | None = None
    sent: Traffic = msgspec.field(default_factory=Traffic)
    received: Traffic = msgspec.field(default_factory=Traffic)
    transfers: list[tuple[bool, float, float, int]] = []
    """Each traced transfer: whether it was sent or received, its start, its seconds and all its bytes."""
    work: list[tuple[float, float]] = []
    """From when to when the stage ran steps, for this request or for others."""


class Finished(msgspec.Struct, tag=True, array_like=True):
    """A stage is done with the request. A stage cut short by the one before it says "length" too."""

    reason: FinishReason
    stop_reason: int | str | None = None
    tokens_in: int = 0
    tokens_out: int = 0
    seconds: float = 0.0
    stop_token: tuple[int, float] | None = None
    """The id that ended it and its logprob, if those were asked for. A talker's is in no frame."""
    timing: StageTiming = msgspec.field(default_factory=StageTiming)


Chunk = Text | Audio | Transcript | VoiceEncoding | Progress | Image | Frames | Latents
Output = Chunk | Finished
