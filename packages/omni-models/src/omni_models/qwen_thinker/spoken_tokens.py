"""Finds the tokens of a reply's prose, for a talker, which reads tokens and not text."""

from collections import deque
from dataclasses import dataclass

from omni_models.processing.reply import Prose
from omni_models.processing.vocabulary import Vocabulary


@dataclass(slots=True)
class _Span:
    """A token, or the few tokens that share a character."""

    tokens: list[int]
    first: int
    """The index of the first among the reply's tokens."""
    start: int
    """Of `text` in the reply."""
    text: str
    prose: str = ""
    """What is spoken of `text`, so far."""


class SpokenTokens:
    """Gives each token to speak with the index of the reply's token that it stands for.

    A token of prose is passed on as it was sampled. One that is prose only in part, because a stop string or
    a tag begins or ends within it, is replaced by the tokens of that part.
    """

    def __init__(self, vocabulary: Vocabulary, starts_in_prose: bool) -> None:
        self._vocabulary = vocabulary
        self._spans = deque[_Span]()
        self._incomplete: list[int] = []
        self._tokens = self._characters = 0
        self._prose_end = 0 if starts_in_prose else -1

    def add(self, tokens: list[int], text: str | None, prose: list[Prose]) -> list[tuple[int, int]]:
        """`text` is `Detokenizer.newest`, and `prose` what the parser has found since the last call."""
        self._incomplete += tokens
        if text is not None and self._incomplete:
            self._spans.append(_Span(self._incomplete, self._tokens, self._characters, text))
            self._tokens += len(self._incomplete)
            self._characters += len(text)
            self._incomplete = []
        spoken: list[tuple[int, int]] = []
        # An empty part lets through the tokens without text that directly follow prose.
        for part in prose or [Prose("", self._prose_end)]:
            self._prose_end = part.start + len(part.text)
            while self._spans:
                span = self._spans[0]
                offset = span.start - part.start
                span.prose += part.text[max(offset, 0) : max(offset + len(span.text), 0)]
                if span.start + len(span.text) > self._prose_end:
                    break
                self._spans.popleft()
                if span.text or offset >= 0:
                    spoken += self._spoken(span)
        return spoken

    def finish(self) -> list[tuple[int, int]]:
        """Only the token in which the prose ends can be left."""
        return self._spoken(self._spans[0]) if self._spans and self._spans[0].prose else []

    def _spoken(self, span: _Span) -> list[tuple[int, int]]:
        tokens = span.tokens if span.prose == span.text else self._tokens_of_part(span)
        return [(token, span.first + min(n, len(span.tokens) - 1)) for n, token in enumerate(tokens)]

    def _tokens_of_part(self, span: _Span) -> list[int]:
        for count in range(len(span.tokens)):
            if self._vocabulary.decode(span.tokens[:count]) == span.prose:
                return span.tokens[:count]
        return self._vocabulary.encode(self._vocabulary.escape(span.prose))
