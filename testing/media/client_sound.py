"""Compares what a client heard with the plain pcm reply."""

import io

import av
import numpy as np

TEXT = "Hi."
LONG = "This goes on. " * 5000
RATE = 24000
PADDING = 2048
"""The most that a lossy encoder's delay and last frame add, in samples."""


def decoded(data, format):
    if format == "pcm":
        return np.frombuffer(data, "<i2").astype(int)
    resampler = av.AudioResampler("s16", "mono", RATE)
    with av.open(io.BytesIO(data), format={"opus": "ogg"}.get(format, format)) as file:
        frames = [out for frame in (*file.decode(audio=0), None) for out in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames]).astype(int)


def assert_sounds_like(heard, expected, format):
    if format in ("pcm", "wav", "flac"):
        assert len(heard) == len(expected)
        np.testing.assert_allclose(heard, expected, atol=2)
        return
    assert 0 <= len(heard) - len(expected) <= PADDING
    # Every part must match at one delay: a piece that is lost, repeated or encoded apart shifts the rest.
    delay = np.correlate(heard, expected - expected.mean()).argmax()
    parts = (np.array_split(sound[: len(expected)], 8) for sound in (heard[delay:], expected))
    assert min(np.corrcoef(one, other)[0, 1] for one, other in zip(*parts, strict=True)) > 0.8
