"""Cuts streaming text into pieces that can be spoken one by one."""

import re

MAX_PIECE = 300
"""Characters. Text without a sentence's end is cut at a comma or a space before this length."""

_CLOSERS = "\"'”’)]*_`」』）"
_WIDE_ENDS = tuple("。！？")
_ENDS = (*".!?…।؟", *_WIDE_ENDS)
_CLAUSE_END = re.compile(r"[,;:]\s|[，、；]")
_LINE_MARKS = "-*+•#>|`0123456789"
# A title, an initial, the end of "e.g." or "U.S.", or a list item's number.
_NOT_AN_END = re.compile(
    r"(?:\b(?:Mr|Mrs|Ms|Dr|Prof|St|Mt|Jr|Sr|Gen|Sen|Rev|Capt|Fig|vs|approx|[A-Z])|\.[a-z]|^[\s#*]*\d{1,2})\.\Z"
)


class Splitter:
    """Looks at one character at a time, so the pieces do not depend on how the text was chunked.
    Joined, they are the text."""

    def __init__(self, clauses: bool = False) -> None:
        self._text = ""
        self._clauses = clauses

    def add(self, text: str) -> list[str]:
        pieces = []
        for character in text:
            if self._ends_before(character):
                pieces.append(self.flush())
            elif len(self._text) == MAX_PIECE:
                cut = _best_cut(self._text)
                pieces.append(self._text[:cut])
                self._text = self._text[cut:]
            self._text += character
        return pieces

    def flush(self) -> str:
        text, self._text = self._text, ""
        return text

    def ripe(self) -> str:
        """What is held, if it looks whole: for a caller that cannot wait for the next sentence to begin."""
        return self.flush() if self._ends_before("A") else ""

    def _ends_before(self, character: str) -> bool:
        if self._clauses and not character.isspace():
            end = len(self._text.rstrip())
            if end and _CLAUSE_END.match(self._text, end - 1):
                return True
        return _ends_before(self._text, character)


def _ends_before(text: str, character: str) -> bool:
    if character.isspace() or not (words := text.rstrip()):
        return False
    gap = text[len(words) :]
    bare = words.rstrip(_CLOSERS)
    if not gap:
        return bare.endswith(_WIDE_ENDS) and character not in (*_CLOSERS, *_ENDS)
    # One line break alone ends nothing: text is often wrapped in mid-sentence.
    if gap.count("\n") > 1 or ("\n" in gap and (character in _LINE_MARKS or words.startswith(("#", "```")))):
        return True
    return bare.endswith(_ENDS) and not character.islower() and not _NOT_AN_END.search(bare)


def _best_cut(text: str) -> int:
    clauses = [match.end() for match in _CLAUSE_END.finditer(text)]
    if clauses and clauses[-1] > len(text) // 2:
        return clauses[-1]
    spaces = [match.end() for match in re.finditer(r"\s+", text)]
    return next((end for end in reversed(spaces) if not _NOT_AN_END.search(text[:end].rstrip())), len(text))
