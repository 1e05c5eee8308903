"""Connectors by name."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import Any, ClassVar

from omni_connectors.base import OmniConnectorBase
from omni_connectors.errors import ConnectorConfigError
from omni_connectors.transports.nccl import NcclConnector
from omni_connectors.transports.nixl import NixlConnector
from omni_connectors.transports.shm import SharedMemoryConnector
from omni_connectors.transports.zeromq import ZmqConnector

_Constructor = Callable[[dict[str, Any]], OmniConnectorBase]
_GROUP = "omni.connectors"


@dataclass
class ConnectorSpec:
    name: str
    extra: dict[str, Any] = field(default_factory=dict)


class OmniConnectorFactory:
    """This process's registry of transports."""

    _constructors: ClassVar[dict[str, _Constructor]] = {
        "shm": SharedMemoryConnector,
        "zmq": ZmqConnector,
        "nccl": NcclConnector,
        "nixl": NixlConnector,
        "SharedMemoryConnector": SharedMemoryConnector,
        "NixlConnector": NixlConnector,
    }

    @classmethod
    def register_connector(cls, name: str, constructor: _Constructor) -> None:
        """Add a transport. `constructor` is called with the dict of options."""
        if name in cls._constructors:
            raise ConnectorConfigError(f"A connector named {name!r} is already registered: use another name")
        cls._constructors[name] = constructor

    @classmethod
    def create_connector(cls, spec: ConnectorSpec) -> OmniConnectorBase:
        if spec.name in cls._constructors:
            return cls._constructors[spec.name](dict(spec.extra))
        for entry in entry_points(group=_GROUP, name=spec.name):
            try:
                constructor: _Constructor = entry.load()
            except (ImportError, AttributeError) as error:
                raise ConnectorConfigError(
                    f"The connector {spec.name!r} ({entry.value}) cannot be loaded: {error}"
                ) from error
            return constructor(dict(spec.extra))
        available = ", ".join(cls.list_registered_connectors())
        raise ConnectorConfigError(f"There is no connector named {spec.name!r}. Available: {available}.")

    @classmethod
    def list_registered_connectors(cls) -> list[str]:
        """Ours, those registered, and those that installed packages offer."""
        return [*cls._constructors, *sorted(entry_points(group=_GROUP).names - set(cls._constructors))]


def create_connector(name: str, **options: Any) -> OmniConnectorBase:
    """Make one end of the transport called `name`."""
    return OmniConnectorFactory.create_connector(ConnectorSpec(name, options))
