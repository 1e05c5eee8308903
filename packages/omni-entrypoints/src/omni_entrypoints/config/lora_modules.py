"""The forms of `lora_modules`: the adapters that are loaded at the start."""

import os
from collections.abc import Mapping
from typing import Any

import msgspec

from omni_core import ConfigError

FORMS = 'NAME=PATH, or JSON such as {"name": "NAME", "path": "PATH", "scale": 0.5}'


class LoraModule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    path: str
    scale: float | None = None
    stage: str | None = None
    base_model_name: str | None = None
    """vLLM's label, which changes nothing."""
    is_3d_lora_weight: bool = False
    """It changes nothing: the experts' layout is told from the tensors."""


def respelled(value: object) -> list[Any]:
    """A list of dicts, from a dict of paths by name, one entry or a list of entries."""
    if isinstance(value, Mapping):
        value = [{"name": name, "path": path} for name, path in value.items()]
    return [_entry(one) for one in (value if isinstance(value, list | tuple) else [value])]


def _entry(given: object) -> object:
    if isinstance(given, Mapping):
        return {key: os.fspath(one) if isinstance(one, os.PathLike) else one for key, one in given.items()}
    if not isinstance(given, str):
        return given
    try:
        if given.lstrip().startswith("{"):
            return msgspec.json.decode(given)
        name, path = given.split("=", 1)
    except (ValueError, RecursionError):
        raise ConfigError(
            f"Each of lora_modules must be {FORMS}; got {given!r:.200}.", "lora_modules"
        ) from None
    return {"name": name, "path": path}
