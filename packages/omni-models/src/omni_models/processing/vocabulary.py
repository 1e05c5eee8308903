"""Text to ids and back, the same in the frontend and in a worker, without importing Transformers.

A Qwen tokenizer comes as vocab.json and merges.txt, or as the tokenizer.json that Transformers 5 saves.
"""

import re
from itertools import groupby
from pathlib import Path

import msgspec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from omni_core.errors import ConfigError
from omni_core.hub import read_config
from omni_models.processing.reply import TAGS

ESCAPE = "\ufdd0"
"""Breaks a control token, so that it is tokenized as text. Unicode reserves it for a program's own use."""
_TAG = re.compile(r"<.+>|\[.+\]")
QWEN_PIECE = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
"""Matches the stretches of text that merges stay within."""


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = read_tokenizer(folder)
        # A file saved after training can hold these settings, which would silently cut a prompt.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self.special = {id: t.content for id, t in added.items() if t.special and t.content not in TAGS}
        """The tokens that `skip_special_tokens` skips: never the reply parser's tags, even in a fine-tune."""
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


def read_tokenizer(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    if not path.exists() and (folder / "tokenizer_config.json").exists():
        config = read_tokenizer_config(folder)
        if config.tokenizer_class.startswith(("Qwen2Tokenizer", "WhisperTokenizer")):
            tokenizer = read_byte_pairs(folder)
            if config.tokenizer_class.startswith("WhisperTokenizer"):  # It splits words by GPT-2's rule.
                tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            for id, token in sorted(config.added_tokens_decoder.items()):
                tokenizer.add_tokens([AddedToken(token.content, special=token.special, normalized=False)])
                if tokenizer.token_to_id(token.content) != id:
                    raise no_tokenizer(folder, f"{token.content} does not get the id {id}")
            return tokenizer
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise ConfigError(f"Cannot read {path}: {error}. Use a checkpoint that has this file.") from error


class _AddedToken(msgspec.Struct):
    content: str
    special: bool = False


class TokenizerConfig(msgspec.Struct):
    added_tokens_decoder: dict[int, _AddedToken] = {}
    tokenizer_class: str = ""


class _ListedToken(msgspec.Struct):
    id: int
    content: str


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[_ListedToken] = []


def read_tokenizer_config(folder: Path) -> TokenizerConfig:
    return read_config(folder / "tokenizer_config.json", TokenizerConfig)


def read_token_id(folder: Path, token: str) -> int:
    """The id of an added token, such as `<|im_end|>`."""
    ids = {added.content: id for id, added in read_tokenizer_config(folder).added_tokens_decoder.items()}
    if token not in ids and (folder / "tokenizer.json").exists():
        listed = read_config(folder / "tokenizer.json", _TokenizerFile).added_tokens
        ids = {added.content: added.id for added in listed}
    if token not in ids:
        raise no_tokenizer(folder, f"it has no token {token}")
    return ids[token]


def read_byte_pairs(folder: Path) -> Tokenizer:
    """The tokenizer without its added tokens. It splits words by Qwen's rule whatever a tokenizer.json says,
    because some versions of Transformers mistake it for Mistral's and save it with that rule."""
    try:
        tokenizer = Tokenizer(_read_model(folder))
    except Exception as error:  # The library raises nothing narrower.
        raise no_tokenizer(folder, error) from error
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(QWEN_PIECE), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _read_model(folder: Path) -> models.Model:
    if (folder / "tokenizer.json").exists():
        return Tokenizer.from_file(str(folder / "tokenizer.json")).model
    lines = (folder / "merges.txt").read_text(encoding="utf-8-sig").splitlines()
    pairs = (line.split() for line in lines if line and not line.startswith("#version"))
    merges = [(left, right) for left, right in pairs]
    return models.BPE(read_config(folder / "vocab.json", dict[str, int]), merges)


def no_tokenizer(folder: Path, cause: object) -> ConfigError:
    return ConfigError(
        f"{folder} holds no Qwen tokenizer ({cause}). Add its tokenizer.json, or its vocab.json and "
        "merges.txt, or name another model or folder as `tokenizer`."
    )
