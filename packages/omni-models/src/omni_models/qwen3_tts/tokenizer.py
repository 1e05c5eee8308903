"""Turns text into the ids that the reference implementation gives the talker."""

from pathlib import Path

from omni_models.processing.vocabulary import read_byte_pairs, read_token_id


class SpeechTokenizer:
    """A tokenizer without control tokens, so that nothing that a user writes can become one."""

    def __init__(self, folder: str | Path) -> None:
        self._folder = folder = Path(folder)
        self._start, self._end = read_token_id(folder, "<|im_start|>"), read_token_id(folder, "<|im_end|>")
        self._plain = read_byte_pairs(folder)

    def spoken(self, text: str) -> tuple[list[int], list[int]]:
        """The three ids that open the assistant's turn, and the text's own. They are tokenized together,
        because line breaks at the start of the text merge with the one after the role."""
        ids = [self._start, *self._encode(f"assistant\n{text}")]
        return ids[:3], ids[3:]

    def instruction(self, text: str) -> list[int]:
        return [self._start, *self._encode(f"user\n{text}"), self._end, *self._encode("\n")]

    def for_transformers(self) -> object:
        """The same tokenizer, with its control tokens, behind Transformers' interface."""
        from transformers import Qwen2Tokenizer  # Takes seconds, and serving does not need it.

        return Qwen2Tokenizer.from_pretrained(self._folder)

    def _encode(self, text: str) -> list[int]:
        return self._plain.encode(text).ids
