"""Headerless mono sound on the wire: 16-bit PCM, and G.711's two laws."""

import numpy as np
import soxr

from omni_entrypoints.audio.encode import Encoder

PCM = "audio/pcm"


def _mu_law() -> np.ndarray:
    code = np.arange(256) ^ 0xFF
    size = ((8 * (code & 15) + 132) << (code >> 4 & 7)) - 132
    return np.where(code & 128, -size, size)


def _a_law() -> np.ndarray:
    code = np.arange(256) ^ 0x55
    step, segment = 16 * (code & 15) + 8, code >> 4 & 7
    size = np.where(segment, (step + 256) << segment >> 1, step)
    return np.where(code & 128, size, -size)


LAWS = {"audio/pcmu": _mu_law() / 32768, "audio/pcma": _a_law() / 32768}
"""The sample that each byte stands for."""


class Reader:
    """Bytes cut anywhere, to float32 samples at the rate `wanted`."""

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
            samples = self._law[np.frombuffer(data, np.uint8)].astype(np.float32)
        samples = self._resampler.resample_chunk(samples, last)
        if last:
            self._resampler.clear()
            self._odd = b""
        return samples


class Writer:
    """Float32 samples at the rate `given`, to bytes."""

    def __init__(self, kind: str, rate: int, given: int) -> None:
        self._law, self._pcm = LAWS.get(kind), Encoder(rate)
        self._resampler = soxr.ResampleStream(given, rate, 1) if given != rate else None

    def write(self, samples: np.ndarray, last: bool = False) -> bytes:
        if self._resampler:
            samples = self._resampler.resample_chunk(np.array(samples, np.float32), last)
        if self._law is None:
            return self._pcm.encode(samples)
        codes = np.argsort(self._law).astype(np.uint8)
        levels = self._law[codes]
        return codes[np.searchsorted((levels[1:] + levels[:-1]) / 2, samples)].tobytes()
