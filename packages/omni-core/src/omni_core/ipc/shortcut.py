"""A shorter way for small messages between the mailboxes of one machine.

ZMQ hands a message to a thread on each side, and each must wake up. A datagram wakes only its reader. It
carries the number of messages that its sender has sent through ZMQ, so the two ways keep one order.
"""

import contextlib
import socket
import struct
from collections import Counter, defaultdict, deque

from omni_core.ipc.messages import Envelope, decode

MAX_BYTES = 32 << 10
COUNT = struct.Struct("<Q")
SUFFIX = "d"
"""What follows the path of the mailbox's ZMQ socket."""


class ShortcutSender:
    def __init__(self, path: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._declined = 0
        with contextlib.suppress(OSError):  # The receiver has died, and every `send` declines.
            self._socket.connect(path + SUFFIX)

    def send(self, data: bytes, has_parts: bool) -> bool:
        """Returns whether it was sent. If not, the caller must send it through ZMQ."""
        if len(data) <= MAX_BYTES and not has_parts:
            try:
                self._socket.send(COUNT.pack(self._declined) + data)
            except OSError:  # The receiver's queue is short, and macOS takes only 2 KiB.
                pass
            else:
                return True
        self._declined += 1
        return False

    def close(self) -> None:
        self._socket.close()


class ShortcutReceiver:
    def __init__(self, path: str) -> None:
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.setblocking(False)
        self.socket.bind(path + SUFFIX)
        self._buffer = memoryview(bytearray(COUNT.size + MAX_BYTES))
        self._merged: Counter[tuple[int, int]] = Counter()
        """How many messages have come through ZMQ, by sender and incarnation."""
        self._early: defaultdict[tuple[int, int], deque[tuple[int, Envelope]]] = defaultdict(deque)

    def receive(self) -> list[Envelope]:
        """The next datagram, unless it has overtaken a message. Raises `BlockingIOError` if there is none."""
        size = self.socket.recv_into(self._buffer)
        (after,) = COUNT.unpack_from(self._buffer)
        envelope = decode(bytes(self._buffer[COUNT.size : size]), Envelope)
        sender = envelope.sender, envelope.incarnation
        if after <= self._merged[sender]:
            return [envelope]
        self._early[sender].append((after, envelope))
        return []

    def merge(self, envelope: Envelope) -> list[Envelope]:
        """A message that came through ZMQ, between the datagrams that were sent before it and after it."""
        merged = []
        with contextlib.suppress(BlockingIOError):
            while True:  # A datagram is here as soon as it is sent, so no earlier one can come later.
                merged += self.receive()
        merged.append(envelope)
        sender = envelope.sender, envelope.incarnation
        self._merged[sender] += 1
        early = self._early.get(sender)
        while early and early[0][0] <= self._merged[sender]:
            merged.append(early.popleft()[1])
        return merged
