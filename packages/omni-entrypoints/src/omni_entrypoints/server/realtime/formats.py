"""Headerless mono audio on the wire: 16-bit PCM, and G.711's two laws."""

import math

import numpy as np
import soxr

from omni_entrypoints.audio.encode import Encoder
from omni_entrypoints.audio.g711 import A_LAW, MU_LAW

PCM = "audio/pcm"
LAWS = {"audio/pcmu": MU_LAW, "audio/pcma": A_LAW}
REACH = 96
"""How far the resampler's filter reaches to either side, in samples at the lower rate."""


class Reader:
    """Decodes bytes, cut anywhere, to float32 samples at the rate `wanted`."""

    def __init__(self, kind: str, rate: int, wanted: int) -> None:
        self._law = LAWS.get(kind)
        self.bytes_per_second = rate * (2 if self._law is None else 1)
        self._resampler = PromptResampler(rate, wanted) if rate != wanted else None
        self._odd = b""

    def read(self, data: bytes, last: bool = False) -> np.ndarray:
        """With `last`, it gives what the resampler holds back, and starts afresh."""
        if self._law is None:
            data = self._odd + data
            self._odd = data[len(data) & ~1 :]
            samples = np.frombuffer(data, "<i2", len(data) // 2) / np.float32(32768)
        else:
            samples = self._law.decode(data)
        if last:
            self._odd = b""
        return self._resampler.resample(samples, last) if self._resampler else samples


class PromptResampler:
    """Resamples a stream, and holds back only what the filter has yet to see. soxr's own streams work in
    blocks: they would keep an answer's first chunk until the second came, and 0.1 s of a telephone call."""

    def __init__(self, given: int, wanted: int) -> None:
        self._rates, common = (given, wanted), math.gcd(given, wanted)
        # Both rates have a sample at the start of each period.
        self._inputs, self._outputs = given // common, wanted // common
        self._margin = -(-REACH // min(self._inputs, self._outputs))
        self._held = self._lead = np.zeros(self._margin * self._inputs, np.float32)

    def resample(self, samples: np.ndarray, last: bool) -> np.ndarray:
        held = np.concatenate([self._held, samples], dtype=np.float32)
        periods = max(len(held) // self._inputs - 2 * self._margin, 0)
        self._held = self._lead if last else held[periods * self._inputs :].copy()
        result: np.ndarray = soxr.resample(held, *self._rates)[self._margin * self._outputs :]
        return result if last else result[: periods * self._outputs]


class Writer:
    """Encodes float32 samples at the rate `given` to bytes."""

    def __init__(self, kind: str, rate: int, given: int) -> None:
        self._law, self._pcm = LAWS.get(kind), Encoder(rate)
        self._resampler = PromptResampler(given, rate) if given != rate else None

    def write(self, samples: np.ndarray, last: bool = False) -> bytes:
        if self._resampler:
            samples = self._resampler.resample(samples, last)
        return (self._law or self._pcm).encode(samples)
