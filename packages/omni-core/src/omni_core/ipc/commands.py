"""The commands that the orchestrator gives its workers, one struct for each."""

from typing import Any, Literal

import msgspec

from omni_core.adapters import Adapter
from omni_core.weight_manager import Tag


class WeightBucket(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """A dict of named tensors that another process has `put` in a connector."""

    key: str
    metadata: dict[str, Any]
    connector: str = "shm"
    from_stage: str = "trainer"
    to_stage: str = "engine"


class _Command(msgspec.Struct, tag=str.lower):
    pass


class GetUsage(_Command):
    pass


class ResetCaches(_Command):
    pass


class Halt(_Command):
    """Stop these stages from launching steps, and let all others go on."""

    stages: list[str]


class StartProfile(_Command):
    stages: list[str]
    """The stages whose workers are profiled. Empty means all."""
    prefix: str


class StopProfile(_Command):
    stages: list[str]


class Sleep(_Command):
    stages: list[str]
    level: Literal[1, 2]


class Wake(_Command):
    stages: list[str]
    tags: list[Tag]


class BeginUpdate(_Command):
    pass


class CheckShapes(_Command):
    owners: list[str]
    """The stages whose weights are meant. Other stages may hold copies of them."""
    shapes: dict[str, tuple[str, list[int]]]
    """Each tensor's dtype and shape."""


class CheckBucket(_Command):
    """Check a bucket, which the worker then holds until `WriteBucket` or `DropBucket`."""

    owners: list[str]
    bucket: WeightBucket


class WriteBucket(_Command):
    owners: list[str]


class DropBucket(_Command):
    pass


class CheckFolder(_Command):
    owners: list[str]
    path: str


class WriteFolder(_Command):
    owners: list[str]
    path: str


class Commit(_Command):
    """Make the stages' weights complete and usable, after an update or a wake."""

    stages: list[str]


class LoadAdapter(_Command):
    stages: list[str]
    adapter: Adapter


class DropAdapters(_Command):
    stages: list[str] | None
    """None means all."""
    keys: list[int]


WeightCommand = BeginUpdate | CheckShapes | CheckBucket | WriteBucket | DropBucket | CheckFolder | WriteFolder
LifecycleCommand = ResetCaches | Halt | Sleep | Wake | Commit
Command = (
    GetUsage | StartProfile | StopProfile | LifecycleCommand | WeightCommand | LoadAdapter | DropAdapters
)
