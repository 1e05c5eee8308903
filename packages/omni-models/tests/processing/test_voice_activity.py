"""Trimming a clip to its speech."""

import numpy as np
import pytest
import soxr

from omni_core.request import Clip
from omni_models.processing.voice_activity import trim_to_speech
from testing.media.utterances import RATE, hiss, utterance

SENTENCE = "Please close the window before the rain ruins the carpet."


def sines(seconds, *pitches):
    time = np.arange(int(seconds * RATE)) / RATE
    return sum(np.sin(2 * np.pi * pitch * time) for pitch in pitches).astype(np.float32) / len(pitches)


def melody(seconds):
    notes = np.random.default_rng(0).choice([220, 262, 294, 330, 392], 2 * seconds)
    fade = np.linspace(1, 0, RATE // 2, dtype=np.float32)
    return np.concatenate([sines(0.5, note, 1.5 * note, 2 * note) * fade for note in notes])


def trimmed(samples, rate=RATE):
    return trim_to_speech(Clip(samples, rate)).samples


WORDLESS = {
    "nothing": lambda: np.zeros(0, np.float32),
    "one sample": lambda: np.ones(1, np.float32),
    "silence": lambda: np.zeros(3 * RATE, np.float32),
    "offset": lambda: np.full(3 * RATE, 0.1, np.float32),
    "faint hiss": lambda: hiss(10),
    "loud hiss": lambda: hiss(10, 0.2),
    "hum": lambda: 0.05 * sines(10, 50, 100, 150),
    "beep": lambda: np.pad(0.5 * sines(1, 1000), RATE),
    "clicks": lambda: hiss(10, 0.3) * (np.arange(10 * RATE) % 6000 < 100),
}


@pytest.mark.parametrize("kind", WORDLESS)
def test_a_clip_without_speech_is_left_empty(kind):
    assert len(trimmed(WORDLESS[kind]())) == 0


@pytest.mark.parametrize("text", ["Yes.", SENTENCE])
@pytest.mark.parametrize(("before", "after"), [(0, 0), (0, 6), (6, 0), (6.3, 6)])
@pytest.mark.parametrize("setting", ["plain", "quiet", "noise", "music", "telephone", "after a bang"])
def test_speech_is_kept_whole_and_little_else(text, before, after, setting):
    rate, speech = RATE, utterance(text)
    if setting == "telephone":
        rate, speech = 8000, soxr.resample(speech, RATE, 8000)
    start = int(before * rate)
    samples = np.pad(speech, (start, after * rate))
    background = {"noise": hiss(20, 0.04), "music": 0.1 * melody(20)}.get(setting, hiss(20))
    samples = (samples + background[: len(samples)]) * (0.004 if setting in ("quiet", "after a bang") else 1)
    if setting == "after a bang" and before:
        samples[:800] = hiss(0.05, 0.3)
    kept = trimmed(samples, rate)
    assert samples[start : start + len(speech)].tobytes() in kept.tobytes()
    if setting != "music":  # The start of a note can pass for a vowel.
        assert len(kept) < len(speech) + 3 * rate


def test_a_long_pause_is_shortened_and_a_short_one_stays():
    word = utterance("Seven ships.")
    short, long = (np.concatenate([word, hiss(seconds), word]) for seconds in (1.5, 40))
    assert np.array_equal(trimmed(short), short)
    kept = trimmed(long)
    assert kept.tobytes().count(word.tobytes()) == 2 and len(kept) < 2 * len(word) + 3 * RATE
