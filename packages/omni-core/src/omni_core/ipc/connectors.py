"""How a process reaches others: its node, and its connectors."""

import threading
from typing import Any

import msgspec

from omni_connectors import ConnectorError, OmniConnectorBase, create_connector
from omni_core.deployment import Deployment
from omni_core.errors import ConfigError

LOCAL = ("shm", "SharedMemoryConnector")
NETWORKED = ("zmq", "nccl", "nixl", "NixlConnector")


class Node(msgspec.Struct, frozen=True):
    folder: str = ""
    """The folder of this machine's sockets. It is private to the engine's user, and removed with it."""
    machine: str = "local"
    """An id that is equal for processes that can share memory."""
    host: str = ""
    """In a cluster: the address to listen on."""
    secret: str = ""


class Connectors:
    """One process's connectors, each made when first needed. Safe to share among threads."""

    def __init__(self, deployment: Deployment, node: Node) -> None:
        self.deployment, self.node = deployment, node
        self._made: dict[str, OmniConnectorBase] = {}
        self._lock = threading.Lock()

    def choose(self, configured: str | None, remote: bool) -> str:
        """The connector for an edge. Chunks are in host memory, so only the machines matter."""
        name = configured or self.deployment.connector
        return name if name != "auto" else "zmq" if remote else "shm"

    def create(self, name: str, **own: Any) -> OmniConnectorBase:
        """A connector that is the caller's to close."""
        options: dict[str, Any] = {}
        if name in LOCAL:
            options = {"shm_threshold_bytes": self.deployment.shm_threshold_bytes}
        elif name in NETWORKED and self.node.host:
            options = {"host": self.node.host, "secret": self.node.secret}
        return create_connector(name, **options | self.deployment.connector_options.get(name, {}) | own)

    def __getitem__(self, name: str) -> OmniConnectorBase:
        with self._lock:
            if name not in self._made:
                self._made[name] = self.create(name)
            return self._made[name]

    def cleanup(self, prefix: str) -> None:
        for connector in list(self._made.values()):
            connector.cleanup(prefix)

    def close(self) -> None:
        for connector in list(self._made.values()):
            connector.close()


def check_connectors(deployment: Deployment) -> None:
    """Refuse a wrong name or option before any stage loads."""
    stages = (deployment.defaults, *deployment.stages.values())
    names = {deployment.connector, *deployment.connector_options, *(one.input_connector for one in stages)}
    for name in filter(None, names - {"auto"}):
        try:
            Connectors(deployment, Node()).create(name).close()
        except ConnectorError as error:
            raise ConfigError(str(error), "connector") from None
