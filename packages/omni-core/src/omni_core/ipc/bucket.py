"""How a trainer in another process names a part of its weights."""

from typing import Any

import msgspec

__all__ = ["WeightBucket"]


class WeightBucket(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """A dict of named tensors that another process has `put` in a connector."""

    key: str
    metadata: dict[str, Any]
    connector: str = "shm"
    from_stage: str = "trainer"
    to_stage: str = "engine"
