"""What needs no model: cutting text, changing speed, and writing files."""

import asyncio
import io
import random
from itertools import pairwise

import av
import numpy as np
import pytest

from omni_entrypoints.audio.tempo import Tempo
from omni_entrypoints.audio.writer import AudioFormat, Writer
from omni_entrypoints.engine import segments
from omni_entrypoints.inputs.media.audio import decode
from omni_models.processing.speech.sentences import MAX_SENTENCE

WORDS = ["sky ", "Blue ", "Dr. Who ", "3.14 ", "你好。", "天空", "end. ", "Why? ", "so, ", "\n\n", "x" * 70]
TONE = (0.3 * np.sin(np.arange(48_000) * 2 * np.pi * 220 / 24000)).astype(np.float32)


def texts(text):
    return [piece.text for piece in segments.split(text)]


def test_pieces_are_bounded_and_hold_every_word_once():
    rng = random.Random(0)
    for _ in range(100):
        text = "Go " + "".join(rng.choices(rng.sample(WORDS, rng.randint(1, 6)), k=rng.randint(1, 400)))
        pieces = texts(text)
        assert "".join("".join(pieces).split()) == "".join(text.split())
        assert all(len(one.encode()) <= segments.SEGMENT_BYTES or len(one) <= MAX_SENTENCE for one in pieces)


@pytest.mark.parametrize("sentence", ["The sky is blue today. ", "今天的天空很蓝。"])
def test_pieces_end_with_sentences_and_are_full(sentence):
    *pieces, _ = texts(sentence * 300)
    assert set(pieces) == {(sentence * (segments.SEGMENT_BYTES // len(sentence.encode()))).strip()}


def test_a_stretch_with_nothing_to_say_is_no_piece():
    pieces = texts("Before. " + "=" * 3000 + " After.")
    assert [piece.strip("= ") for piece in pieces] == ["Before.", "After."]


def test_a_paragraph_starts_a_piece_after_a_pause():
    text = (
        "\n# Title\nOne. Two\n\n* * *\n\nChapter 2\nIt was late, and the line was wrapped at its end by\nBob."
    )
    assert segments.split(text) == [
        ("# Title", False),
        ("One. Two", True),
        ("Chapter 2", True),
        ("It was late, and the line was wrapped at its end by\nBob.", True),
    ]


@pytest.mark.parametrize("rate", [8000, 24000])
@pytest.mark.parametrize("speed", [0.25, 0.4, 0.9, 1, 2, 3.3, 4])
def test_speed_changes_the_length_and_not_the_pitch_however_it_is_chunked(speed, rate):
    def changed(borders):
        tempo = Tempo(24000, speed, rate)
        return np.concatenate([*(tempo.change(TONE[a:b]) for a, b in pairwise(borders)), tempo.finish()])

    whole = changed([0, len(TONE)])
    assert len(whole) == round(2 * rate / speed)
    assert np.abs(np.fft.rfft(whole)).argmax() * rate / len(whole) == pytest.approx(220, abs=2)
    assert np.abs(whole[-rate // 20 :]).max() > 0.1
    cuts = sorted(random.Random(speed).choices(range(len(TONE)), k=9))
    np.testing.assert_allclose(changed([0, *cuts, len(TONE)]), whole, atol=1e-6)
    assert len(changed([0, 100])) == round(100 * rate / 24000 / speed)


@pytest.mark.parametrize("rate", [8000, 24000])
@pytest.mark.parametrize("name", ["wav", "mp3", "flac", "aac", "opus"])
def test_a_saved_file_holds_the_sound_and_states_its_length(name, rate):
    async def chunks():
        for chunk in np.split(TONE, 25):
            yield chunk

    file = io.BytesIO()
    assert asyncio.run(Writer(AudioFormat(name, 2, rate), 24000).save(chunks(), file)) == len(file.getvalue())
    clip = decode(file, 30)
    slack = 2400 / rate if name in ("mp3", "aac") else 0.001  # These two add their delay and padding.
    assert 0.999 <= clip.seconds <= 1 + slack
    assert np.abs(np.fft.rfft(clip.samples)).argmax() / clip.seconds == pytest.approx(220, abs=2)
    with av.open(io.BytesIO(file.getvalue())) as container:
        assert container.duration / av.time_base == pytest.approx(1, abs=slack + 0.01)
