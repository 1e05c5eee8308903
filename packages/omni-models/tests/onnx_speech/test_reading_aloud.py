"""What Piper's stage gives to its phonemizer, and what comes out of its voice."""

import json
import random
import re
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np
import pytest
import soxr
from piper import PiperVoice
from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

from omni_core import Deployment
from omni_core.stage import Job
from omni_models.onnx_speech import phonemes
from omni_models.onnx_speech.messages import Passage
from omni_models.piper import family
from omni_models.piper.voices import fetch_voice, read_voice
from omni_models.processing.speech.english import spoken_form
from omni_models.processing.speech.plain import has_speech, plain_text
from omni_models.processing.speech.sentences import split
from testing.harness import speech_fuzz, stages
from testing.harness.manual import ROOT
from testing.reference.spoken_sentences import PAIRS

RATE = 24000
LETTERS_ONLY = "facebook/wav2vec2-base-960h"
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def start(voice="piper"):
    return stages.start(family.pipeline(family.fetch(voice, Deployment()), Deployment()).stages[0])


@pytest.fixture(scope="module")
def speaker():
    return start()


def speak(speaker, text):
    """The sound of each sentence."""
    sounds, job = [], Job(0, Passage(text))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speaker._model, "deliver", lambda job, sound: sounds.append(sound))
        stages.drive(speaker, [job])
    return sounds


@pytest.fixture
def given(monkeypatch):
    """The texts that reach the phonemizer and the phonemes that reach the voice, which is not run."""
    texts, passes, phonemize, to_ids = [], [], PiperVoice.phonemize, PiperVoice.phonemes_to_ids
    monkeypatch.setattr(PiperVoice, "phonemize", lambda v, text: texts.append(text) or phonemize(v, text))
    monkeypatch.setattr(PiperVoice, "phonemes_to_ids", lambda v, p: passes.append("".join(p)) or to_ids(v, p))
    monkeypatch.setattr(PiperVoice, "phoneme_ids_to_audio", lambda *_: np.ones(2205, np.float32))
    return texts, passes


def words(text):
    """Without case and the punctuation that is not said. Any digit or sign stays."""
    return re.sub(r"[-,.;:!?]", " ", text.lower()).split()


@pytest.mark.parametrize(("written", "said"), PAIRS, ids=range(len(PAIRS)))
def test_the_phonemizer_gets_the_spoken_form_as_one_sentence(speaker, given, written, said):
    assert len(speak(speaker, written)) == 1
    texts, passes = given
    assert words(" ".join(texts)) == said.split()
    assert len(passes) == 1 and "." not in passes[0][:-1]


def test_a_recogniser_that_writes_letters_only_hears_the_spoken_form(speaker):
    processor, model = (kind.from_pretrained(LETTERS_ONLY) for kind in (Wav2Vec2Processor, Wav2Vec2ForCTC))
    model.requires_grad_(False)
    for written, said in PAIRS[:12]:
        sound = np.pad(soxr.resample(np.concatenate(speak(speaker, written)), RATE, 16000), 4000)
        logits = model(**processor(sound, sampling_rate=16000, return_tensors="pt")).logits
        heard = processor.decode(logits[0].argmax(-1)).lower()
        # It spells by ear, as in "waigs". A wrong word differs by more than two letters in a row.
        edits = SequenceMatcher(None, said.replace(" ", ""), heard.replace(" ", "")).get_opcodes()
        wrong = [max(end - start, stop - begin) for kind, start, end, begin, stop in edits if kind != "equal"]
        assert max(wrong, default=0) <= 2 and sum(wrong) <= 4, heard


def test_a_long_run_of_digits_is_said_whole(speaker, given):
    digits = "".join(random.Random(0).choices("0123456789", k=100))
    speak(speaker, digits)
    texts, passes = given
    assert words(" ".join(texts)) == [DIGITS[int(digit)] for digit in digits]
    assert len(" ".join(passes).split()) == 100


def test_a_piece_with_many_phonemes_is_spoken_in_bounded_passes(speaker, given):
    speak(speaker, "777777 " * 42)
    sizes = [*map(len, given[1])]
    assert sum(sizes) > 1000 and max(sizes) <= 500


def test_the_letter_a_is_not_the_article(speaker, given):
    speak(speaker, "Vitamin A is in seat 12A of the U.S.A. by 9 a.m. with J. A. Li")
    assert given[1][0].count("eɪ") == 6  # One is that of the J.


def test_a_paragraph_and_a_heading_bring_a_pause(speaker, given):
    sizes = [len(sound) / RATE for sound in speak(speaker, "\n# Title\nOne. Two\n\n* * *\n\nThree.")]
    assert sizes == pytest.approx([0.3, 0.8, 0.3, 0.8], abs=0.001)


def with_config(folder, **changes):
    source = fetch_voice()
    (folder / "voice.onnx").symlink_to(source)
    config = json.loads(Path(f"{source}.json").read_text()) | changes
    (folder / "voice.onnx.json").write_text(json.dumps(config))
    return str(folder / "voice.onnx")


