"""What a receiver keeps for each sender, until that sender is gone."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from omni_connectors.channel.outbox import Address
from omni_connectors.codec import Bytes
from omni_connectors.errors import ConnectorClosedError

_SWEEP_SECONDS = 1.0


class Content(NamedTuple):
    host: Bytes
    cuda: Any
    ways: dict[str, int]  # how many bytes came by each


class Peer(Protocol):
    """A way to one sender's outbox. Thread-safe."""

    def read(self, address: Address) -> Content | None:
        """The payload's bytes, or None if it is absent. They are valid only if `confirm` then succeeds."""

    def confirm(self, address: Address, *, free: bool) -> bool:
        """Whether the payload still waits."""

    def gone(self) -> bool:
        """Whether the sender has closed or died. Never waits."""

    def close(self, wait: float = 0) -> None:
        """Disconnect, and give its threads `wait` seconds to end."""


class Peers:
    """A receiver's peers. A thread drops the dead, so that an idle receiver holds nothing of theirs."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._peers: dict[tuple[str, int, int], Peer] = {}
        self._closed = threading.Event()
        self._sweeper: threading.Thread | None = None

    def __len__(self) -> int:
        return len(self._peers)

    def find(self, address: Address, connect: Callable[[Address], Peer]) -> Peer:
        """The peer for an address, made by `connect` if it is new. That must not wait for the sender."""
        key = address.pool, address.pid, address.fd
        self._drop_if_gone(key)
        with self._lock:
            if self._closed.is_set():
                raise ConnectorClosedError("This connector is closed: create another")
            if key not in self._peers:
                self._peers[key] = connect(address)
            if self._sweeper is None:
                self._sweeper = threading.Thread(target=self._sweep, name="omni-connector-peers", daemon=True)
                self._sweeper.start()
            return self._peers[key]

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            peers, self._peers, sweeper = self._peers, {}, self._sweeper
        for peer in peers.values():
            peer.close(wait=1)
        if sweeper:
            sweeper.join(5)

    def _drop_if_gone(self, key: tuple[str, int, int]) -> None:
        with self._lock:
            if (peer := self._peers.get(key)) is None or not peer.gone():
                return
            del self._peers[key]
        peer.close()

    def _sweep(self) -> None:
        while not self._closed.wait(_SWEEP_SECONDS):
            for key in list(self._peers):
                self._drop_if_gone(key)
            with self._lock:
                if not self._peers:
                    self._sweeper = None
                    return
