"""What a stream's first bytes hold, and the framing that Omni writes itself."""

import io
import random

import av
import numpy as np
import psutil
import pytest

from omni_entrypoints.audio import g711, ogg
from omni_entrypoints.audio.convert import Conversion, Converter
from omni_entrypoints.audio.writer import SAMPLE_RATES, AudioFormat
from omni_entrypoints.bench.formats import METERS
from testing.media.encoded import encoded

FRAME = 1920
TONE = (np.sin(np.arange(24000) * 2 * np.pi * 440 / 24000) / 2).astype(np.float32)


def decoded(data):
    with av.open(io.BytesIO(data)) as container:
        frames = list(container.decode())
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    return samples / (32768 if samples.dtype == np.int16 else 1), frames[0].rate


@pytest.mark.parametrize(
    ("conversion", "chunks"),
    [
        (Conversion("pcm", 24000, 24000, 1), 1),
        (Conversion("pcm", 24000, 8000, 1), 1),
        (Conversion("mulaw", 24000, 8000, 1), 1),
        (Conversion("opus", 24000, 24000, 1), 1),
        (Conversion("mp3", 24000, 24000, 1), 2),
        (Conversion("pcm", 24000, 24000, 1.25), 2),
    ],
)
def test_a_stream_begins_as_soon_as_it_can_play_for_60_ms(conversion, chunks):
    converter, meter = Converter(conversion), METERS[conversion.format](conversion.new_rate)
    given = [converter.convert(TONE[n * FRAME : (n + 1) * FRAME], last=False).data for n in range(chunks)]
    assert not any(given[:-1])
    meter.add(given[-1])
    assert meter.samples / meter.rate >= 0.06


def test_plain_samples_never_wait_and_a_short_reply_loses_nothing():
    assert len(Converter(Conversion("pcm", 24000, 24000, 1)).convert(TONE[:5], last=False).data) == 10
    converter = Converter(Conversion("mp3", 24000, 24000, 1))
    assert converter.convert(TONE[:FRAME], last=False).data == b""
    assert converter.convert(TONE[:0], last=True).data == encoded("mp3", TONE[:FRAME])


@pytest.mark.parametrize("asked", SAMPLE_RATES)
@pytest.mark.parametrize("name", ["mp3", "aac", "flac", "opus"])
def test_every_codec_at_every_rate_decodes_to_its_pitch_and_level(name, asked):
    conversion = Conversion(name, 24000, AudioFormat(name, None, asked).rate(24000), 1)
    samples, rate = decoded(Converter(conversion).convert(TONE, last=True).data)
    assert rate == (48000 if name == "opus" else asked)
    middle = samples[rate // 4 :][: rate // 2]
    assert np.abs(np.fft.rfft(middle)).argmax() * rate / len(middle) == pytest.approx(440, abs=2)
    assert middle.std() == pytest.approx(TONE.std(), rel=0.1)


@pytest.mark.parametrize("count", [1, 323, 324, 325, 480, 960, 5000])
def test_opus_ends_at_its_last_sample(count):
    assert len(decoded(encoded("opus", TONE[:count]))[0]) == 2 * count


@pytest.mark.parametrize("size", [0, 1, 254, 255, 256, 510, 1275])
def test_an_ogg_page_has_the_lacing_and_checksum_of_the_standard(size):
    page = ogg.page(packet := random.Random(size).randbytes(size), 7, 960)
    lacing, checksum = page[27 : 27 + page[26]], 0
    assert (sum(lacing), lacing[-1] < 255, page[27 + len(lacing) :]) == (size, True, packet)
    for byte in page[:22] + bytes(4) + page[26:]:
        checksum ^= byte << 24
        for _ in range(8):
            checksum = checksum << 1 ^ (0x104C11DB7 if checksum >> 31 else 0)
    assert page[22:26] == checksum.to_bytes(4, "little")


@pytest.mark.parametrize("law", [g711.MU_LAW, g711.A_LAW])
def test_g711_takes_the_nearest_level(law):
    samples = np.random.default_rng(0).uniform(-1, 1, 5000).astype(np.float32) ** 3 * 1.5
    levels = law.decode(bytes(range(256)))
    least = np.abs(samples[:, None] - levels).min(axis=1)
    np.testing.assert_array_equal(np.abs(law.decode(law.encode(samples)) - samples), least)


def test_a_stream_starts_no_thread():
    before = {thread.id for thread in psutil.Process().threads()}
    converter = Converter(Conversion("mp3", 24000, 8000, 1.25))
    assert converter.convert(TONE, last=False).data
    assert {thread.id for thread in psutil.Process().threads()} <= before
