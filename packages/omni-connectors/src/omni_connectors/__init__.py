"""Move arrays, tensors and plain data between processes."""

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
