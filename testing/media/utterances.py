"""Real words for tests whose audio must get past voice activity detection, spoken by the cascade's voice."""

import functools

import numpy as np
import soxr

from omni_models.piper.voices import fetch_voice

RATE = 16000


@functools.cache
def _voice():
    from piper import PiperVoice

    return PiperVoice.load(fetch_voice())


@functools.cache
def utterance(text):
    """Float32 samples at `RATE`, the same each time, with a peak of 0.5."""
    from piper import SynthesisConfig

    chunks = list(_voice().synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0, volume=0.5)))
    samples = np.concatenate([chunk.audio_float_array for chunk in chunks])
    return soxr.resample(samples, chunks[0].sample_rate, RATE)


def hiss(seconds, level=0.003):
    return np.random.default_rng(0).normal(0, level, int(seconds * RATE)).astype(np.float32)


def pcm(samples):
    """As `serving.wav_bytes` takes them."""
    return np.round(samples * 32767).astype(np.int16)[:, None]
