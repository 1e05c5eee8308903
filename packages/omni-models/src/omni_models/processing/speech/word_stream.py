"""Cuts an answer into words as it is written, for a voice that reads digits and signs itself."""

import re

from omni_models.processing.speech.plain import is_read, without_symbols

MAX_WORD = 100
"""The most characters that wait for a word's end."""

# A word ends at a space, and in Chinese and Japanese before a mark, where a tokenizer would cut it too.
_WORD = re.compile(rf"(\s*)(\S{{1,{MAX_WORD}}}?)(?=\s|(?<=\w)[，。！？；：、])|(\s*)(\S{{{MAX_WORD}}})")
_LINE_MARK = re.compile(r"[-*+>•]|#{1,6}|[-=*_]{3,}|(?:```|~~~)\S*")
_MARKS = re.compile(r"(?<![A-Za-z0-9])(?:\*+|__+)(?=\S)|(?<=\S)(?:\*+|__+)(?![A-Za-z0-9])|`|\]\(\S*\)|^\[")


class WordStream:
    """Gives the text on one line, without emoji and Markdown's marks. However it was chunked, the words are
    the same. Each but the first brings the space before it."""

    def __init__(self) -> None:
        self._pending = "\n"
        self._has_spoken = False

    def add(self, text: str) -> list[str]:
        self._pending += text
        words, at = [], 0
        while match := _WORD.match(self._pending, at):
            space, word = match[1] or match[3] or "", match[2] or match[4]
            at = match.end()
            if "\n" in space and _LINE_MARK.fullmatch(word):
                continue
            word = " ".join(without_symbols(_MARKS.sub("", word)).split())
            if any(map(is_read, word)) or (word and self._has_spoken and "|" not in word):
                words.append(" " * (bool(space) and self._has_spoken) + word)
                self._has_spoken = True
        rest = self._pending[at:]
        self._pending = ("\n" if "\n" in rest else " ") if rest.isspace() else rest
        return words

    def flush(self) -> list[str]:
        return self.add(" ")
