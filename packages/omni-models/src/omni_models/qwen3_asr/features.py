"""A clip as the encoder's input, and the count of the rows that it becomes."""

import numpy as np
import soxr

from omni_core.request import Clip
from omni_models.processing.mel import LogMel
from omni_models.processing.validate import checked_samples
from omni_models.qwen3_asr.config import HOP, N_FFT, RATE
from omni_models.qwen_thinker.config import AudioConfig
from omni_models.qwen_thinker.messages import Spectrogram

MIN_SAMPLES = RATE // 2
"""A shorter clip is filled up with silence, as in training."""
FRAMES_PER_ROW = 8


class Features:
    def __init__(self, config: AudioConfig) -> None:
        self._log_mel = LogMel(config.num_mel_bins, RATE, N_FFT, HOP)
        self._chunk = 2 * config.n_window

    def rows(self, clip: Clip) -> int:
        chunks, rest = divmod(_length(clip) // HOP, self._chunk)
        return chunks * -(-self._chunk // FRAMES_PER_ROW) + -(-rest // FRAMES_PER_ROW)

    def spectrogram(self, clip: Clip) -> Spectrogram:
        samples, length = checked_samples(clip, "The audio", "audio"), _length(clip)
        if clip.rate != RATE:
            samples = soxr.resample(samples, clip.rate, RATE, quality="HQ")[:length]
        features = self._log_mel(_filled(samples, length))
        return Spectrogram(b"", _filled(features, self._chunk), features.shape[1])


def _length(clip: Clip) -> int:
    return max(len(clip.samples) * RATE // clip.rate, MIN_SAMPLES)


def _filled(values: np.ndarray, length: int) -> np.ndarray:
    """`values` with zeros after them, if their last axis is shorter than `length`."""
    missing = length - values.shape[-1]
    return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, missing)]) if missing > 0 else values
