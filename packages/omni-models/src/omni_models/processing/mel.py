"""Whisper's log-mel spectrogram.

It is written in NumPy, without matrix products, so that it takes one core and a column's bits do not depend
on the clip's length. The caches then recognise the start of a clip that has grown.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from transformers.audio_utils import mel_filter_bank

BLOCK_FRAMES = 400
"""Frames that are computed together. Their spectra fit in a core's cache."""
FFT_FRAMES = 32
"""Frames in one transform. Larger arrays would each be new memory, which takes as long as the arithmetic."""
TOP_HERTZ = 8000.0
DECADES = 8.0
"""The range of powers that is kept below the clip's highest."""


class LogMel:
    def __init__(self, bins: int, rate: int, n_fft: int, hop: int) -> None:
        self._hop = hop
        self._window = np.hanning(n_fft + 1)[:-1]
        filters = mel_filter_bank(n_fft // 2 + 1, bins, 0.0, TOP_HERTZ, rate, "slaney", "slaney").T
        # A filter covers a few neighbouring frequencies, and high ones cover the most. Term n holds each
        # filter's n-th frequency and weight, from the first filter that has so many.
        lowest, counts = (filters > 0).argmax(1), (filters > 0).sum(1)
        filters, self._terms = np.pad(filters, ((0, 0), (0, counts.max()))), []
        for n in range(counts.max()):
            own = np.arange((counts > n).argmax(), bins)
            weights = filters[own, lowest[own] + n].astype(np.float32)
            self._terms.append((own[0], np.minimum(lowest[own] + n, n_fft // 2), weights[:, None]))
        self._bins = bins

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """Float32 `[bins, len(samples) // hop]` of float32 `[samples]`."""
        padded = np.pad(samples, len(self._window) // 2, mode="reflect")
        frames = sliding_window_view(padded, len(self._window))[:: self._hop][: len(samples) // self._hop]
        mel = np.zeros((self._bins, len(frames)), np.float32)
        for start in range(0, len(frames), BLOCK_FRAMES):
            power = self._power(frames[start : start + BLOCK_FRAMES])
            for first, frequencies, weights in self._terms:
                mel[first:, start : start + BLOCK_FRAMES] += power[frequencies] * weights
        np.log10(np.maximum(mel, 1e-10, out=mel), out=mel)
        np.maximum(mel, mel.max() - DECADES, out=mel)
        mel += 4
        mel /= 4
        return mel

    def _power(self, frames: np.ndarray) -> np.ndarray:
        """Float32 `[frequencies, frames]`."""
        power = np.empty((len(self._window) // 2 + 1, len(frames)), np.float32)
        for start in range(0, len(frames), FFT_FRAMES):
            spectra = np.fft.rfft(frames[start : start + FFT_FRAMES] * self._window)
            power[:, start : start + FFT_FRAMES] = (spectra.real**2 + spectra.imag**2).T
        return power
