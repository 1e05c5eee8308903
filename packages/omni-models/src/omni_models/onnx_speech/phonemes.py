"""Turns a sentence into phonemes with espeak-ng, which is given only what its buffers hold.

espeak-ng keeps words, dotted abbreviations and clauses in arrays of fixed size. Past their ends it drops the
rest of a clause, or overwrites its stack and takes the worker down.
"""

import re
from collections.abc import Callable, Iterator

MAX_WORD_BYTES = 64
MAX_CALL_BYTES = 200
MAX_CALL_DOTS = 8
"""Full stops in one call: espeak-ng joins single letters with them, even across spaces, in 80 bytes."""
DIGIT_BYTES = 6
"""The bytes that a digit counts for, as it becomes a word or two."""
MAX_PHONEMES = 500
"""The most phonemes in one pass of the voice, whose memory grows with their square."""

Phonemize = Callable[[str], list[list[str]]]
"""A function that gives the phonemes of each sentence that espeak-ng sees in a text."""


def to_phonemes(sentence: str, phonemize: Phonemize) -> list[str]:
    """The phonemes of one sentence of the splitter's. Where espeak-ng sees more, they are joined again."""
    phonemes: list[str] = []
    for text in bounded(sentence):
        for part in filter(None, phonemize(text)):
            if phonemes[-1:] == ["."]:  # An abbreviation's. The voice would pause there.
                phonemes.pop()
            if phonemes[-1:] not in ([], [" "]):
                phonemes.append(" ")
            phonemes += part
    return phonemes


def bounded(sentence: str) -> Iterator[str]:
    """The sentence in parts that are safe to give to espeak-ng."""
    # Piper takes what is in [[double brackets]] for phonemes, and espeak-ng reads past the end at "..".
    text = re.sub(r"[\[\]_]", " ", sentence)
    text = re.sub(r"\.{2,}|…", lambda dots: ", " if text[dots.end() :].strip() else ".", text)
    text = re.sub(r"\d{16,}", lambda run: " ".join(run[0]), text)
    words: list[str] = []
    for word in (part for whole in text.split() for part in _short_words(whole)):
        while words and not _fits(" ".join([*words, word])):
            # After a clause, the cut cannot be heard.
            end = next((n for n in range(len(words), 0, -1) if words[n - 1][-1] in ",;:"), len(words))
            yield " ".join(words[:end])
            del words[:end]
        words.append(word)
    if words:
        yield " ".join(words)


def passes(phonemes: list[str]) -> Iterator[list[str]]:
    """A sentence in as few parts as the voice can take, cut after a clause if possible, else after a word."""
    while len(phonemes) > MAX_PHONEMES:
        spaces = [end for end in range(2, MAX_PHONEMES + 1) if phonemes[end - 1] == " "]
        clauses = [end for end in spaces if phonemes[end - 2] in ",;:" and end > MAX_PHONEMES // 2]
        cut = (clauses or spaces or [MAX_PHONEMES])[-1]
        yield phonemes[:cut]
        phonemes = phonemes[cut:]
    if phonemes:
        yield phonemes


def _short_words(word: str) -> Iterator[str]:
    start = 0
    for end in range(1, len(word) + 1):
        part = word[start:end]
        if len(part.encode()) > MAX_WORD_BYTES or not _fits(part):
            yield word[start : end - 1]
            start = end - 1
    yield word[start:]


def _fits(text: str) -> bool:
    size = len(text.encode()) + (DIGIT_BYTES - 1) * sum(map(str.isdecimal, text))
    return size <= MAX_CALL_BYTES and text.count(".") <= MAX_CALL_DOTS
