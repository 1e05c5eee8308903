"""Turns tokens into text as they come, at a cost per token that does not grow with the answer."""

from omni_core.sampling import SamplingParams
from omni_models.processing.vocabulary import Vocabulary

INCOMPLETE = "\ufffd"
LONGEST_CHARACTER = 4
"""The most bytes, and so tokens, in one UTF-8 character."""
MAX_PENDING = 64
"""After this many tokens without a whole character at the end, the bytes are taken for invalid."""


class Detokenizer:
    """Gives out only text that is final: whole characters that can be no part of a stop string."""

    def __init__(self, vocabulary: Vocabulary, sampling: SamplingParams, prompt: list[int]) -> None:
        self.stop: str | None = None
        """The stop string that ended the text."""
        self.newest: str | None = ""
        """The newest token's own text, before any of it is held back or cut off. None if the token ends
        within a character: the one that completes the character then has the text of both."""
        self._decode = vocabulary.decode
        self._skipped = vocabulary.special if sampling.skip_special_tokens else {}
        self._stops = sampling.stop_strings
        self._includes_stop = sampling.include_stop_str_in_output
        self._min_tokens = sampling.min_tokens
        self._count = 0
        self._held = ""
        self._pending: list[int] = []
        # A token's text can depend on its neighbour: SentencePiece drops the space before a first word.
        tails = (prompt[-n:] for n in range(1, LONGEST_CHARACTER + 1))
        self._context = next((tail for tail in tails if INCOMPLETE not in self._decode(tail)), [])

    def add(self, token: int) -> str:
        self._count += 1
        if token in self._skipped:
            self.newest = None if self._pending else ""
            return ""
        self._pending.append(token)
        new = self._pending_text()
        if new.endswith(INCOMPLETE) and len(self._pending) < MAX_PENDING:
            self.newest = None
            return ""
        self._context, self._pending, self.newest = self._pending, [], new
        text = self._held + new
        if self._count > self._min_tokens and (match := self._first_stop(text)):
            end, start, self.stop = match
            self._held = ""
            return text[: end if self._includes_stop else start]
        final = min((_partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[final:]
        return text[:final]

    def flush(self) -> str:
        """The text that was held back, once no more tokens will come."""
        self.newest = self._pending_text()
        text = self._held + self.newest
        self._held, self._pending = "", []
        return text

    def stop_text(self, token: int) -> str:
        """What a stop token adds to the text, after `flush`."""
        if not self._includes_stop or token in self._skipped:
            return ""
        return self._decode([*self._context, token])[len(self._decode(self._context)) :]

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]

    def _first_stop(self, text: str) -> tuple[int, int, str] | None:
        """The end, start and string of the first stop to end in the part of `text` that is new."""
        starts = ((text.find(stop, max(len(self._held) - len(stop) + 1, 0)), stop) for stop in self._stops)
        return min(((start + len(stop), start, stop) for start, stop in starts if start >= 0), default=None)


def _partial_match(text: str, stop: str) -> int:
    """Where the longest end of `text` starts that later text could make into `stop`."""
    start = max(len(text) - len(stop), -1)
    while (start := text.find(stop[0], start + 1)) >= 0:
        if stop.startswith(text[start:]):
            return start
    return len(text)
