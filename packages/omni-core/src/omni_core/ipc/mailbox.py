"""A process's sockets for messages: in a folder only its user can enter, or in a cluster behind a secret."""

import os
import threading
import time
from collections import deque
from pathlib import Path

import zmq
from msgspec.structs import replace

from omni_connectors.channel.curve import present_secret, require_secret
from omni_core.ipc.connectors import Node
from omni_core.ipc.messages import (
    LARGE_BYTES,
    ORCHESTRATOR,
    Add,
    Envelope,
    StayAwake,
    ToOrchestrator,
    ToWorker,
    decode,
    encode,
)
from omni_core.ipc.shortcut import SUFFIX, ShortcutReceiver, ShortcutSender

IPC = "ipc://"


class Mailbox:
    """A process's message queues. Sending never blocks: credits bound what is queued. Any thread may send;
    one receives. Each incarnation has its own endpoint, so none gets what was sent to another."""

    def __init__(self, node: Node, address: int, incarnation: int = 0) -> None:
        self._node, self._address, self._incarnation = node, address, incarnation
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.sndhwm = self._context.rcvhwm = 0
        self._inbox = self._context.socket(zmq.PULL)
        self._poller = zmq.Poller()  # `Socket.poll` would build one for each message.
        self._poller.register(self._inbox, zmq.POLLIN)
        self._shortcut = None
        if node.host:
            require_secret(self._inbox, node.secret)
            self._inbox.bind(f"tcp://{node.host}:*")
        else:
            path = _socket_path(node, address, incarnation)
            self._inbox.bind(IPC + path)
            self._shortcut = ShortcutReceiver(path)
            self._poller.register(self._shortcut.socket.fileno(), zmq.POLLIN)
        self.endpoint = self._inbox.getsockopt_string(zmq.LAST_ENDPOINT)
        self._peers: dict[int, zmq.Socket[bytes]] = {}
        self._shortcuts: dict[int, ShortcutSender] = {}
        self._received: deque[Envelope] = deque()
        self._awake_until = 0.0
        self._unsent: deque[tuple[int, bytes, list[memoryview]]] = deque()
        self._lock = threading.RLock()

    def connect(self, address: int, endpoint: str) -> None:
        """Connect to a process's incarnation, which may be done only once."""
        with self._lock:
            self.disconnect(address)
            socket = self._peers[address] = self._context.socket(zmq.PUSH)
            if self._node.host:
                present_secret(socket, self._node.secret)
            else:
                self._shortcuts[address] = ShortcutSender(endpoint.removeprefix(IPC))
            socket.connect(endpoint)

    def disconnect(self, address: int) -> None:
        with self._lock:
            if socket := self._peers.pop(address, None):
                socket.close(linger=0)
            if shortcut := self._shortcuts.pop(address, None):
                shortcut.close()

    def send(self, address: int, body: ToWorker | ToOrchestrator | StayAwake) -> None:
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
        """The next message. None after the timeout, or earlier."""
        while timeout_ms and time.monotonic() < self._awake_until and not self._has_message():
            os.sched_yield()
        envelope = self._next(timeout_ms)
        if envelope and isinstance(envelope.body, StayAwake):
            self._awake_until = time.monotonic() + envelope.body.seconds
            return None  # The caller may have a heartbeat to send.
        return envelope

    def _has_message(self) -> bool:
        return bool(self._received or self._poller.poll(0))

    def _next(self, timeout_ms: int) -> Envelope | None:
        while not self._received and (ready := self._poller.poll(timeout_ms)):
            if self._shortcut is None:
                return self._receive_parts()
            if any(source is self._inbox for source, _ in ready):
                self._received += self._shortcut.merge(self._receive_parts())
            else:
                self._received += self._shortcut.receive()
        return self._received.popleft() if self._received else None

    def _receive_parts(self) -> Envelope:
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
                shortcut = self._shortcuts.get(address)
                is_sent = shortcut and shortcut.send(data, bool(inputs))
                if (socket := None if is_sent else self._peers.get(address)) and inputs:
                    socket.send_multipart([data, *inputs], zmq.NOBLOCK, copy=False)
                elif socket:
                    socket.send(data, zmq.NOBLOCK, copy=len(data) <= LARGE_BYTES)
            except BaseException:
                self._unsent.clear()
                raise
            self._unsent.popleft()

    def close(self) -> None:
        with self._lock:
            for address in list(self._peers):
                self.disconnect(address)
            if self._shortcut:
                self._shortcut.socket.close()
            self._context.destroy(linger=0)


def remove_sockets(node: Node, address: int, incarnation: int) -> None:
    """Remove the files of a dead process's mailbox."""
    for suffix in ("", SUFFIX):
        Path(_socket_path(node, address, incarnation) + suffix).unlink(missing_ok=True)


def _socket_path(node: Node, address: int, incarnation: int) -> str:
    return f"{node.folder}/{'front' if address == ORCHESTRATOR else f'{address}.{incarnation}'}"
