"""The generation runner for streaming vocoders: codec frames in, sound out, state carried in slots."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from omni_core.device import Download, buckets
from omni_core.errors import StageError
from omni_core.kernels.layout import Streams
from omni_core.memory import Memory
from omni_core.outputs import Audio, FinishReason
from omni_core.planner import Grant, Need
from omni_core.runners.frames import Frames
from omni_core.stage import Job, StageContext, Usage

__all__ = ["GenerationRunner", "StreamingModel"]

STEPS_IN_FLIGHT = 2


class StreamingModel(nn.Module, ABC):
    codebooks: int
    codebook_size: int
    samples_per_frame: int
    seconds_per_frame: float
    lead = 0
    """Samples at the start of a stream that are not sound, and are dropped. Less than a frame's."""

    @abstractmethod
    def allocate(self, memory: Memory, slots: int, max_frames: int) -> list[torch.Tensor]:
        """Allocate the carried state, and return all of it as views whose first axis is the slot."""

    @abstractmethod
    def forward(self, codes: torch.Tensor, streams: Streams) -> torch.Tensor:
        """`[batch, frames, codebooks]` to `[batch, frames * samples_per_frame]`. Captured in graphs."""


@dataclass(eq=False)
class _Request:
    job: Job
    first_chunk: int
    silent: deque[np.ndarray] = field(default_factory=deque)
    frames: deque[np.ndarray] = field(default_factory=deque)
    borders: deque[int] = field(default_factory=deque)
    """Where each unconsumed chunk from the stage before ends, in frames from the start."""
    offset: int = 0
    spoken: int = 0
    in_flight: int = 0
    ended: FinishReason | None = None
    slot: int | None = None
    swapped: list[Download] | None = None


class _Chunk(NamedTuple):
    request: _Request
    codes: np.ndarray
    silent: bool
    first: bool


