"""What the four transports share: the sender keeps a copy in its outbox, and the receiver fetches it."""

import contextlib
import os
import threading
import weakref
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, ClassVar

import msgspec

from omni_connectors import codec
from omni_connectors.base import OmniConnectorBase
from omni_connectors.channel import cuda
from omni_connectors.channel.link import Link
from omni_connectors.channel.outbox import Address, Outbox
from omni_connectors.channel.peers import Content, Peer, Peers
from omni_connectors.channel.server import Server
from omni_connectors.errors import (
    BufferFullError,
    ConnectorClosedError,
    ConnectorConfigError,
    PayloadError,
    PeerError,
)
from omni_connectors.options import NetworkOptions, Options, parse

_COUNTERS = ("puts", "gets", "inline_puts", "pooled_puts", "bytes_put", "bytes_got")
_inherited: list[object] = []
"""What a forked child must neither use nor destroy: the threads behind it are its parent's."""


class _State:
    """All that a connector holds in one process, each part made when first needed."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.lock = threading.Lock()
        self.counts = Counter(dict.fromkeys(_COUNTERS, 0))
        self.ways: Counter[str] = Counter()
        self.starting = threading.Lock()
        self.outbox: Outbox | None = None
        self.server: Server | None = None
        self.peers = Peers()

    def close(self) -> None:
        if self.pid != os.getpid():
            _inherited.extend([self.server, self.peers])
            self.outbox = None
            return
        with self.starting:
            outbox, server, self.outbox, self.server = self.outbox, self.server, None, None
        for part in (server, outbox, self.peers):
            if part is not None:
                part.close()

    def abandon(self) -> None:
        """Close a connector that was dropped, or left open at exit."""
        if threading.current_thread() is threading.main_thread():
            self.close()
        else:  # the collector may have interrupted one of the threads that `close` waits for
            threading.Thread(target=self.close, daemon=True).start()


class OutboxConnector(OmniConnectorBase):
    """A thread-safe connector. A subclass says how an outbox is reached, and how it is served."""

    name: ClassVar[str]
    label: ClassVar[str] = "The outbox"
    shared: ClassVar[bool] = False  # whether receivers map the outbox

    def __init__(self, options: Options) -> None:
        self._options = options
        self._closed = False
        self._begin()

    @abstractmethod
    def _connect(self, address: Address) -> Peer: ...

    @abstractmethod
    def _listen(self, outbox: Outbox) -> Server: ...

    def get(
        self, from_stage: str, to_stage: str, get_key: str, metadata: dict[str, Any] | None = None
    ) -> tuple[Any, int] | None:
        if (found := self._find(get_key, metadata)) is None:
            return None
        peer, address = found
        # What came over a network is already this process's own copy.
        if (read := self._read(peer, address, copy=self.shared)) is None:
            return None
        data, content = read
        cuda.finish(content.cuda)
        return self._count_get(data, content.ways) if peer.confirm(address, free=True) else None

    @contextlib.contextmanager
    def borrow(
        self,
        from_stage: str,
        to_stage: str,
        key: str,
        metadata: dict[str, Any] | None = None,
        keep: bool = False,
    ) -> Iterator[tuple[Any, int] | None]:
        found = self._find(key, metadata)
        if found is None:
            yield None
            return
        peer, address = found
        read = self._read(peer, address, copy=False)
        if read is None or not peer.confirm(address, free=False):
            yield None
            return
        data, content = read
        try:
            yield self._count_get(data, content.ways)
        except BaseException:
            with contextlib.suppress(PeerError):  # the block's own error says more
                cuda.finish(content.cuda)
                peer.confirm(address, free=not keep)
            raise
        cuda.finish(content.cuda)
        if not peer.confirm(address, free=not keep):
            raise PayloadError(
                f"The payload {key!r} was withdrawn, taken by another reader or expired while it was "
                "borrowed: do not use what was read from it"
            )

    def discard(
        self, from_stage: str, to_stage: str, key: str, metadata: dict[str, Any] | None = None
    ) -> None:
        with contextlib.suppress(PeerError):  # it went with its sender, or will expire
            if found := self._find(key, metadata):
                found[0].confirm(found[1], free=True)

    def cleanup(self, request_id: str) -> None:
        prefixes = tuple(request_id + separator for separator in "_:/")
        if outbox := self._own().outbox:
            outbox.withdraw(lambda key: key == request_id or key.startswith(prefixes))

    def health(self) -> dict[str, Any]:
        state = self._own()
        outbox, server = state.outbox, state.server
        held = outbox.counts() if outbox else {"pool_used_bytes": 0, "waiting": 0, "expired": 0}
        with state.lock:
            return {
                "status": "closed" if self._closed else "healthy",
                **state.counts,
                "bytes_got_by": dict(state.ways),
                "pool_bytes": self._options.pool_bytes,
                **held,
                "peers": len(state.peers) + (len(server.sessions) if server else 0),
            }

    def close(self) -> None:
        self._closed = True
        self._finalize.detach()
        self._state.close()

    def _offer(self, key: str, payload: codec.Encoded, *, served: bool) -> tuple[bool, int, dict[str, Any]]:
        """Copy a payload into the outbox. `served` starts the side channel."""
        state, size = self._own(), payload.size + payload.cuda_size
        try:
            with state.starting:
                self._check_open()
                outbox = state.outbox = state.outbox or Outbox(self.label, self._options, shared=self.shared)
                if served and state.server is None:
                    state.server = self._listen(outbox)
                server = state.server
            if server:
                address = outbox.write(key, payload, server.endpoint, server.new_cuda_buffer)
            else:
                address = outbox.write(key, payload)
        except (OSError, MemoryError) as error:
            kind = "shared memory" if self.shared else "memory"
            raise BufferFullError(
                f"The system refused {kind} for a payload of {size} bytes ({error}). "
                "Free some memory, raise the process's limits or lower pool_bytes."
            ) from error
        self._count_put("pooled_puts", size)
        return True, size, {self.name: msgspec.to_builtins(address)}

    def _find(self, key: str, metadata: dict[str, Any] | None) -> tuple[Peer, Address] | None:
        self._check_open()
        if metadata is None:
            return None
        try:
            if not isinstance(metadata, dict) or list(metadata) != [self.name]:
                raise msgspec.ValidationError("pass what `put` returned")
            address = msgspec.convert(metadata[self.name], Address)
        except msgspec.ValidationError as error:
            raise PayloadError(
                f"The metadata of {key!r} is not from a {self.name} connector: {error}"
            ) from None
        return self._own().peers.find(address, self._connect), address

    def _read(self, peer: Peer, address: Address, *, copy: bool) -> tuple[Any, Content] | None:
        if (content := peer.read(address)) is None:
            return None
        try:
            return codec.decode(content.host, content.cuda, copy=copy), content
        except PayloadError:
            if peer.confirm(address, free=False):
                raise
            return None  # overwritten during the read

    def _count_put(self, kind: str, size: int) -> None:
        state = self._own()
        with state.lock:
            state.counts["puts"] += 1
            state.counts[kind] += 1
            state.counts["bytes_put"] += size

    def _count_get(self, data: Any, ways: dict[str, int]) -> tuple[Any, int]:
        state, size = self._own(), sum(ways.values())
        with state.lock:
            state.counts["gets"] += 1
            state.counts["bytes_got"] += size
            state.ways.update(ways)
        return data, size

    def _begin(self) -> None:
        self._state = _State()
        self._finalize = weakref.finalize(self, self._state.abandon)

    def _own(self) -> _State:
        """This process's state. A forked child that used its parent's outbox would overwrite its payloads."""
        if self._state.pid != os.getpid():
            self._finalize.detach()
            self._state.close()
            self._begin()
        return self._state

    def _check_open(self) -> None:
        if self._closed:
            raise ConnectorClosedError("This connector is closed: create another")


class NetworkConnector(OutboxConnector):
    """A connector whose receiver asks on the side channel. A subclass gives its `server` and `link`."""

    server: ClassVar[type[Server]] = Server
    link: ClassVar[type[Link]] = Link
    needs: ClassVar[tuple[str, ...]] = ()  # the modules that its extra installs
    reaches_cuda: ClassVar[bool] = True

    def __init__(self, options: dict[str, Any]) -> None:
        self._network = parse(self.name, options, NetworkOptions)
        if missing := [module for module in self.needs if find_spec(module) is None]:
            # Not the extra's name, which could send pip to an index for omni-connectors.
            raise ConnectorConfigError(
                f"The {self.name} connector needs {' and '.join(missing)}: pip install {' '.join(missing)}"
            )
        super().__init__(self._network)

    def put(
        self, from_stage: str, to_stage: str, put_key: str, data: Any
    ) -> tuple[bool, int, dict[str, Any]]:
        return self._offer(put_key, codec.encode(data, cuda_apart=self.reaches_cuda), served=True)

    def _connect(self, address: Address) -> Peer:
        return self.link(address.endpoint, self._network)

    def _listen(self, outbox: Outbox) -> Server:
        return self.server(outbox, self._network)
