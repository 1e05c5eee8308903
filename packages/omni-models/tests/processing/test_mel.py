"""The log-mel spectrogram against Transformers'."""

import numpy as np
import pytest
from transformers import WhisperFeatureExtractor

from omni_models.processing.mel import LogMel

RATE = 16000


def noise(count):
    return np.random.default_rng(count).uniform(-0.3, 0.3, count).astype(np.float32)


@pytest.mark.parametrize("bins", [16, 80, 128])
@pytest.mark.parametrize(
    "samples",
    [noise(400), noise(9 * RATE + 77), np.zeros(RATE, np.float32), np.pad(noise(RATE), (0, RATE))],
    ids=["shortest", "long", "silence", "floor"],
)
def test_it_equals_whispers_features(bins, samples):
    batch = WhisperFeatureExtractor(bins)(samples, sampling_rate=RATE, padding=False, truncation=False)
    features = LogMel(bins, RATE, 400, 160)(samples)
    np.testing.assert_allclose(features, batch["input_features"][0], atol=5e-5, strict=True)


def test_a_clip_that_grows_keeps_the_bits_of_its_start():
    log_mel, samples = LogMel(128, RATE, 400, 160), noise(12 * RATE)
    whole = log_mel(samples)
    for frames in (203, 802, 1001):
        np.testing.assert_array_equal(log_mel(samples[: frames * 160])[:, :-2], whole[:, : frames - 2])
