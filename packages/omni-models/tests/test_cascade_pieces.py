"""How the cascade cuts text for the speaker, and sound for the listener."""

import random

import numpy as np
import pytest

from omni_core.request import Clip
from omni_models.cascade.windows import windows
from omni_models.markdown import spoken
from omni_models.sentences import MAX_PIECE, Splitter

WORDS = [
    "sky",
    "Blue",
    "Dr. Who",
    "3.14",
    "e.g.",
    "你好。",
    "end.",
    "Why?",
    '"No!"',
    "so,",
    "**bold**",
    "1.",
    "-",
]


def split(*chunks):
    splitter = Splitter()
    pieces = [piece for chunk in chunks for piece in splitter.add(chunk)]
    return [*pieces, splitter.flush()]


def texts(seed):
    rng = random.Random(seed)
    for _ in range(200):
        words = rng.sample(WORDS, rng.randint(1, 5))
        gaps = rng.choice([[" "], [" ", " ", "  ", "\n", "\r\n", "\n\n"]])
        yield "".join(rng.choice(words) + rng.choice(gaps) for _ in range(rng.randint(0, 150)))


def test_any_chunking_gives_the_same_pieces_and_loses_nothing():
    rng = random.Random(0)
    for text in texts(1):
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(0, len(text))))
        chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        assert split(*chunks) == split(text)
        assert "".join(split(text)) == text


def test_pieces_are_bounded_and_keep_numbers_and_titles_whole():
    for text in texts(2):
        pieces = split(text)
        assert max(map(len, pieces)) <= MAX_PIECE
        for whole in ("3.14", "Dr. Who"):
            assert sum(piece.count(whole) for piece in pieces) == text.count(whole)


@pytest.mark.parametrize("unit", ["a", " ", "word ", ".", "\n", "你", "Dr. "])
def test_text_without_a_sentence_end_is_bounded(unit):
    pieces = split(unit * 2000)
    assert "".join(pieces) == unit * 2000
    assert all(0 < len(piece) <= MAX_PIECE for piece in pieces)


@pytest.mark.parametrize(
    "pieces",
    [
        ["Pi is 3.14. ", "Dr. Smith said so! ", "Did he? ", "Yes."],
        ['"Why?" she asked. ', '"Because." ', "J. K. Rowling left the U.S. Army, e.g. Monday."],
        ["Two tips:\n", "1. Sleep.\n", "2. Eat\n", "- Well\r\n\r\n", "# Title\n", "Text"],
        ["A line that was\r\nWrapped goes on. ", "**So it does.** ", "Good."],
        ["他说：「你好。」", "再见！", "好"],
    ],
)
def test_sentences(pieces):
    assert split("".join(pieces)) == pieces


def test_a_sentence_is_given_out_as_soon_as_the_next_begins():
    assert Splitter().add("It is blue. T") == ["It is blue. "]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("## A **bold**, *new* `plan`", "A bold, new plan"),
        ("* one\n- two\n> three", "one two three"),
        ("See [the map](https://example.com/a_b) or ~~not~~.", "See the map or not."),
        ("```python\n", ""),
        ("---", ""),
        ("|---|:-:|", ""),
        ("C# has 3 * 4 = 12, or -12", "C# has 3 * 4 = 12, or -12"),
        ("\ufeffsnake_case [[x]] a\0b\x01", "snake case x a b"),
    ],
)
def test_marks_are_not_read_out(text, said):
    assert spoken(text) == said


def test_long_audio_is_cut_in_its_pauses_and_nothing_is_lost():
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 70 * 16000).astype(np.float32)
    for second in (24, 51):
        samples[second * 16000 : second * 16000 + 4000] *= 0.01
    cut = windows([Clip(samples, 16000)])
    assert np.allclose(np.concatenate(cut), samples, atol=1e-6)
    assert np.cumsum([len(window) for window in cut]) / 16000 == pytest.approx([24.125, 51.125, 70], abs=0.05)
