"""Move arrays, tensors and plain data between processes.

A payload's way: `codec` turns it into bytes, and `connector` copies those into the sender's `outbox`. The
receiver keeps one of its `peers` for each sender: with `shm` a mapping of that outbox, and with `zeromq`,
`nccl` and `nixl` a `link` to the sender's `server`.
"""

from omni_connectors.base import OmniConnectorBase
from omni_connectors.errors import (
    BufferFullError,
    ConnectorClosedError,
    ConnectorConfigError,
    ConnectorError,
    PayloadError,
    PeerError,
)
from omni_connectors.factory import ConnectorSpec, OmniConnectorFactory, create_connector

__all__ = [
    "BufferFullError",
    "ConnectorClosedError",
    "ConnectorConfigError",
    "ConnectorError",
    "ConnectorSpec",
    "OmniConnectorBase",
    "OmniConnectorFactory",
    "PayloadError",
    "PeerError",
    "create_connector",
]
