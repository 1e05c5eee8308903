"""Omni's fronts: `Omni`, `AsyncOmni`, the HTTP server and the `omni` command."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from omni_core import SamplingParams, WeightBucket
    from omni_entrypoints.async_omni import AsyncOmni
    from omni_entrypoints.lifecycle import OmniACK
    from omni_entrypoints.omni import Omni
    from omni_entrypoints.outputs import OmniRequestOutput

__all__ = ["AsyncOmni", "Omni", "OmniACK", "OmniRequestOutput", "SamplingParams", "WeightBucket"]

_HOMES = {
    "AsyncOmni": "omni_entrypoints.async_omni",
    "Omni": "omni_entrypoints.omni",
    "OmniACK": "omni_entrypoints.lifecycle",
    "OmniRequestOutput": "omni_entrypoints.outputs",
    "SamplingParams": "omni_core",
    "WeightBucket": "omni_core",
}


def __getattr__(name: str) -> object:
    # Imported on first use, so that `omni --help` does not wait for the engine.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
