"""Text to ids and back, the same in the front and in a worker, without importing Transformers."""

import re
from itertools import groupby
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from omni_core.errors import ConfigError
from omni_models.processing.byte_pairs import no_tokenizer, read_byte_pairs, read_tokenizer_config
from omni_models.processing.reply import TAGS

ESCAPE = "\ufdd0"
"""Breaks a control token, so that it is tokenized as text. Unicode reserves it for a program's own use."""
_TAG = re.compile(r"<.+>|\[.+\]")


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = _read(folder)
        # A file saved after training can hold these settings, which would cut a prompt in silence.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self.special = {id: t.content for id, t in added.items() if t.special and t.content not in TAGS}
        """What `skip_special_tokens` skips. The reply parser's tags stay, even if a fine-tune lists them."""
        self._control = _first_characters(
            [t.content for t in added.values() if t.special or _TAG.fullmatch(t.content)]
        )
        # This runs after the added tokens were matched, so what an escape has broken stays text.
        steps = [pre_tokenizers.Split(ESCAPE, "removed"), self._tokenizer.pre_tokenizer]
        self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence([s for s in steps if s is not None])

    def escape(self, text: str) -> str:
        """A user's text, in a form that `encode` makes no control token of."""
        return self._control.sub(rf"\g<0>{ESCAPE}", text)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # Unlike `encode`, this lets other threads run.
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)


def _first_characters(tokens: list[str]) -> re.Pattern[str]:
    """A pattern for the first character of any of the tokens, which also finds tokens that overlap."""
    choices = [
        f"{re.escape(first)}(?={'|'.join(re.escape(token[1:]) for token in group)})"
        for first, group in groupby(sorted(tokens), key=lambda token: token[0])
    ]
    return re.compile("|".join(choices) or "(?!)")


def _read(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    if not path.exists() and (folder / "tokenizer_config.json").exists():
        config = read_tokenizer_config(folder)
        # Whisper splits words by another rule, but its ids are only ever decoded.
        if config.tokenizer_class.startswith(("Qwen2Tokenizer", "WhisperTokenizer")):
            tokenizer = read_byte_pairs(folder)
            for id, token in sorted(config.added_tokens_decoder.items()):
                tokenizer.add_tokens([AddedToken(token.content, special=token.special, normalized=False)])
                if tokenizer.token_to_id(token.content) != id:
                    raise no_tokenizer(folder, f"{token.content} does not get the id {id}")
            return tokenizer
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise ConfigError(f"Cannot read {path}: {error}. Use a checkpoint that has this file.") from error
