"""The sentence splitter, which serves long text, the speech socket and the cascade's speaker."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from omni_models.processing.speech import abbreviations, markdown, stops
from omni_models.processing.speech.stops import Stop

MAX_SENTENCE = 300
"""The most characters in a sentence. A longer one is cut, at a comma or a space if it has one."""
PARAGRAPH_PAUSE = 0.5
"""Seconds of silence that are added before a sentence that starts a paragraph."""
SHORT_LINE = 50
"""A line of fewer characters than this was ended by its writer, and not by wrapping."""
LOOKAHEAD = 16
"""Characters of the next word that are awaited at most, where a stop is in doubt."""

_CLAUSE_STOPS, _WIDE_CLAUSE_STOPS = ",;:", "，、；"
_WIDE_OPENERS, _WIDE_CLOSERS = "「『（“《", "」』）”》"
_LINE_MARK = re.compile(r"(?:[-*+•]|#{1,6}|\d{1,3}[.)]|[-=*_]{3,})\Z|[>|]|```|~~~")
_TITLE = re.compile(r"(?!\d+[.)] )[^\W_](?:(?!: [\d$€£]).)*[^\W_]")
_NUMERIC = re.compile(r"[\d$€£¥₹%]")


class Sentence(NamedTuple):
    text: str
    starts_paragraph: bool = False
    """Whether it is a heading, or follows one, an empty line or a rule."""


def split(text: str) -> Iterator[Sentence]:
    splitter = Splitter()
    for character in text:
        yield from splitter.add(character)
    yield from splitter.flush()


class Splitter:
    """Cuts streaming text into sentences, or into clauses. Joined, they are the text.

    It takes one character at a time, so the result does not depend on how the text was chunked. A sentence is
    given out at the space after its stop, or, where that may belong to an abbreviation, after the next word.
    """

    def __init__(self, clauses: bool = False) -> None:
        self._clauses = clauses
        self._done: list[Sentence] = []
        self._text = ""
        self._starts_paragraph = False
        self._stop = Stop.GOES_ON
        """What the last word ended with."""
        self._doubt = 0
        """Where in the text a word began that decides whether a sentence ended before it."""
        self._line = self._last_line = ""
        self._lines = 0
        """Finished lines in this paragraph."""
        self._in_code = False
        self._open_quotes = 0

    def add(self, text: str) -> list[Sentence]:
        for character in text:
            if len(self._text) == MAX_SENTENCE:
                self._settle_doubt()
            if len(self._text) == MAX_SENTENCE:
                self._cut(_best_cut(self._text))
            if character.isspace():
                self._add_space(character)
            else:
                self._add_visible(character)
        done, self._done = self._done, []
        return done

    def flush(self) -> list[Sentence]:
        """The rest, at the end of the text."""
        self._settle_doubt()
        self._cut(len(self._text))
        return self.add("")

    @property
    def pending(self) -> str:
        """The text of the sentence that has not ended yet."""
        return self._text

    @property
    def starts_paragraph(self) -> bool:
        return self._starts_paragraph

    @property
    def in_code(self) -> bool:
        return self._in_code

    def _add_visible(self, character: str) -> None:
        last = self._text[-1:]
        if last.isspace():
            if not self._text.isspace() and (self._stop is not Stop.GOES_ON or not self._line.strip()):
                self._doubt = len(self._text)
        elif character.isalnum() and self._text.rstrip(stops.CLOSERS).endswith(tuple(stops.WIDE_STOPS)):
            self._cut(len(self._text))
        self._append(character)
        if self._doubt and len(self._text) - self._doubt == LOOKAHEAD:
            self._settle_doubt()
        if character.isascii():
            return
        # No space follows Chinese and Japanese punctuation. Inside quotes, the closing one may yet come.
        change = (character in _WIDE_OPENERS) - (character in _WIDE_CLOSERS)
        self._open_quotes = max(self._open_quotes + change, 0)
        ends = self._text.rstrip(_WIDE_CLOSERS).endswith(tuple(stops.WIDE_STOPS)) and not self._open_quotes
        if ends or (self._clauses and character in _WIDE_CLAUSE_STOPS):
            self._settle_doubt()
            self._cut(len(self._text))

    def _add_space(self, character: str) -> None:
        self._settle_doubt()
        if self._text and not self._text[-1].isspace():
            self._stop = self._classify()
        self._append(character)
        if self._stop is Stop.ENDS:
            self._cut(len(self._text))
        if character in "\n\u2029\f":
            self._end_line(ends_paragraph=character != "\n")

    def _append(self, character: str) -> None:
        self._text += character
        if len(self._line) < MAX_SENTENCE:
            self._line += character

    def _classify(self) -> Stop:
        if self._clauses and self._text[-1] in _CLAUSE_STOPS:
            return Stop.ENDS_UNLESS_YEAR if re.search(r"\d\w{0,2},", self._text[-4:]) else Stop.ENDS
        return stops.classify(self._text, self._line)

    def _end_line(self, ends_paragraph: bool) -> None:
        line, self._line = self._line.strip(), ""
        self._last_line = line
        self._lines += 1
        if markdown.FENCE.fullmatch(line):
            self._in_code, ends_paragraph = not self._in_code, True
        elif not line or (not self._in_code and (markdown.RULE.fullmatch(line) or markdown.is_heading(line))):
            ends_paragraph = True
        if (ends_paragraph or self._in_code or line.startswith("|")) and not self._text.isspace():
            self._cut(len(self._text))
        if ends_paragraph:
            self._starts_paragraph, self._lines, self._open_quotes = True, 0, 0

    def _settle_doubt(self) -> None:
        start, self._doubt = self._doubt, 0
        if not start:
            return
        before, word = self._text[:start], self._text[start:]
        starts_line = "\n" in before[len(before.rstrip()) :]
        if stops.ends_before(self._stop, word) or (starts_line and self._is_marked(word)):
            self._cut(start)
        elif starts_line and _stands_alone(self._last_line, word):
            self._cut(start)
            self._starts_paragraph |= self._lines == 1 and bool(_TITLE.fullmatch(self._last_line))
        self._stop = Stop.GOES_ON

    def _is_marked(self, word: str) -> bool:
        """Whether a line's first word is Markdown's mark of a new block."""
        return bool(_LINE_MARK.match(word)) and not (word == ">" and self._last_line.startswith(">"))

    def _cut(self, end: int) -> None:
        text, self._text = self._text[:end], self._text[end:]
        if not self._text:
            self._stop = Stop.GOES_ON
        if text:
            self._starts_paragraph |= not self._in_code and bool(markdown.HEADING.match(text.lstrip()))
            self._done.append(Sentence(text, self._starts_paragraph))
            # The pause is kept for the first sentence that has something to say.
            self._starts_paragraph &= not any(map(str.isalnum, text))


def _stands_alone(line: str, following: str) -> bool:
    """Whether a line without a stop is whole, like a title or a line of an address, and was not wrapped."""
    if not line or following.lstrip(stops.OPENERS)[:1].islower():
        return False
    last = line.split()[-1]
    if last in stops.FUNCTION_WORDS or last.rstrip(".") in abbreviations.TITLES.keys() - {"St", "Dr"}:
        return False
    is_title_case = all(not word[0].islower() or word in stops.FUNCTION_WORDS for word in line.split())
    is_short = len(line) < SHORT_LINE or (is_title_case and following[0].isalpha())
    return line.endswith(":") or (is_short and not line.endswith(("Dr.", "St.")))


def _best_cut(text: str) -> int:
    """Where to cut a sentence that is too long: if possible after a clause, and not in a number or a date."""
    found = list(re.finditer(r"\S+\s*", text))
    words = [match[0].rstrip() for match in found]
    best = (0, 0)
    # The last word may be unfinished, so nothing is known about the space before it.
    for index in range(1, len(words) - 1):
        end, left, right = found[index].start(), words[index - 1], words[index]
        is_clause = left[-1] in _CLAUSE_STOPS and end > len(text) // 2
        is_near_number = any(map(_NUMERIC.search, words[max(index - 2, 0) : index + 2]))
        if left.endswith(".") or (left[-1] == "," and re.match(r"\d{4}\b", right)):
            rank = 1
        elif is_clause:
            rank = 6
        elif not is_near_number:
            rank = 5
        elif _NUMERIC.search(left) or left == "of":
            is_between = left[-1] in _CLAUSE_STOPS or re.fullmatch(r"\d{4}", left) or right[0] in "$€£¥₹"
            rank = 3 if is_between else 1
        else:
            rank = 2 if _NUMERIC.search(right) and not left.islower() else 4
        best = max(best, (rank, end))
    wide = max(map(text.rfind, _WIDE_CLAUSE_STOPS)) + 1
    if wide > len(text) // 2:
        best = max(best, (6, wide))
    if best[0]:
        return best[1]
    if len(found) > 1:
        return found[-1].start()
    # Without a space: before any number that the text ends with.
    return len(re.sub(r"[$€£¥₹]?\d[\d.,:/年月-]{0,30}\Z|[$€£¥₹]\Z", "", text)) or len(text)
