"""The connector for processes on one machine: the receiver maps the sender's outbox."""

import contextlib
import io
import mmap
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from omni_connectors import codec
from omni_connectors.channel import cuda
from omni_connectors.channel.connector import OutboxConnector
from omni_connectors.channel.cuda import CudaAddress
from omni_connectors.channel.link import Link
from omni_connectors.channel.outbox import TABLE_BYTES, Address, Outbox, table_of
from omni_connectors.channel.peers import Content, Peer
from omni_connectors.channel.server import Server
from omni_connectors.errors import PayloadError, PeerError
from omni_connectors.options import NetworkOptions, ShmOptions, parse
from omni_connectors.transports import cuda_ipc


class _Inline(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    inline: bytes
    cuda: bytearray | None = None


class _Server(Server):
    """A server that is needed only by a receiver that cannot see the GPU on which a payload waits."""

    def new_cuda_buffer(self, size: int, device: Any) -> tuple[Any, bytes]:
        return cuda_ipc.export(size, device)


class _Mapping:
    """A sender's outbox, opened through /proc. It is unmapped with its last view."""

    def __init__(self, address: Address) -> None:
        self._path, self._name = f"/proc/{address.pid}/fd/{address.fd}", f"/memfd:{address.pool}"
        self._cuda_buffer: Any = None  # the latest, kept since mapping one is slow
        self._lock = threading.Lock()
        self._link: Link | None = None
        try:
            # Pids and descriptors are reused. The first check keeps us from opening a stranger's file, and
            # the second from using one that took the pool's place in between.
            self._check(self._path)
            with io.FileIO(os.open(self._path, os.O_RDWR), "r+") as file:
                self._check(f"/proc/self/fd/{file.fileno()}")
                memory = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
        except OSError as error:
            raise PeerError(
                f"Cannot read the shared memory of process {address.pid} ({error}). The sender must keep its "
                "connector open until the payload is fetched, and run as the same user in the same PID "
                "namespace."
            ) from error
        self._table, self._memory = table_of(memory), memory[TABLE_BYTES:]

    def read(self, address: Address) -> Content | None:
        if not self.confirm(address, free=False):
            return None
        content, ways = _part(self._memory, address.offset, address.size), {"shm": address.size}
        if (place := address.cuda) is None:
            return Content(content, None, ways)
        try:
            tensor, way = self._read_cuda(address, place)
        except PeerError:
            if self.confirm(address, free=False):
                raise
            return None  # its buffer went with it
        return None if tensor is None else Content(content, tensor, ways | {way: place.size})

    def confirm(self, address: Address, *, free: bool) -> bool:
        ticket, receipt = self._table[address.slot].tolist()
        waiting = ticket == address.ticket != receipt and time.monotonic() <= address.deadline
        if waiting and free:
            self._table[address.slot, 1] = address.ticket
        return waiting

    def gone(self) -> bool:
        with contextlib.suppress(OSError):
            self._check(self._path)
            return False
        return True

    def close(self, wait: float = 0) -> None:
        self._cuda_buffer = None
        if self._link:
            self._link.close()

    def _read_cuda(self, address: Address, place: CudaAddress) -> tuple[Any, str]:
        for index in range(codec.import_torch().cuda.device_count()):
            if cuda.identify(index) == place.gpu:
                buffer = self._cuda_buffer = cuda_ipc.attach(place.buffer, place.capacity, index)
                return _part(buffer, place.offset, place.size).to(cuda.home()), "cuda_ipc"
        with self._lock:
            if self._link and self._link.gone():
                self._link.close()
                self._link = None
            link = self._link = self._link or Link(address.endpoint, NetworkOptions())
        return link.read_cuda(address, place), "cuda_by_host"

    def _check(self, path: str) -> None:
        if os.readlink(path).removesuffix(" (deleted)") != self._name:
            raise FileNotFoundError("the descriptor is another file now")


def _part(memory: Any, offset: int, size: int) -> Any:
    if offset + size > len(memory):
        raise PayloadError("The metadata points outside the sender's shared memory")
    return memory[offset : offset + size]


def _is_inline(metadata: object) -> bool:
    return isinstance(metadata, dict) and "inline" in metadata


class SharedMemoryConnector(OutboxConnector):
    """Small payloads travel inside their metadata, the others through the sender's outbox."""

    name, label, shared = "shm", "Shared memory", True

    def __init__(self, options: dict[str, Any]) -> None:
        parsed = parse(self.name, options, ShmOptions)
        self._threshold = parsed.shm_threshold_bytes
        super().__init__(parsed)

    def put(
        self, from_stage: str, to_stage: str, put_key: str, data: Any
    ) -> tuple[bool, int, dict[str, Any]]:
        payload = codec.encode(data, cuda_apart=True)
        size = payload.size + payload.cuda_size
        # Only Linux has memfd. Elsewhere inline is slower for large payloads, but also leaves nothing behind.
        if size >= self._threshold and hasattr(os, "memfd_create"):
            return self._offer(put_key, payload, served=bool(payload.cuda_parts))
        self._check_open()
        inline = _Inline(b"".join(payload.parts))
        if tensors := payload.cuda_parts:
            joined = codec.import_torch().cat([tensor.to(tensors[0].device) for tensor in tensors])
            inline.cuda = bytearray(joined.cpu().numpy())
        self._count_put("inline_puts", size)
        return True, size, msgspec.to_builtins(inline)

    def get(
        self, from_stage: str, to_stage: str, get_key: str, metadata: dict[str, Any] | None = None
    ) -> tuple[Any, int] | None:
        if not _is_inline(metadata):
            return super().get(from_stage, to_stage, get_key, metadata)
        self._check_open()
        try:
            inline = msgspec.convert(metadata, _Inline)
        except msgspec.ValidationError as error:
            raise PayloadError(f"The metadata of {get_key!r} is not from a shm connector: {error}") from None
        tensor = None if inline.cuda is None else cuda.from_host(np.frombuffer(inline.cuda, np.uint8))
        data = codec.decode(np.frombuffer(inline.inline, np.uint8), tensor, copy=True)
        return self._count_get(data, {"inline": len(inline.inline) + len(inline.cuda or b"")})

    @contextlib.contextmanager
    def borrow(
        self,
        from_stage: str,
        to_stage: str,
        key: str,
        metadata: dict[str, Any] | None = None,
        keep: bool = False,
    ) -> Iterator[tuple[Any, int] | None]:
        if _is_inline(metadata):
            yield self.get(from_stage, to_stage, key, metadata)
        else:
            with super().borrow(from_stage, to_stage, key, metadata, keep) as got:
                yield got

    def discard(
        self, from_stage: str, to_stage: str, key: str, metadata: dict[str, Any] | None = None
    ) -> None:
        # An inline payload holds no space.
        super().discard(from_stage, to_stage, key, None if _is_inline(metadata) else metadata)

    def _connect(self, address: Address) -> Peer:
        return _Mapping(address)

    def _listen(self, outbox: Outbox) -> Server:
        return _Server(outbox, NetworkOptions())
