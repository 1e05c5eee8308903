"""Turns text into the ids that the reference implementation gives the talker."""

from pathlib import Path

from omni_models.text.byte_pairs import no_tokenizer, read_byte_pairs, read_tokenizer_config

# The reference loads a folder with `fix_mistral_regex=True`, which puts Mistral's rule for splitting words
# in place of Qwen's. It also ends a word where lower case meets upper case, as in "iPhone".
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_NOT_WORDS = r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_PIECE = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|{_NOT_WORDS}"


class SpeechTokenizer:
    """Its vocabulary holds no control token, so nothing that a user writes can become one."""

    def __init__(self, folder: str | Path) -> None:
        self._folder = folder = Path(folder)
        added = read_tokenizer_config(folder).added_tokens_decoder
        control = {token.content: id for id, token in added.items()}
        try:
            self._start, self._end = control["<|im_start|>"], control["<|im_end|>"]
        except KeyError as error:
            raise no_tokenizer(folder, error) from None
        self._plain = read_byte_pairs(folder, _PIECE)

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

        tokenizer = Qwen2Tokenizer.from_pretrained(self._folder)
        tokenizer.backend_tokenizer.pre_tokenizer = self._plain.pre_tokenizer
        return tokenizer

    def _encode(self, text: str) -> list[int]:
        return self._plain.encode(text).ids
