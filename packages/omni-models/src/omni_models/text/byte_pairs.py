"""Builds a Qwen tokenizer from the files that Qwen publishes in place of tokenizer.json."""

from pathlib import Path

import msgspec
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from omni_core.errors import ConfigError
from omni_core.hub import read_config

QWEN_PIECE = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class AddedToken(msgspec.Struct):
    content: str
    special: bool = False


class TokenizerConfig(msgspec.Struct):
    added_tokens_decoder: dict[int, AddedToken] = {}
    tokenizer_class: str = ""


def read_tokenizer_config(folder: Path) -> TokenizerConfig:
    return read_config(folder / "tokenizer_config.json", TokenizerConfig)


def read_byte_pairs(folder: Path, piece: str = QWEN_PIECE) -> Tokenizer:
    """Without the added tokens. `piece` matches the stretches of text that merges stay within."""
    try:
        lines = (folder / "merges.txt").read_text(encoding="utf-8-sig").splitlines()
        pairs = (line.split() for line in lines if line and not line.startswith("#version"))
        merges = [(left, right) for left, right in pairs]
        tokenizer = Tokenizer(models.BPE(read_config(folder / "vocab.json", dict[str, int]), merges))
    except Exception as error:  # The library raises nothing narrower.
        raise no_tokenizer(folder, error) from error
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(piece), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def no_tokenizer(folder: Path, cause: object) -> ConfigError:
    return ConfigError(
        f"{folder} holds no Qwen tokenizer ({cause}). Add its vocab.json and merges.txt, or name "
        "another model or folder as `tokenizer`."
    )
