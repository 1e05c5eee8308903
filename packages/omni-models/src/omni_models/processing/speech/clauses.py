"""Cuts the start of an answer into clauses, so that a voice can begin before the first sentence has ended."""

import re

from omni_models.processing.speech import abbreviations, stops
from omni_models.processing.speech.sentences import Sentence, Splitter

EAGER_CHARACTERS = 60
"""Clauses are cut until this much text has been given out. It takes long enough to say for the next sentence
to be written, and whole sentences sound better."""
FEWEST_WORDS = 4
"""The shortest clause that is cut before a conjunction, where no comma marks it."""

_WORDS = r"(?:^|\s)(?P<word>[^\W\d_]+(?:['’-][^\W\d_]+)*)"
_CONJUNCTIONS = "because|but|which|while|when|where|although|unless|if|so|that|and"
_AFTER_MARK = re.compile(rf"{_WORDS}[,;:] (?P<next>[^\W\d_]|[^\W\d_]+[ '’])\Z")
_BEFORE_CONJUNCTION = re.compile(rf"{_WORDS} (?P<next>(?:{_CONJUNCTIONS}) )\Z")
_AFTER_WIDE_MARK = re.compile(r"[^\W\d_][，；：]\Z")
_NUMERIC = re.compile(r"[\d$€£¥₹%]")
_OPEN_MARKUP = re.compile(r"[\[(<`*_|~\n]")
_DATE_WORDS = {name for table in (abbreviations.MONTHS, abbreviations.WEEKDAYS) for name in table}


class AnswerSplitter:
    """A `Splitter` whose first sentences come in clauses. Joined, they are the text.

    A cut is made only between two plain words, since a number, a price, a date or an abbreviation is read by
    what stands around it. Like the sentences, the cuts do not depend on how the text was chunked.
    """

    def __init__(self) -> None:
        self._sentences = Splitter()
        self._given = 0
        self._cut = 0
        """How much of the unfinished sentence has been given out as clauses."""

    def add(self, text: str) -> list[Sentence]:
        done: list[Sentence] = []
        for at, character in enumerate(text):
            if self._given >= EAGER_CHARACTERS:
                return done + self._rests(self._sentences.add(text[at:]))
            done += self._rests(self._sentences.add(character))
            clause = self._sentences.pending[self._cut :]
            if self._given < EAGER_CHARACTERS and not self._sentences.in_code and (end := _end(clause)):
                done.append(Sentence(clause[:end], self._sentences.starts_paragraph and not self._cut))
                self._given, self._cut = self._given + end, self._cut + end
        return done

    def flush(self) -> list[Sentence]:
        return self._rests(self._sentences.flush())

    def _rests(self, sentences: list[Sentence]) -> list[Sentence]:
        """The sentences without their clauses that have been given out."""
        rests = []
        for text, starts_paragraph in sentences:
            if rest := text[self._cut :]:
                rests.append(Sentence(rest, starts_paragraph and not self._cut))
            self._given, self._cut = self._given + len(rest), max(self._cut - len(text), 0)
        return rests


def _end(text: str) -> int:
    """Where a clause ends, if the text's last character shows that. Otherwise 0."""
    if _OPEN_MARKUP.search(text.lstrip()):  # Markdown's marks are found in pairs, and by line.
        return 0
    if _AFTER_WIDE_MARK.search(text):
        return len(text)
    if match := _AFTER_MARK.search(text):
        following = match["next"]
        is_word = following.islower() if len(following) == 1 else following[:-1] in stops.STARTERS
        is_end = is_word and match["word"] not in _DATE_WORDS
    elif match := _BEFORE_CONJUNCTION.search(text):
        word = match["word"]
        is_long = len(text.split()) > FEWEST_WORDS * (2 if match["next"] in ("and ", "that ") else 1)
        is_end = is_long and word.islower() and len(word) > 2 and word not in stops.FUNCTION_WORDS
    else:
        return 0
    end = match.start("next")
    return end if is_end and not _NUMERIC.search(" ".join(text[:end].split()[-2:])) else 0
