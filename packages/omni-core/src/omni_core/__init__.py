"""Omni's engine: stages, workers, the orchestrator and the runners. It knows no model by name."""

import sys

if sys.platform == "win32":
    raise ImportError("Omni needs Linux or macOS. On Windows, install it inside WSL 2.")

from omni_core.deployment import Deployment, StageOptions
from omni_core.errors import (
    ConfigError,
    EngineDeadError,
    InvalidRequestError,
    ListenerStalledError,
    OmniError,
    RequestTimeoutError,
    StageError,
    StartupError,
    UnavailableError,
    WorkerDiedError,
)
from omni_core.ipc.commands import WeightBucket
from omni_core.sampling import SamplingParams

__all__ = [
    "ConfigError",
    "Deployment",
    "EngineDeadError",
    "InvalidRequestError",
    "ListenerStalledError",
    "OmniError",
    "RequestTimeoutError",
    "SamplingParams",
    "StageError",
    "StageOptions",
    "StartupError",
    "UnavailableError",
    "WeightBucket",
    "WorkerDiedError",
]
