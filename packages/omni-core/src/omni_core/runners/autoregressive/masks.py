"""Which ids a request may sample next, by its `allowed_token_ids`, its `bad_words` and its grammar.

A mask has a bit for each id, lowest bit first. One that depends on the tokens so far can only be made once
the newest of them has reached the host.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

__all__ = ["Grammars"]


class Grammars(Protocol):
    """Follows requests' tokens through their grammars, beside the worker's loop. No call waits."""

    def open(self, request: int, grammar: Any) -> None:
        """Compile a `RequestHandler.grammar`, and make the first mask."""

    def advance(self, request: int, token: int) -> None:
        """Make the mask that follows this token."""

    def close(self, request: int) -> None: ...

    def poll(self) -> Iterable[tuple[int, np.ndarray | Exception]]:
        """Start on what was asked for, and give the masks that are done: uint8 `[mask_bytes(vocab)]`. Each
        `open` and `advance` gets one answer, unless the request is closed first."""


def mask_bytes(vocab: int) -> int:
    return -(-vocab // 32) * 4


class TokenMask:
    def __init__(
        self, vocab: int, allowed: list[int] | None, bad_words: Sequence[list[int]], has_grammar: bool
    ) -> None:
        self.has_grammar = has_grammar
        self.is_uploaded = False
        """Whether the request's slot holds `bits`."""
        self._endings = defaultdict[tuple[int, ...], list[int]](list)
        """The ids that would complete a bad word, by the ids before them."""
        for word in bad_words:
            self._endings[tuple(word[:-1])].append(word[-1])
        flags = np.zeros(8 * mask_bytes(vocab), bool)
        flags[allowed or slice(vocab)] = True
        flags[self._endings.pop((), [])] = False
        self.bits = self._fixed = np.packbits(flags, bitorder="little")
        self._lengths = {len(start) for start in self._endings}
        self._tokens: list[int] = []
        self._made_for = -1 if has_grammar else 0
        """How many tokens come before the sample that `bits` is for."""

    @property
    def is_awaited(self) -> bool:
        """Whether the grammar is yet to answer."""
        return self._made_for < len(self._tokens)

    def is_ready(self, step: int) -> bool:
        """Whether `bits` holds for sample number `step`."""
        return self._made_for == step or not (self.has_grammar or self._endings)

    def advance(self, token: int) -> None:
        self._tokens.append(token)
        if not self.has_grammar:
            self._set(self._fixed)

    def take(self, grammar_bits: np.ndarray) -> None:
        self._set(grammar_bits & self._fixed)

    def allows_none(self, banned: Collection[int]) -> bool:
        flags = np.unpackbits(self.bits, bitorder="little")
        flags[list(banned)] = 0
        return not flags.any()

    def _set(self, bits: np.ndarray) -> None:
        tails = (tuple(self._tokens[-length:]) for length in self._lengths)
        if banned := [id_ for tail in tails for id_ in self._endings.get(tail, ())]:
            bits = bits.copy()
            for id_ in banned:
                bits[id_ // 8] &= 255 - (1 << id_ % 8)
        self.is_uploaded &= bits is self.bits
        self.bits, self._made_for = bits, len(self._tokens)
