"""The sender's end of the side channel, on which receivers ask for payloads and report them fetched."""

import contextlib
import secrets
import sys
import threading
import time
from typing import Any

import msgspec
import zmq

from omni_connectors.channel import cuda, curve
from omni_connectors.channel.outbox import Address, Outbox, Parcel
from omni_connectors.errors import ConnectorConfigError, PayloadError
from omni_connectors.options import LOOPBACK, NetworkOptions

FRAME_BYTES = 2**20
"""The size of a frame: small enough to stay in the cache, and for the receiver's allocator to reuse."""
_PING_SECONDS = 1.0


class Request(msgspec.Struct, array_like=True):
    """A receiver's request. Every transport knows "check" (is the payload still there?), "free" and "bytes",
    whose reply is followed by frames of the host's content, or with a true `argument` the CUDA tensors'."""

    verb: str
    address: Address
    argument: Any = None


class Reply(msgspec.Struct, array_like=True):
    value: Any = None  # None if the payload is absent
    error: str = ""
    damaged: bool = False  # the error is the metadata's, not the sender's


class Server:
    """One thread that never waits for a receiver. A transport adds its verbs in `answer`."""

    def __init__(self, outbox: Outbox, options: NetworkOptions) -> None:
        self.options = options
        self.sessions: dict[bytes, Any] = {}  # by receiver; each is closed once its receiver is gone
        self._outbox = outbox
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        # What is queued for a slow receiver is one payload's worth of references to the outbox.
        self._socket.linger, self._socket.sndhwm, self._socket.maxmsgsize = 0, 0, 2**20
        self._socket.router_mandatory, self._socket.tcp_keepalive = True, 1
        if options.secret:
            curve.require_secret(self._socket, options.secret)
        endpoint = f"tcp://{options.host or LOOPBACK}:{options.port or '*'}"
        if options.host is None and options.port is None and sys.platform == "linux":
            endpoint = f"ipc://@omni-connectors-{secrets.token_hex(8)}"  # abstract: no file to leave behind
        try:
            self._socket.bind(endpoint)
        except zmq.ZMQError as error:
            self._context.destroy()
            raise ConnectorConfigError(
                f"Cannot listen on {endpoint}: check `host` and `port` ({error})"
            ) from None
        self.endpoint = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._thread = threading.Thread(target=self._serve, name="omni-connector-server", daemon=True)
        self._thread.start()

    def answer(self, receiver: bytes, request: Request, parcel: Parcel | None) -> Any:
        raise ValueError(f"it does not know the request {request.verb!r}")

    def new_cuda_buffer(self, size: int, device: Any) -> tuple[Any, bytes]:
        return cuda.plain_buffer(size, device)

    def close(self) -> None:
        self._context.term()
        self._thread.join(10)

    def _serve(self) -> None:
        pinged = time.monotonic()
        with self._socket, contextlib.suppress(zmq.ContextTerminated):
            while True:
                self._socket.rcvtimeo = int(_PING_SECONDS * 1000) if self.sessions else -1
                with contextlib.suppress(zmq.Again):
                    receiver, message, *_ = self._socket.recv_multipart()
                    self._send(receiver, self._handle(receiver, message))
                if time.monotonic() > pinged + _PING_SECONDS:
                    pinged = time.monotonic()
                    # A ROUTER tells of a lost peer only by refusing a message for it.
                    for receiver in [name for name in self.sessions if not self._send(name, [b""])]:
                        self.sessions.pop(receiver).close()
        while self.sessions:
            self.sessions.popitem()[1].close(wait=1)

    def _handle(self, receiver: bytes, message: bytes) -> list[Any]:
        """The reply, and the frames of content that follow it."""
        content: Any = b""
        try:
            request = msgspec.msgpack.decode(message, type=Request)
            if request.address.pool != self._outbox.name:
                raise ValueError("another connector has taken its address")
            parcel = self._outbox.find(request.address, free=request.verb == "free")
            if request.verb in ("check", "free", "bytes"):
                reply = Reply(True if parcel else None)
                if parcel and request.verb == "bytes":
                    content = cuda.to_host(parcel.cuda) if request.argument else parcel.content
            else:
                reply = Reply(self.answer(receiver, request, parcel))
        except Exception as error:  # one receiver's trouble must not end the others' service
            reply = Reply(None, str(error) or repr(error), isinstance(error, PayloadError))
        frames = (content[start : start + FRAME_BYTES] for start in range(0, len(content), FRAME_BYTES))
        return [msgspec.msgpack.encode(reply), *frames]

    def _send(self, receiver: bytes, messages: list[Any]) -> bool:
        try:
            for message in messages:
                self._socket.send(receiver, zmq.SNDMORE)
                self._socket.send(message, copy=False)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        return True
