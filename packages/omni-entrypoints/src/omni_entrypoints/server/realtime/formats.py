"""Headerless mono audio on the wire: 16-bit PCM, and G.711's two laws."""

import numpy as np
import soxr

from omni_entrypoints.audio.encode import Encoder
from omni_entrypoints.audio.g711 import A_LAW, MU_LAW

PCM = "audio/pcm"
LAWS = {"audio/pcmu": MU_LAW, "audio/pcma": A_LAW}


class Reader:
    """Decodes bytes, cut anywhere, to float32 samples at the rate `wanted`."""

    def __init__(self, kind: str, rate: int, wanted: int) -> None:
        self._law = LAWS.get(kind)
        self.bytes_per_second = rate * (2 if self._law is None else 1)
        self._resampler = soxr.ResampleStream(rate, wanted, 1)
        self._odd = b""

    def read(self, data: bytes, last: bool = False) -> np.ndarray:
        """With `last`, it gives what the resampler holds back, and starts afresh."""
        if self._law is None:
            data = self._odd + data
            self._odd = data[len(data) & ~1 :]
            samples = np.frombuffer(data, "<i2", len(data) // 2) / np.float32(32768)
        else:
            samples = self._law.decode(data)
        samples = self._resampler.resample_chunk(samples, last)
        if last:
            self._resampler.clear()
            self._odd = b""
        return samples


class Writer:
    """Encodes float32 samples at the rate `given` to bytes."""

    def __init__(self, kind: str, rate: int, given: int) -> None:
        self._law, self._pcm = LAWS.get(kind), Encoder(rate)
        self._resampler = soxr.ResampleStream(given, rate, 1) if given != rate else None

    def write(self, samples: np.ndarray, last: bool = False) -> bytes:
        if self._resampler:
            samples = self._resampler.resample_chunk(np.array(samples, np.float32), last)
        return (self._law or self._pcm).encode(samples)
