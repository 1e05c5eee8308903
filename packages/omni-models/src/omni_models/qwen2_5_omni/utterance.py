"""One request in the vocoder: which windows to compute, and in what order. No tensors here.

The spectrogram is made in passes. A pass takes new blocks from noise through every step of the ODE,
beside the paths that the blocks before them took. Its last block lacks its successor, so the next pass
makes it again. A whole decode is one pass. BigVGAN reads only finished frames, with all the context that
can reach a sample, so it adds no error and no seam.

Where passes end depends on the settings and the count of codes alone, never on when codes arrive.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from omni_core.runners.vocoder.base import VocoderRequest
from omni_core.runners.vocoder.frames import Frames
from omni_core.stage import Job
from omni_models.qwen2_5_omni.config import CALLS, STEPS, Token2WavConfig


class DitWindow(NamedTuple):
    """A window of blocks to take one step along the ODE."""

    y: np.ndarray
    """`[blocks, frames, mel_dim]`"""
    numbers: np.ndarray
    lengths: np.ndarray
    codes: np.ndarray
    step: int
    skip: int
    """Leading blocks that are only context."""
    into: np.ndarray
    """Where the result goes."""


class MelWindow(NamedTuple):
    """A window of finished frames to turn into a chunk of audio."""

    mel: np.ndarray
    """`[frames, mel_dim]`"""
    skip: int
    """Leading frames that are only context."""
    codes: np.ndarray
    """The codes that the chunk is made from."""


def noise(seed: int, block: int, shape: tuple[int, int]) -> np.ndarray:
    """Where a block's path starts. It depends on nothing but the seed and the block's place."""
    key = np.array([seed % 2**64, block], np.uint64)
    return np.random.Generator(np.random.Philox(key=key)).standard_normal(shape, np.float32)


class Utterance(VocoderRequest):
    def __init__(
        self, job: Job, config: Token2WavConfig, seed: int, first: int, largest: int, capacity: int
    ) -> None:
        """`first` and `largest` are chunks' sizes and `capacity` that of a step, all in blocks."""
        super().__init__(job)
        self._config, self._dit, self._seed = config, config.dit_config, seed
        self._first, self._largest, self._capacity = first, largest, capacity
        self._codes: list[int] = []
        self._forgotten = 0
        """How many codes came before `_codes`. No window needs them again."""
        self.due: deque[DitWindow | MelWindow] = deque()
        """Windows that may be launched, in any order."""
        self.overflowed = False
        """Whether a window has overflowed float16. From then on the request's windows run in float32."""
        self.is_done = False
        self._wanted = 0.0
        """How many codes the pass needs, from the start."""
        self._rounds = self._plan()

    def extend(self, frames: Frames) -> None:
        super().extend(frames)
        self._codes += frames.codes[:, 0].tolist()

    def advance(self) -> None:
        """Line up the next windows once those before are back, and let the talker run to the pass's end."""
        if not self.due and not self.in_flight:
            windows = next(self._rounds, None)
            self.is_done = windows is None
            self.due.extend(windows or ())
        self.release(self._wanted)

    def _plan(self) -> Iterator[list[DitWindow] | list[MelWindow]]:
        """Rounds of windows, each of which needs the results of those before. Empty until codes arrive."""
        dit, per_block = self._dit, self._dit.codes_per_block
        held = -(-self._config.bigvgan_config.reach // dit.block_size)  # Blocks that BigVGAN sees ahead.
        path = np.empty((STEPS + 1, 0, dit.block_size, dit.mel_dim), np.float32)
        mel = np.empty((0, dit.mel_dim), np.float32)
        finished = spoken = 0  # In blocks.
        is_last = False
        while not is_last:
            # Chunks double, so each one is made while the audio before it is still playing.
            until = spoken + min(self._largest, max(self._first, spoken))
            end = until + held + dit.ahead
            self._wanted = np.inf if self.job.input.whole else end * per_block
            while self.received < self._wanted and not self.ended:
                yield []
            if is_last := self.received < self._wanted:
                until = end = -(-self.received // per_block)
            known = path.shape[1]
            path = np.pad(path, ((0, 0), (0, end - finished), (0, 0), (0, 0)))
            yield from self._solve(path, finished - known, known)
            if not is_last:
                path = path[:, : path.shape[1] - dit.ahead]
            mel = np.concatenate([mel, *path[-1, known:]])
            finished += path.shape[1] - known
            offset = finished * dit.block_size - len(mel)
            yield from self._speak(mel[: self.received * dit.repeats - offset], offset, spoken, until)
            spoken, mel = until, mel[-2 * held * dit.block_size :]
            path = path[:, max(0, path.shape[1] - dit.behind) :]
            oldest = min(spoken, finished - path.shape[1]) * per_block
            self._codes, self._forgotten = self._between(oldest, self.received), oldest

    def _between(self, first: int, last: int) -> list[int]:
        return self._codes[first - self._forgotten : last - self._forgotten]

    def _solve(self, path: np.ndarray, start: int, known: int) -> Iterator[list[DitWindow]]:
        """Fill in `path` `[STEPS + 1, blocks, frames, mel_dim]`, which begins at block `start` and is
        given for its first `known` blocks. Windows overlap by a step's reach, so splitting is exact."""
        dit, count, per_block = self._dit, path.shape[1], self._dit.codes_per_block
        numbers = start + np.arange(count)
        own = self._between(start * per_block, (start + count) * per_block)
        codes = np.array(own + [0] * (count * per_block - len(own)), np.int64).reshape(count, per_block)
        lengths = np.minimum((self.received - numbers * per_block) * dit.repeats, dit.block_size)
        for block in range(known, count):
            path[0, block] = noise(self._seed, start + block, (dit.block_size, dit.mel_dim))
        cuts = list(_windows(known, count, count, CALLS * dit.behind, CALLS * dit.ahead, self._capacity))
        for step in range(STEPS if cuts else 0):
            yield [
                DitWindow(
                    path[step, w], numbers[w], lengths[w], codes[w], step, a - w.start, path[step + 1, a:b]
                )
                for w, a, b in cuts
            ]

    def _speak(self, mel: np.ndarray, offset: int, first: int, last: int) -> Iterator[list[MelWindow]]:
        """BigVGAN's windows for blocks `first` to `last`, from `mel`, which begins at frame `offset`."""
        dit, vocoder = self._dit, self._config.bigvgan_config
        margin, room = -(-vocoder.reach // dit.repeats), self._capacity * dit.block_size - 2 * vocoder.gap
        # All in codes, so that a chunk holds whole ones.
        start, count = offset // dit.repeats, len(mel) // dit.repeats
        first, last = (min(block * dit.codes_per_block - start, count) for block in (first, last))
        for w, a, b in _windows(first, last, count, margin, margin, room // dit.repeats):
            codes = np.array(self._between(start + a, start + b))[:, None]
            frames = mel[w.start * dit.repeats : w.stop * dit.repeats]
            yield [MelWindow(frames, (a - w.start) * dit.repeats, codes)]


def _windows(
    first: int, last: int, count: int, before: int, after: int, room: int
) -> Iterator[tuple[slice, int, int]]:
    """Cover `first` to `last` of `count` items: each window with its context, and the span it keeps."""
    while first < last:
        start = max(0, first - before)
        stop = min(last + after, count, start + room)
        end = last if stop == min(last + after, count) else stop - after
        yield slice(start, stop), first, end
        first = end
