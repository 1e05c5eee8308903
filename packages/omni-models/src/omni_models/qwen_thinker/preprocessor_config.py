"""How an omni checkpoint wants its audio and images prepared, in whichever file its processor was saved."""

from pathlib import Path
from typing import Any

import msgspec

from omni_core.errors import ConfigError
from omni_core.hub import read_config

NESTED_FILE, FLAT_FILE = "processor_config.json", "preprocessor_config.json"
"""Transformers 5 saves the first, with a section for each part. The published checkpoints have the second."""


class PreprocessorConfig(msgspec.Struct, kw_only=True):
    sampling_rate: int
    hop_length: int
    n_fft: int
    feature_size: int
    chunk_length: int = 30
    """The most seconds of a clip that Qwen2.5-Omni takes."""
    image_mean: tuple[float, float, float]
    image_std: tuple[float, float, float]
    min_pixels: int
    max_pixels: int


class _Sections(msgspec.Struct):
    feature_extractor: dict[str, Any] | None = None
    image_processor: dict[str, Any] | None = None


def read_preprocessor(folder: Path, tokenizer_folder: Path) -> PreprocessorConfig:
    """From the model's folder, or from the tokenizer's if the model was saved without its processor."""
    for source in (folder, tokenizer_folder):
        nested, flat = source / NESTED_FILE, source / FLAT_FILE
        sections = read_config(nested, _Sections) if nested.exists() else _Sections()
        shared = read_config(flat, dict) if flat.exists() else {}
        audio, image = sections.feature_extractor or shared, sections.image_processor or shared
        if audio and image:
            try:
                return _merged(audio, image)
            except msgspec.ValidationError as error:
                raise ConfigError(f"Cannot read the processor's settings in {source}: {error}") from None
    raise ConfigError(
        f"{folder} has no {NESTED_FILE} or {FLAT_FILE}. Save the processor beside the model, or name the "
        "checkpoint that it was trained from as `tokenizer`."
    )


def _merged(audio: dict[str, Any], image: dict[str, Any]) -> PreprocessorConfig:
    """Each section also keeps copies of the other's settings, which go stale when those are changed."""
    size = msgspec.convert(image.get("size") or {}, dict)
    of_images = {
        "image_mean": image.get("image_mean"),
        "image_std": image.get("image_std"),
        "min_pixels": image.get("min_pixels") or size.get("shortest_edge"),
        "max_pixels": image.get("max_pixels") or size.get("longest_edge"),
    }
    return msgspec.convert(audio | of_images, PreprocessorConfig)
