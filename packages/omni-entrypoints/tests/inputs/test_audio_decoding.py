"""Damaged and joined audio files are read as a player reads them, and every layout keeps its level."""

import io
import random

import av
import numpy as np
import pytest

from omni_entrypoints.inputs.media import wav
from omni_entrypoints.inputs.media.audio import decode, from_array
from testing.harness.serving import tones, wav_bytes
from testing.media.media_files import audio_bytes
from testing.reference.reference_cases import Sound

RATE = 16000
VOICE = tones(6, RATE)[:, 0]
"""Longer than a block of the downmix."""
SILENCE = np.zeros_like(VOICE)
CODECS = {"mp3": "libmp3lame", "adts": "aac", "flac": "flac", "ogg": "libopus", "ac3": "ac3"}


def read(data, max_seconds=30):
    return decode(io.BytesIO(data), max_seconds)


def written(format, rate=48000, channels=1):
    return audio_bytes(tones(2, rate)[:, [0] * channels].copy(), rate, format, CODECS[format])


def pitch(samples, rate):
    return np.abs(np.fft.rfft(samples[:rate])).argmax()


@pytest.mark.parametrize("format", CODECS)
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-37],
        lambda data: data + bytes(5000),
        lambda data: data[:-900] + bytes(range(200)) + data[-700:],
    ],
    ids=["cut", "zeros", "hole"],
)
def test_damage_costs_only_its_own_packets(format, damage):
    clip = read(damage(written(format)))
    assert (0.95 if format == "ogg" else 1.7) < clip.seconds < 2.1  # An Ogg page holds a second.
    assert pitch(clip.samples, clip.rate) == pytest.approx(220, abs=5)


@pytest.mark.parametrize(("rate", "channels"), [(48000, 1), (24000, 2)])
@pytest.mark.parametrize("format", ["mp3", "adts", "ogg"])
def test_joined_files_are_read_whole(format, rate, channels):
    joined = written(format) + written(format, rate, channels)
    clip = read(joined)
    assert clip.seconds == pytest.approx(4, abs=0.2)
    assert pitch(clip.samples[-clip.rate :], clip.rate) == 220
    with pytest.raises(ValueError, match="limit of 3 s"):
        read(joined, 3)


def test_amr_with_pauses_gives_its_speech_frames():
    random = np.random.default_rng(0)
    burst = b"".join(b"\x3c" + random.bytes(31) for _ in range(7))
    comfort_noise, no_data = b"\x44" + random.bytes(5), b"\x7c"
    clip = read(b"#!AMR\n" + (burst + comfort_noise + no_data * 2) * 10)
    assert (clip.rate, len(clip.samples)) == (8000, 70 * 160)


@pytest.mark.parametrize("format", ["mp3", "adts", "ogg"])
def test_junk_behind_a_header_is_refused(format):
    with pytest.raises(ValueError, match=r"not readable audio|no samples"):
        read(written(format)[:7] + np.random.default_rng(0).bytes(200_000))


FIRST_HALF = np.arange(len(VOICE)) < 12 * 4096
LAYOUTS = {
    "centre of 5.1": [SILENCE, SILENCE, VOICE, SILENCE, SILENCE, SILENCE],
    "centre of 7.1": [SILENCE, SILENCE, VOICE, *[SILENCE] * 5],
    "front of 5.1": [VOICE, VOICE, *[SILENCE] * 4],
    "one side": [SILENCE, VOICE],
    "both sides": [VOICE, VOICE],
    "inverted": [VOICE, -VOICE],
    "two speakers in turn": [VOICE * FIRST_HALF, VOICE * ~FIRST_HALF],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_voice_keeps_its_level_in_any_layout(layout):
    samples = np.stack(LAYOUTS[layout], axis=1)
    files = wav_bytes(samples, RATE), audio_bytes(samples, RATE, "flac", "flac")
    for clip in (*map(read, files), from_array(samples, RATE, 30)):
        np.testing.assert_allclose(clip.samples, VOICE / 32768, atol=1e-3)


def test_a_raised_mix_does_not_clip():
    loud = tones(1, RATE, 8) / 9000
    assert np.abs(from_array(loud, RATE, 30).samples).max() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("seed", range(20))
def test_stereo_with_unrelated_channels_is_their_plain_mean(seed):
    samples = Sound(seed, 1.2345, 48000, 2).pcm()
    clip = decode(io.BytesIO(wav_bytes(samples, 48000)), 30)
    np.testing.assert_allclose(clip.samples, samples.mean(axis=1) / 32768, atol=1e-7)


@pytest.mark.parametrize("channels", [1, 2, 8])
@pytest.mark.parametrize(
    ("format", "codec"),
    [
        *(("wav", f"pcm_{kind}") for kind in ("u8", "s16le", "s24le", "s64le", "f32le", "f64le")),
        ("wv", "wavpack"),
        ("adts", "aac"),
    ],
)
def test_every_sample_format_gives_the_floats_of_ffmpegs_resampler(format, codec, channels):
    data = audio_bytes(tones(0.3, RATE)[:, [0] * channels].copy(), RATE, format, codec)
    with av.open(io.BytesIO(data)) as container:
        resampler = av.AudioResampler(format="flt")
        parts = [part for frame in container.decode(audio=0) for part in resampler.resample(frame)]
    floats = np.concatenate([part.to_ndarray().reshape(-1, channels) for part in parts])
    np.testing.assert_array_equal(read(data).samples, from_array(floats, RATE, 30).samples)


def test_a_wav_file_with_any_header_is_read_as_ffmpeg_reads_it(monkeypatch):
    def outcome(data):
        try:
            return (clip := read(data, 1)).rate, clip.samples.tobytes()
        except ValueError as error:
            return str(error)

    rng, samples = random.Random(0), tones(0.1, RATE)
    files = [wav_bytes(samples, RATE), audio_bytes(samples, RATE, "wav", "pcm_s16le")]
    assert all(wav.read_plain(io.BytesIO(data), 1) for data in files)
    files += [files[0][:-1], files[0][:30], files[0] + b"tail", wav_bytes(tones(1.2, RATE), RATE)]
    for _ in range(200):
        changed = bytearray(rng.choice(files[:2]))
        changed[rng.randrange(80)] = rng.choice([0, 1, 2, 255, rng.randrange(256)])
        files.append(bytes(changed))
    quick = list(map(outcome, files))
    monkeypatch.setattr(wav, "read_plain", lambda *_: None)
    assert [number for number, data in enumerate(files) if outcome(data) != quick[number]] == []