def test_another_language_keeps_its_own_reading_but_not_the_marks_or_the_extra_stops(tmp_path, given):
    german = start(with_config(tmp_path, language={"code": "de_DE"}, espeak={"voice": "de"}))
    texts, passes = given
    speak(german, "**Dr. Roth** zahlt am 3. Mai 3,50 € 🎉.")
    assert texts[1:] == ["Dr. Roth zahlt am 3. Mai 3,50 € ."]
    assert len(passes[1:]) == 1 and "." not in passes[1][:-1]
    speak(german, "7" * 100)
    assert "".join(passes[2:]).count("iːbən") == 100


@pytest.mark.parametrize(
    ("language", "espeak", "said"),
    [({"code": "en_GB"}, "en", "the third of April"), ({}, "en-us", "March fourth")],
)
def test_a_date_is_read_in_the_order_of_the_voices_country(tmp_path, language, espeak, said):
    voice = read_voice(with_config(tmp_path, language=language, espeak={"voice": espeak}))
    assert voice.is_english and spoken_form("03/04/2025", voice.day_first) == f"{said}, twenty twenty-five"


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("## A **bold**, *new* `plan` ##", "A bold, new plan"),
        ("* one\n- [x] two\n> three", "one two three"),
        ("See [the map](https://example.com/a_(b)) or ~~not~~.", "See the map or not."),
        ("**Stop. Do _not_ touch.** ![A cat](cat.png)", "Stop. Do not touch. A cat"),
        ("| Tea | $2 |\n|---|:-:|\n| Jam | $3 |", "Tea, $2 Jam, $3"),
        ("```python\nx = a*b\n```", "x = a*b"),
        ("So $x^2 \\times \\frac{1}{2} = y$ costs $5 or $6", "So x^2 × 1/2 = y costs $5 or $6"),
        ("Use `*args` &amp; <b>more</b>[^1]", "Use *args & more"),
        ("\ufeffsnake_case a\0b\x01 in\xadside", "snake_case a b inside"),
        ("Привет 👋🏽 **мир** 1️⃣", "Привет мир 1"),
        *[
            (text, text)
            for text in ("C# has 3 * 4 = 12, or -12", "2**10 or 3**4", ">5 mg", "> 5 mg", "#1 fan")
        ],
        *[(text, text) for text in ("-5 is cold", "a[0](x)", "Use <tool_call> or <b> here", "a === b")],
    ],
)
def test_only_real_markdown_and_emoji_are_dropped(text, plain):
    assert " ".join(filter(None, (plain_text(sentence.text) for sentence in split(text)))) == plain


def test_signs_are_speech_and_decoration_is_not():
    assert all(map(has_speech, ["%", "<", ">", "+", "=", "&", "$", "字", "\n" * 999 + "a"]))
    silent = [
        "",
        " ",
        "* * *",
        "---",
        "=" * 900,
        "...",
        "🎉 👍🏽",
        "🇺🇸",
        "|---|:-:|",
        "```python",
        "•",
        "\u200b",
    ]
    assert not any(map(has_speech, silent))


def test_no_ordinary_word_is_lost_among_numbers_and_signs():
    rng = random.Random(0)
    fragments = [one for one in speech_fuzz.FRAGMENTS if one not in ("```", "[a](b)")]
    for _ in range(500):
        text = " zebra ".join("".join(rng.choices(fragments, k=rng.randint(1, 3))) for _ in range(6))
        said = " ".join(spoken_form(plain_text(sentence.text)) for sentence in split(text))
        assert said.count("zebra") == 5, text


@pytest.mark.parametrize("unit", ["я.", "я. ", "s'", "p.m.", "a", "字", "777777 ", "a.. "])
def test_the_phonemizer_is_given_bounded_parts_that_hold_every_letter(unit):
    bounded = list(phonemes.bounded(text := unit * 149))
    assert re.findall(r"\w", "".join(bounded)) == re.findall(r"\w", text)
    for part in bounded:
        assert len(part.encode()) <= 200 and part.count(".") <= 8 and ".." not in part
        assert max(len(word.encode()) for word in part.split()) <= 64


@pytest.mark.parametrize("text", ["я." * 149, "я. " * 99, "s'" * 149, "o." * 149], ids=range(4))
def test_text_that_overflows_the_phonemizer_is_spoken(speaker, given, text):
    assert all(map(len, speak(speaker, text))) and given[1]


def test_fuzzed_text_crashes_nothing():
    assert speech_fuzz.run(450) == []


def test_the_manuals_table_is_what_is_said():
    table = (ROOT / "docs/reference/reading-aloud.md").read_text().partition("## English")[2]
    rows = re.findall(r"^\| [\w ]+ \| (`.+`) \| (.+) \|$", table, re.MULTILINE)
    assert len(rows) == 12
    for written, said in rows:
        assert ", ".join(spoken_form(one) for one in re.findall("`(.+?)`", written)).rstrip(".") == said
