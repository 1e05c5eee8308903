"""An answer is cut into clauses or words as it is written, and is read no differently for that."""

import random
import re

import pytest

from omni_models.processing.speech.clauses import AnswerSplitter
from omni_models.processing.speech.english import spoken_form
from omni_models.processing.speech.plain import plain_text
from omni_models.processing.speech.sentences import split
from omni_models.processing.speech.word_stream import MAX_WORD, WordStream
from testing.harness.speech_fuzz import FRAGMENTS
from testing.reference.spoken_sentences import PAIRS

GLUE = [", ", ", and ", " because ", "; ", ": ", " that ", " ", ". ", ", I ", " but ", "\n", "，"]


def cut(kind, chunks):
    cutter = kind()
    return [piece for chunk in chunks for piece in cutter.add(chunk)] + cutter.flush()


def said(sentences):
    text = " ".join(spoken_form(plain_text(sentence.text)) for sentence in sentences)
    return re.sub(r"[,.;:]", " ", text).split()


@pytest.mark.parametrize(
    "text",
    [
        "Sure, |the shop opens at nine, |and it closes at five.",
        "Yes, |I think so.",
        "The sky looks blue |because air scatters blue light most.",
        "Hello! |Well, |it depends.",
        "好的，|我马上去。",
        "It costs $1,250.50, or so.",
        "We met on Monday, May 3, 2025, in Austin, TX.",
        "Ask John Smith, Jr. or Dr. Li, Ph.D.",
        "It weighs 5 lb, and is 3 ft, 4 in. long.",
        "Try **this, or that** first.",
        "Bread and butter and jam.",
        "This sentence takes quite long enough to say for a next one to be written. |So, it is left whole.",
    ],
)
def test_where_an_answer_is_cut(text):
    assert [one.text for one in cut(AnswerSplitter, text.replace("|", ""))] == text.split("|")


def test_a_clause_is_given_out_at_the_first_letter_after_its_comma():
    splitter = AnswerSplitter()
    assert not splitter.add("Of course,") and splitter.add(" t") == [("Of course, ", False)]


def test_no_cut_changes_how_a_number_a_price_or_an_abbreviation_is_read():
    chance, cuts = random.Random(0), 0
    for written, _ in PAIRS:
        words = written.split(" ")
        at = chance.randrange(len(words))
        interrupted = " ".join(words[:at]) + chance.choice(GLUE) + " ".join(words[at:])
        for text in (written, f"Well, {written}", f"I think it is so simple because {written}", interrupted):
            clauses, sentences = cut(AnswerSplitter, [text]), [*split(text)]
            assert said(clauses) == said(sentences), text
            cuts += len(clauses) - len(sentences)
    assert cuts > len(PAIRS)


@pytest.mark.parametrize("seed", range(5))
def test_the_pieces_do_not_depend_on_the_chunks(seed):
    chance = random.Random(seed)
    for _ in range(60):
        parts = chance.choices([*FRAGMENTS, *["plain words here"] * len(FRAGMENTS), "x" * 150], k=12)
        text = "".join(part + chance.choice(GLUE) for part in parts)
        ends = sorted(chance.choices(range(len(text)), k=20))
        chunks = [text[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]
        clauses = cut(AnswerSplitter, chunks)
        assert clauses == cut(AnswerSplitter, [text]) and "".join(one.text for one in clauses) == text
        assert cut(WordStream, chunks) == cut(WordStream, [text]), text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\n It's  $3.50,\nor 2 * 3.", "It's| $3.50,| or| 2| *| 3."),
        ("## A **bold** `plan` 🎉\n- see [this](https://a.b/c).", "A| bold| plan| see| this."),
        ("好的，我马上去。", "好的|，我马上去|。"),
        ("snake_case a*b -5", "snake_case| a*b| -5"),
        ("... 🎉 ---", ""),
    ],
)
def test_words_come_without_marks(text, words):
    assert "|".join(cut(WordStream, text)) == words


def test_an_endless_word_is_not_waited_for():
    assert WordStream().add("a" * (MAX_WORD + 1)) == ["a" * MAX_WORD]
