"""The sentence splitter."""

import random

import pytest

from omni_models.processing.speech import stops
from omni_models.processing.speech.sentences import MAX_SENTENCE, Splitter, split
from testing.harness.speech_fuzz import text as fuzzed

WHOLE = ["3.14", "Dr. Who", "$1,299.50", "$5 million", "Nov. 3, 2025", "3rd of May", "555-123-4567", "5 kg"]
WORDS = [
    *WHOLE,
    *("sky", "Blue", "e.g.", "你好。", "「", "」", "end.", "Why?", '"No!"', "No.", "so,", "**bold**"),
    *("1.", "-", "#", "```", "U.S.", "The", "..."),
]


def pieces(text):
    return [sentence.text for sentence in split(text)]


def in_chunks(chunks, clauses):
    splitter = Splitter(clauses)
    return [sentence for chunk in chunks for sentence in splitter.add(chunk)] + splitter.flush()


def texts(seed):
    rng = random.Random(seed)
    for number in range(100):
        words = rng.sample(WORDS, rng.randint(1, 6))
        gaps = rng.choice([[" "], [" ", " ", "  ", "\n", "\r\n", "\n\n"]])
        yield "".join(rng.choice(words) + rng.choice(gaps) for _ in range(rng.randint(0, 150)))
        yield fuzzed(seed, number)


@pytest.mark.parametrize("clauses", [False, True])
def test_any_chunking_gives_the_same_bounded_sentences_and_loses_nothing(clauses):
    rng = random.Random(0)
    for text in texts(1):
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(0, len(text))))
        chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        whole = in_chunks([text], clauses)
        assert in_chunks(chunks, clauses) == whole
        assert "".join(sentence.text for sentence in whole) == text
        assert all(0 < len(sentence.text) <= MAX_SENTENCE for sentence in whole)


@pytest.mark.parametrize("others", [[], ["sky"], ["sky", "and", "so,"]])
def test_a_cut_for_length_keeps_numbers_prices_dates_and_titles_whole(others):
    rng = random.Random(2)
    for _ in range(200):
        words = rng.sample(WHOLE, rng.randint(1, 3) if others else 1) + others
        text = "x" * rng.randrange(20) + " " + " ".join(rng.choices(words, k=120))
        cut = pieces(text)
        assert len(cut) > 1
        for whole in WHOLE:
            assert sum(piece.count(whole) for piece in cut) == text.count(whole), (whole, cut)


def test_a_cut_in_text_without_spaces_keeps_a_number_whole():
    assert pieces("字" * 297 + "$12.50字") == ["字" * 297, "$12.50字"]


@pytest.mark.parametrize("unit", ["a", " ", "word ", ".", ". ", "\n", "你", "Dr. ", "1", "「。"])
def test_text_without_a_sentence_end_takes_bounded_work_for_each_character(unit, monkeypatch):
    looked, classify = [], stops.classify
    monkeypatch.setattr(stops, "classify", lambda *texts: looked.extend(map(len, texts)) or classify(*texts))
    cut = pieces(text := unit * 2000)
    assert "".join(cut) == text and all(0 < len(piece) <= MAX_SENTENCE for piece in cut)
    assert len(looked) <= len(text) and max(looked, default=0) <= MAX_SENTENCE


@pytest.mark.parametrize(
    "sentences",
    [
        ["Capt. Brandt came on Nov. 3 to No. 7"],
        ["Pi is 3.14. ", "Dr. Smith said so! ", "Did he? ", "No. ", "Yes."],
        ['"Why?" she asked. ', '"Because." ', "J. K. Rowling left the U.S. Army, e.g. Monday."],
        ["He left the U.S. ", "It was 5 p.m. Friday, or 6 p.m. EST. ", "Come at 7 p.m. ", "Bring tea."],
        ["St. John lives on Elm St. ", "The rest is in Fig. 2 of Lee et al. (2020), pp. 3-4. ", "Read it."],
        ["Acme Inc. CEO Bo Li Jr. spoke in Boston, Mass. on Tues. at noon. ", "Add 2 tbsp. Dijon."],
        ["Wait... what? ", "see example.com. ", "it is free"],
        ["Two tips:\n", "1. Sleep.\n", "2. Eat\n", "- Well\r\n\r\n", "# Title\n", "Text"],
        ["A line that was\r\nWrapped goes on. ", "**So it does.** ", "Good."],
        ["This line is long enough to have been wrapped, in the year\n1984 it was so."],
        ["Ann Lee\n", "12 Elm Street\n", "Leeds"],
        ["```\n", "x = 1\n", "y = 2\n", "```\n", "| a | b |\n", "| c | d |"],
        ["Am 3. Mai kam er bzw. sie. ", "Přišel 3. května."],
        ["他说：「你好。」", "再见！", "好"],
    ],
)
def test_sentences(sentences):
    assert pieces("".join(sentences)) == sentences


def test_headings_empty_lines_and_rules_start_paragraphs():
    text = "Intro\nof it. More.\n## Plan\nstep one\n\nstep two. Done.\n***\n**Notes**\nnone.\nEnd"
    starts = [sentence.text.strip() for sentence in split(text) if sentence.starts_paragraph]
    assert starts == ["## Plan", "step one", "step two.", "**Notes**", "none."]


@pytest.mark.parametrize(
    ("text", "given"),
    [
        ("Done. ", ["Done. "]),
        ("It is 3. ", ["It is 3. "]),
        ("It costs $3.50. ", ["It costs $3.50. "]),
        ("你好。", ["你好。"]),
        ("It is 3.", []),
        ("Ask Dr. ", []),
        ("Go to No. ", []),
        ("Well, ", []),
    ],
)
def test_a_sentence_is_given_out_as_soon_as_its_end_is_certain(text, given):
    assert [sentence.text for sentence in Splitter().add(text)] == given


def test_clauses():
    clauses = Splitter(clauses=True).add("Well, 1,000 ran on May 3, 2025; 好，再见")
    assert [clause.text for clause in clauses] == ["Well, ", "1,000 ran on May 3, 2025; ", "好，"]
