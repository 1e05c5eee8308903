"""The receiver's end of the side channel to one sender. server.py has the requests."""

import contextlib
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import zmq

from omni_connectors.channel import cuda, curve
from omni_connectors.channel.cuda import CudaAddress
from omni_connectors.channel.outbox import Address
from omni_connectors.channel.peers import Content
from omni_connectors.channel.server import FRAME_BYTES, Reply, Request
from omni_connectors.codec import Bytes
from omni_connectors.errors import BufferFullError, ConnectorConfigError, PayloadError, PeerError
from omni_connectors.options import NetworkOptions

_LOSSES = (
    zmq.EVENT_DISCONNECTED
    | zmq.EVENT_CONNECT_RETRIED
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
_LOST = "it has closed or died, or the two ends' secrets differ"
_SPARE_SECONDS = 2.0
_decode_reply = msgspec.msgpack.Decoder(Reply).decode


class _Spare(NamedTuple):
    """The memory of the last payload."""

    memory: Bytes
    user: weakref.ref[Bytes]  # the base of every array and tensor in it
    until: float


class Link:
    """A `Peer` with one exchange at a time. A failed one leaves the stream in an unknown state, so it
    ends the link.

    Content comes over the channel itself, unless a transport overrides `pull` and `pull_cuda`.
    """

    way = cuda_way = "zmq"

    def __init__(self, endpoint: str, options: NetworkOptions) -> None:
        if not endpoint.startswith(("tcp://", "ipc://")):
            raise PayloadError(f"The metadata's endpoint {endpoint!r} is not a connector's")
        self.options, self._endpoint = options, endpoint
        self._lock = threading.Lock()
        self._failure = ""
        self._deadline = 0.0
        self._spare: _Spare | None = None
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.linger, self._socket.rcvhwm, self._socket.tcp_keepalive = 0, 4, 1
        self._socket.maxmsgsize = 2 * FRAME_BYTES
        if options.secret:
            curve.present_secret(self._socket, options.secret)
        self._monitor = self._socket.get_monitor_socket(_LOSSES)
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._monitor, zmq.POLLIN)
        try:
            self._socket.connect(endpoint)
        except (zmq.ZMQError, ValueError) as error:
            self._context.destroy(0)
            raise PayloadError(f"The metadata's endpoint {endpoint!r} is not valid: {error}") from None

    def read(self, address: Address) -> Content | None:
        with self._exchange():
            if (content := self.pull(address)) is None:
                return None
            if address.cuda is None:
                return Content(content, None, {self.way: address.size})
            if not address.cuda.size or not self.reaches(address.cuda):
                tensor, way = self._pull_cuda_by_host(address, address.cuda), "cuda_by_host"
            else:
                tensor, way = self.pull_cuda(address, address.cuda), self.cuda_way
            ways = {self.way: address.size}
            ways[way] = ways.get(way, 0) + address.cuda.size
            return None if tensor is None else Content(content, tensor, ways)

    def read_cuda(self, address: Address, place: CudaAddress) -> Any:
        """The CUDA tensors' bytes alone, for a receiver that has the rest by shared memory."""
        with self._exchange():
            return self._pull_cuda_by_host(address, place)

    def confirm(self, address: Address, *, free: bool) -> bool:
        with self._exchange():
            return bool(self.ask("free" if free else "check", address))

    def gone(self) -> bool:
        if not self._failure and self._lock.acquire(blocking=False):
            try:
                if self._spare and time.monotonic() > self._spare.until:
                    self._spare = None
                while not self._failure and (ready := dict(self._poller.poll(0))):
                    if self._monitor in ready or self._socket.recv():  # only pings come unasked
                        self._failure = _LOST
            finally:
                self._lock.release()
        return bool(self._failure)

    def close(self, wait: float = 0) -> None:
        self._failure = self._failure or "this connector was closed"
        with self._lock:  # an exchange under way sees the failure within a poll
            self._context.destroy(0)
            self._spare = None
            self.release(wait)

    def pull(self, address: Address) -> Bytes | None:
        """The payload's bytes in host memory, or None if it is absent."""
        return self._stream(address, address.size, of_cuda=False)

    def reaches(self, place: CudaAddress) -> bool:
        """Whether `pull_cuda` can read that GPU's memory from here."""
        return False

    def pull_cuda(self, address: Address, place: CudaAddress) -> Any:
        raise NotImplementedError

    def release(self, wait: float) -> None:
        """Free what a transport holds."""

    def allocate(self, size: int) -> Bytes:
        """A receive buffer. It reuses one that the reader has dropped: fresh pages cost as much as a copy."""
        spare = self._spare
        fits = spare and spare.user() is None and size <= len(spare.memory) <= 2 * size
        memory = spare.memory if spare and fits else np.empty(size, np.uint8)
        content = np.frombuffer(memory.data, np.uint8, size)
        self._spare = _Spare(memory, weakref.ref(content), time.monotonic() + _SPARE_SECONDS)
        return content

    def ask(self, verb: str, address: Address, argument: Any = None) -> Any:
        with contextlib.suppress(zmq.Again):  # the handshake has failed, which the wait will report
            self._socket.send(msgspec.msgpack.encode(Request(verb, address, argument)), zmq.NOBLOCK)
        reply = _decode_reply(self._receive())
        if reply.error:
            raise (PayloadError if reply.damaged else RuntimeError)(reply.error)
        return reply.value

    def check(self) -> None:
        """Raise if there is no use in waiting longer."""
        if self._failure:
            raise ConnectionError(self._failure)
        if self._monitor.poll(0):
            raise ConnectionError(_LOST)
        if time.monotonic() > self._deadline:
            raise TimeoutError(f"no answer within timeout_seconds ({self.options.timeout_seconds:g})")

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[None]:
        deadline = time.monotonic() + self.options.timeout_seconds
        if not self._lock.acquire(timeout=self.options.timeout_seconds):
            raise PeerError(f"The sender at {self._endpoint} was busy for longer than timeout_seconds")
        try:
            if self._failure:
                raise ConnectionError(self._failure)
            self._deadline = deadline
            yield
        except (PayloadError, ConnectorConfigError):
            raise
        except BaseException as error:
            self._failure = self._failure or str(error) or repr(error)
            if isinstance(error, MemoryError):
                raise BufferFullError(f"This process has no memory for the payload: {error}") from error
            # Each transport's library has errors of its own.
            if isinstance(error, Exception) and not isinstance(error, BufferFullError):
                raise PeerError(f"Cannot fetch from the sender at {self._endpoint}: {error}") from error
            raise
        finally:
            self._lock.release()

    def _receive(self) -> memoryview:
        while True:
            if self._socket not in dict(self._poller.poll(50)):
                self.check()
            elif message := self._socket.recv(copy=False).buffer:  # a ping is empty
                return message
            elif time.monotonic() > self._deadline:
                self.check()

    def _stream(self, address: Address, size: int, *, of_cuda: bool) -> Bytes | None:
        if not self.ask("bytes", address, of_cuda):
            return None
        content = self.allocate(size)
        for start in range(0, size, FRAME_BYTES):
            frame, wanted = self._receive(), min(FRAME_BYTES, size - start)
            if len(frame) != wanted:
                raise ValueError(f"it sent {len(frame)} bytes where {wanted} were due")
            content[start : start + wanted] = frame
        return content

    def _pull_cuda_by_host(self, address: Address, place: CudaAddress) -> Any:
        content = self._stream(address, place.size, of_cuda=True)
        return None if content is None else cuda.from_host(content)
