"""A process's sockets for messages: in a folder only its user can enter, or in a cluster behind a secret."""

import threading
from collections import deque

import zmq
from msgspec.structs import replace

from omni_connectors.channel.curve import present_secret, require_secret
from omni_core.ipc.connectors import Node
from omni_core.ipc.messages import (
    LARGE_BYTES,
    ORCHESTRATOR,
    Add,
    Envelope,
    ToOrchestrator,
    ToWorker,
    decode,
    encode,
)


class Mailbox:
    """A process's message queues. Sending never blocks: credits bound what is queued. Any thread may send;
    one receives. Each incarnation has its own endpoint, so none gets what was sent to another."""

    def __init__(self, node: Node, address: int, incarnation: int = 0) -> None:
        self._node, self._address, self._incarnation = node, address, incarnation
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.sndhwm = self._context.rcvhwm = 0
        self._inbox = self._context.socket(zmq.PULL)
        if node.host:
            require_secret(self._inbox, node.secret)
            self._inbox.bind(f"tcp://{node.host}:*")
        else:
            self._inbox.bind(f"ipc://{socket_path(node, address, incarnation)}")
        self._poller = zmq.Poller()  # `Socket.poll` would build one for each message.
        self._poller.register(self._inbox, zmq.POLLIN)
        self.endpoint = self._inbox.getsockopt_string(zmq.LAST_ENDPOINT)
        self._peers: dict[int, zmq.Socket[bytes]] = {}
        self._unsent: deque[tuple[int, bytes, list[memoryview]]] = deque()
        self._lock = threading.RLock()

    def connect(self, address: int, endpoint: str) -> None:
        with self._lock:
            self.disconnect(address)
            socket = self._peers[address] = self._context.socket(zmq.PUSH)
            if self._node.host:
                present_secret(socket, self._node.secret)
            socket.connect(endpoint)

    def disconnect(self, address: int) -> None:
        with self._lock:
            if socket := self._peers.pop(address, None):
                socket.close(linger=0)

    def send(self, address: int, body: ToWorker | ToOrchestrator) -> None:
        """Send a message, or drop it if its process is gone."""
        inputs: list[memoryview] = []
        if isinstance(body, Add) and any(len(leg.input) > LARGE_BYTES for leg in body.legs):
            # They follow as parts of their own, which nothing copies.
            inputs = [leg.input for leg in body.legs]
            body = replace(body, legs=[replace(leg, input=memoryview(b"")) for leg in body.legs])
        data = encode(Envelope(self._address, self._incarnation, body))
        with self._lock:
            self._unsent.append((address, data, inputs))
            if len(self._unsent) == 1:  # Or else this is a finalizer, perhaps between a message's parts.
                self._send_all()

    def receive(self, timeout_ms: int) -> Envelope | None:
        if not self._poller.poll(timeout_ms):
            return None
        first = self._inbox.recv(copy=False)
        envelope = decode(first.buffer, Envelope)
        if first.more and isinstance(envelope.body, Add):
            for leg in envelope.body.legs:
                leg.input = self._inbox.recv(copy=False).buffer
        return envelope

    def _send_all(self) -> None:
        while self._unsent:
            address, data, inputs = self._unsent[0]
            try:
                if (socket := self._peers.get(address)) and inputs:
                    socket.send_multipart([data, *inputs], zmq.NOBLOCK, copy=False)
                elif socket:
                    socket.send(data, zmq.NOBLOCK)
            except BaseException:
                self._unsent.clear()
                raise
            self._unsent.popleft()

    def close(self) -> None:
        with self._lock:
            self._peers.clear()
            self._context.destroy(linger=0)


def socket_path(node: Node, address: int, incarnation: int) -> str:
    return f"{node.folder}/{'front' if address == ORCHESTRATOR else f'{address}.{incarnation}'}"