class GenerationRunner:
    def __init__(self, context: StageContext, load: Callable[[], StreamingModel]) -> None:
        options = context.options
        self._device, self._load = context.device, load
        self._max_frames, self._first_chunk = options.codec_chunk_frames, options.initial_codec_chunk_frames
        self._max_batch = options.max_num_seqs or (128 if self._device.is_cuda else 16)
        self._step_frames = max(self._max_frames, 256 if self._device.is_cuda else 32)
        # A request outlasts its talker slot by a chunk, and should not be swapped out for its successor.
        self._slot_count = self._max_batch + self._max_batch // 4
        self._free_slots = list(range(self._slot_count))
        self._frame_sizes = buckets(self._max_frames, fine=False)
        self._graphs: dict[tuple[int, int], Callable[[], None]] = {}
        self._requests: dict[int, _Request] = {}
        self._holders: set[_Request] = set()
        self._due: set[_Request] = set()
        self._in_flight: deque[tuple[list[_Chunk], Download]] = deque()
        self._steps = self._swaps = 0

    def load(self) -> Need:
        memory = self._device.memory
        with self._device.stream():
            model = self.model = self._load()
            self._state = model.allocate(memory, self._slot_count + 1, self._max_frames)
            self._inputs = memory.zeros("state", (self._step_frames * (model.codebooks + 3),), torch.int64)
            self._samples = memory.zeros(
                "state", (self._step_frames * model.samples_per_frame,), torch.float32
            )
            largest = self._batch_sizes(self._max_frames)[-1], self._max_frames
            self._upload([], *largest)
            working = self._device.peak_bytes(partial(self._run, *largest))
        return Need(
            weights=memory.allocated["weights"],
            working=working,
            slots=memory.allocated["state"],
            max_num_seqs=self._max_batch,
        )

    def start(self, grant: Grant) -> None:
        if self._device.is_cuda:
            self.capture()

    def capture(self) -> None:
        """Fix the shapes that steps are padded to. Largest first, so the others fit in its memory."""
        with self._device.stream():
            for frames in reversed(self._frame_sizes):
                for batch in reversed(self._batch_sizes(frames)):
                    self._upload([], batch, frames)
                    self._graphs[batch, frames] = self._device.capture(partial(self._run, batch, frames))

    def add(self, job: Job) -> None:
        asked = job.input.initial_chunk_frames
        first = (self._first_chunk if asked is None else asked) or self._max_frames
        self._requests[job.id] = _Request(job, first)

    def feed(self, request: int, payload: Frames) -> None:
        state, codes, model = self._requests[request], payload.codes, self.model
        if codes.shape[1:] != (model.codebooks,) or (
            len(codes) and not 0 <= codes.min() <= codes.max() < model.codebook_size
        ):
            raise StageError(
                f"it was sent a frame that is not {model.codebooks} ids below {model.codebook_size}"
            )
        (state.silent if payload.silent else state.frames).extend(codes)
        state.borders.append(state.offset + len(state.silent) + len(state.frames))
        self._settle(state)

    def end(self, request: int, reason: FinishReason) -> None:
        self._requests[request].ended = reason
        self._settle(self._requests[request])

    def abort(self, request: int) -> None:
        if state := self._requests.pop(request, None):
            self._due.discard(state)
            self._vacate(state)

    def deadline(self) -> float | None:
        if len(self._in_flight) == STEPS_IN_FLIGHT:
            return None
        return min((request.job.deadline for request in self._ready()), default=None)

    def launch(self) -> None:
        ready = sorted(self._ready(), key=lambda request: (request.job.priority, request.job.deadline))
        if not ready:
            return
        # The most urgent request sets the shape; others join if their chunk is no longer.
        frames = self._frame_sizes[bisect_left(self._frame_sizes, self._available(ready[0]))]
        sizes = self._batch_sizes(frames)
        chosen = [request for request in ready if self._available(request) <= frames][: sizes[-1]]
        with self._device.stream():
            for request in chosen:
                if request.slot is None:
                    self._seat(request, chosen)
            chunks = [self._cut(request) for request in chosen]
            if self._graphs:
                batch = sizes[bisect_left(sizes, len(chunks))]
            else:
                batch, frames = len(chunks), max(len(chunk.codes) for chunk in chunks)
            self._upload(chunks, batch, frames)
            self._graphs.get((batch, frames), partial(self._run, batch, frames))()
            length = frames * self.model.samples_per_frame
            download = self._device.download(self._samples[: len(chunks) * length].view(-1, length))
        self._in_flight.append((chunks, download))
        self._steps += 1
        for request, codes, *_ in chunks:
            request.offset += len(codes)
            request.in_flight += 1
            self._settle(request)

    def collect(self) -> bool:
        while self._in_flight and self._in_flight[0][1].ready():
            chunks, download = self._in_flight.popleft()
            for (request, codes, silent, first), row in zip(chunks, download.array(), strict=True):
                if request.job.id not in self._requests:
                    continue
                request.in_flight -= 1
                samples = row[self.model.lead if first else 0 : len(codes) * self.model.samples_per_frame]
                if not np.isfinite(samples).all():
                    self.abort(request.job.id)
                    request.job.fail(StageError("the model's samples are not finite"))
                    continue
                if not silent:
                    request.job.output(Audio(samples, codes))
                    request.job.made(
                        len(samples) / self.model.samples_per_frame * self.model.seconds_per_frame
                    )
                self._settle(request)
        return bool(self._in_flight)

    def reset_cache(self) -> None:
        """A stream's state outlasts a sleep, and is kept under new weights: dropping it would click."""

    def usage(self) -> Usage:
        return Usage(len(self._requests), len(self._holders), steps=self._steps, preemptions=self._swaps)

    def _batch_sizes(self, frames: int) -> list[int]:
        return buckets(min(self._max_batch, self._step_frames // frames), fine=False)

    def _ready(self) -> list[_Request]:
        return [request for request in self._due if request.job.credit > request.in_flight]

    def _available(self, request: _Request) -> int:
        if request.silent:
            return min(len(request.silent), self._max_frames)
        return min(
            len(request.frames), self._max_frames, self._max_frames if request.spoken else request.first_chunk
        )

    def _settle(self, request: _Request) -> None:
        consumed = 0
        while request.borders and request.borders[0] <= request.offset:
            request.borders.popleft()
            consumed += 1
        if consumed:
            request.job.consumed(consumed)
        # Chunks double, so each one is made while the sound before it is still playing.
        wanted = 1 if request.ended else min(self._max_frames, max(request.first_chunk, request.spoken))
        if request.silent or len(request.frames) >= wanted:
            self._due.add(request)
            return
        self._due.discard(request)
        if request.ended and not request.in_flight:
            self.abort(request.job.id)
            request.job.finish(request.ended, tokens_in=request.offset)

    def _cut(self, request: _Request) -> _Chunk:
        silent, count = bool(request.silent), self._available(request)
        source = request.silent or request.frames
        request.spoken += 0 if silent else count
        return _Chunk(request, np.stack([source.popleft() for _ in range(count)]), silent, not request.offset)

    def _seat(self, request: _Request, batch: list[_Request]) -> None:
        """Find a slot, if need be by moving a stalled or unhurried request's state to the host."""
        if not self._free_slots:
            idle = self._holders.difference(batch)
            victim = max(idle, key=lambda other: (other.job.credit <= 0, other.job.deadline))
            victim.swapped = [self._device.download(tensor[victim.slot]) for tensor in self._state]
            self._vacate(victim)
            self._swaps += 1
        request.slot = self._free_slots.pop()
        self._holders.add(request)
        if request.swapped:
            for tensor, saved in zip(self._state, request.swapped, strict=True):
                tensor[request.slot].copy_(saved.tensor, non_blocking=True)
            request.swapped = None

    def _vacate(self, request: _Request) -> None:
        if request.slot is not None:
            self._free_slots.append(request.slot)
            self._holders.remove(request)
            request.slot = None

    def _upload(self, chunks: list[_Chunk], batch: int, frames: int) -> None:
        host = np.zeros(batch * (3 + frames * self.model.codebooks), np.int64)
        columns, codes = host[: 3 * batch].reshape(3, batch), host[3 * batch :].reshape(batch, frames, -1)
        columns[0] = self._slot_count  # Padding's slot.
        for row, (request, own, *_) in enumerate(chunks):
            columns[:, row] = np.array([request.slot, request.offset, len(own)])
            codes[row, : len(own)] = own
        self._device.upload(host, self._inputs[: len(host)])

    def _run(self, batch: int, frames: int) -> None:
        slots, offsets, lengths = self._inputs[: 3 * batch].view(3, batch)
        codes = self._inputs[3 * batch :][: batch * frames * self.model.codebooks].view(batch, frames, -1)
        samples = self.model(codes, Streams(slots, offsets, lengths, frames))
        self._samples[: samples.numel()] = samples.flatten()
