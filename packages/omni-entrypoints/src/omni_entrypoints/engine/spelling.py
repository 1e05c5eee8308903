"""Single tokens as text and as bytes, and where each stands in a text."""

import codecs
import re
from collections.abc import Iterable
from functools import cache, cached_property, lru_cache
from typing import Any

CACHED_TOKENS = 1 << 16
_ONE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def spell_as_id(token: int) -> str:
    """The spelling of `return_tokens_as_token_ids`."""
    return f"token_id:{token}"


@cache
def _byte_level_alphabet() -> dict[str, int]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {letter: byte for byte, letter in bytes_to_unicode().items()}


class Speller:
    """A token may hold part of a character. Its text then has U+FFFD, and only its bytes are exact."""

    def __init__(self, tokenizer: Any, as_ids: bool = False) -> None:
        self._tokenizer = tokenizer
        self.bytes = lru_cache(CACHED_TOKENS)(self._bytes)
        self.text = spell_as_id if as_ids else lru_cache(CACHED_TOKENS)(self._text)

    @cached_property
    def special(self) -> set[int]:
        return {id for id, token in self._tokenizer.added_tokens_decoder.items() if token.special}

    def _text(self, token: int) -> str:
        return self.bytes(token).decode(errors="replace")

    def _bytes(self, token: int) -> bytes:
        piece: str = self._tokenizer.convert_ids_to_tokens(token) or ""
        if piece.startswith("▁"):  # SentencePiece's space, which it drops from a first word.
            return piece.replace("▁", " ").encode()
        if match := _ONE_BYTE.fullmatch(piece):
            return bytes.fromhex(match[1])
        text: str = self._tokenizer.decode([token])
        if "\ufffd" in text and "\ufffd" not in piece:  # Part of a character, in byte-level BPE.
            return bytes(map(_byte_level_alphabet().__getitem__, piece))
        return text.encode()


class TextOffsets:
    """For each token of one choice, the index of the character in its text in which the token begins."""

    def __init__(self, speller: Speller, skips_special: bool) -> None:
        self._speller = speller
        self._skipped = speller.special if skips_special else set()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._length = 0

    def of_prompt(self, tokens: Iterable[int], echo: str) -> list[int]:
        offsets = [self._add(token) for token in tokens]
        # A tokenizer may put a token or a space before the text.
        added = max(self._length + len(self._decoder.decode(b"", final=True)) - len(echo), 0)
        self._length = len(echo)
        return [max(offset - added, 0) for offset in offsets]

    def of_reply(self, tokens: Iterable[int]) -> list[int]:
        return [self._length if token in self._skipped else self._add(token) for token in tokens]

    def _add(self, token: int) -> int:
        offset = self._length
        self._length += len(self._decoder.decode(self._speller.bytes(token)))
        return offset
