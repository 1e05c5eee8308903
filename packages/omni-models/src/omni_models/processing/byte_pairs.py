"""Reads a Qwen tokenizer: from vocab.json and merges.txt as Qwen publishes it, or from the tokenizer.json
that Transformers 5 saves in their place."""

from pathlib import Path

import msgspec
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from omni_core.errors import ConfigError
from omni_core.hub import read_config

QWEN_PIECE = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
"""Matches the stretches of text that merges stay within."""


class AddedToken(msgspec.Struct):
    content: str
    special: bool = False


class TokenizerConfig(msgspec.Struct):
    added_tokens_decoder: dict[int, AddedToken] = {}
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
