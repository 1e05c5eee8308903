"""The client's count of a stream's audio, against a decoder's."""

import io
import random

import av
import numpy as np
import pytest

from omni_entrypoints.bench.formats import METERS, BadReplyError
from testing.media.encoded import encoded


def sound(count):
    return np.random.default_rng(count).uniform(-0.3, 0.3, count).astype(np.float32)


def decoded_seconds(data):
    with av.open(io.BytesIO(data)) as container:
        return sum(frame.samples / frame.rate for frame in container.decode())


@pytest.mark.parametrize(
    ("form", "rate"),
    [*(("mp3", rate) for rate in (8000, 11025, 24000, 44100)), ("opus", 8000), ("opus", 24000)],
)
def test_the_count_is_a_decoders_however_the_bytes_are_cut(form, rate):
    draw, count = random.Random(rate), rate + 123
    data, meter, start = encoded(form, sound(count), rate), METERS[form](0), 0
    counts = []
    while start < len(data):
        meter.add(data[start : (start := start + draw.choice([1, 3, 30, 500]))])
        counts.append(meter.samples)
    meter.finish()
    assert meter.samples / meter.rate == pytest.approx(decoded_seconds(data))
    assert 0 <= meter.samples - count * meter.rate / rate <= meter.padding
    assert counts == sorted(counts) and len(set(counts)) > 5


def test_an_mp3s_tags_are_no_audio():
    def counted(**options):
        with av.open(file := io.BytesIO(), "w", "mp3", container_options=options) as container:
            track = container.add_stream("libmp3lame", 24000, layout="mono")
            frame = av.AudioFrame.from_ndarray(sound(24000)[None], "flt", "mono")
            frame.sample_rate = 24000
            container.mux([*track.encode(frame), *track.encode(None)])
        (meter := METERS["mp3"](0)).add(file.getvalue())
        return meter.samples, file.getvalue()[:3]

    assert counted() == (counted(id3v2_version="0", write_xing="0")[0], b"ID3")


@pytest.mark.parametrize("form", ["mp3", "opus"])
def test_other_bytes_and_a_cut_frame_are_bad_replies(form):
    with pytest.raises(BadReplyError, match="not a series of"):
        METERS[form](0).add(encoded("wav", sound(100)))
    (meter := METERS[form](0)).add(encoded(form, sound(9000))[:-1])
    with pytest.raises(BadReplyError, match="middle of a frame"):
        meter.finish()
