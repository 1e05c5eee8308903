"""Finds a model's files, in a folder or on the Hugging Face hub, and the family that serves them."""

from collections.abc import Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import TypeVar

import msgspec

from omni_core.errors import ConfigError
from omni_core.pipeline import names_family

__all__ = ["fetch", "read_config"]

T = TypeVar("T")
ANY_TEXT_MODEL = "any_text_model"
"""The entry point that takes a `model_type` which no other does, if the thinker runs on vLLM."""


def fetch(model: str, patterns: Sequence[str], revision: str | None = None) -> str:
    """The folder that holds the model's files matching `patterns`, downloaded if need be."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return str(folder.resolve())
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(model, revision=revision, allow_patterns=list(patterns), etag_timeout=30)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"{model!r} is not a folder, and could not be fetched from the hub ({cause}). "
            "Check the name and the network, or pass a local folder."
        ) from error


def read_config(path: str | Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(Path(path).read_text(encoding="utf-8-sig"), type=kind)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {path}: {error}") from error


class _ModelType(msgspec.Struct):
    model_type: str


def find_family(model: str, revision: str | None, on_vllm: bool = False) -> str:
    """The `module:attribute` of the family for a model name or folder."""
    known = {point.name: point.value for point in entry_points(group="omni.pipelines")}
    if model in known or names_family(model):
        return known.get(model, model)
    kind = read_config(Path(fetch(model, ["config.json"], revision), "config.json"), _ModelType).model_type
    if kind not in known and on_vllm:
        kind = ANY_TEXT_MODEL
    if kind not in known:
        raise ConfigError(
            f"{model!r} is a {kind!r} model, which no installed family serves. "
            f"Choose a model of one of: {', '.join(sorted(known.keys() - {ANY_TEXT_MODEL}))}. "
            "Other text models run with engine='vllm'."
        )
    return known[kind]
