"""Messages over a Unix stream socket, each after its length. A socket carries them in one direction."""

import contextlib
import socket
import struct
import threading
from collections import deque
from collections.abc import Iterable

import numpy as np

LENGTH = struct.Struct("<Q")
BUFFER_BYTES = 4 << 20
"""The socket buffer to ask for. The system may give less."""
READ_BYTES = 16 << 10
"""A message that reaches past a block of this size is read into memory of its own."""
MAX_READS = 64
MAX_PARTS = 1024
"""The most buffers that one system call takes."""


class FrameWriter:
    """Writes from any thread, and never blocks: what the socket has no room for is left to a thread.

    If the reader is gone, the messages are dropped.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_BYTES)
        self._socket = connection
        self._backlog: deque[bytes | memoryview] = deque()
        self._is_closed = False
        self._lock = threading.RLock()  # Reentrant, since a finalizer may abort a request.

    def write(self, messages: Iterable[bytes | memoryview]) -> None:
        """Write messages, whose memory must not change afterwards."""
        parts = [part for message in messages for part in (LENGTH.pack(len(message)), message)]
        with self._lock:
            if self._is_closed:
                return
            was_idle = not self._backlog
            self._backlog.extend(parts)
            if was_idle:
                self._drop(self._send(parts[:MAX_PARTS]))
                if self._backlog:
                    threading.Thread(target=self._write_backlog, name="omni-backlog", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # It ends a write that waits.
            if not self._backlog:
                self._socket.close()

    def _write_backlog(self) -> None:
        self._socket.setblocking(True)  # One system call then writes all that waits, without the GIL.
        sent = 0
        while True:
            with self._lock:
                self._drop(sent)
                if not (parts := list(self._backlog)[:MAX_PARTS]):
                    return self._socket.close() if self._is_closed else self._socket.setblocking(False)
            sent = self._send(parts)

    def _send(self, parts: list[bytes | memoryview]) -> int:
        """How many bytes are done with: those that were sent, or all if they never can be."""
        try:
            return self._socket.sendmsg(parts)
        except BlockingIOError:
            return 0
        except OSError:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # A reader that is still there must not miss a part.
            return sum(map(len, parts))

    def _drop(self, count: int) -> None:
        while self._backlog and count >= len(self._backlog[0]):
            count -= len(self._backlog.popleft())
        if count:
            self._backlog[0] = memoryview(self._backlog[0])[count:]


class FrameReader:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.has_ended = False
        """Whether the writer is gone. A message that it had only begun is dropped."""
        self._head = b""
        self._body: memoryview | None = None
        self._filled = 0

    def read(self) -> list[memoryview]:
        """The messages that have arrived whole, in order. It never blocks, and may leave some for later."""
        messages: list[memoryview] = []
        try:
            for _ in range(MAX_READS):  # A writer that never rests must not keep the caller here.
                if not (self._read_block if self._body is None else self._read_body)(messages):
                    break
        except BlockingIOError:
            pass
        except ConnectionError:
            self.has_ended = True
        return messages

    def _read_block(self, messages: list[memoryview]) -> bool:
        """Read whatever has come. Returns whether more may be waiting."""
        block = self.socket.recv(READ_BYTES)
        self.has_ended = not block
        data = memoryview(self._head + block)
        while len(data) >= LENGTH.size:
            (size,), data = LENGTH.unpack_from(data), data[LENGTH.size :]
            if len(data) < size:
                self._body, self._filled = np.empty(size, np.uint8).data, len(data)
                self._body[: len(data)] = data
            else:
                messages.append(data[:size])
            data = data[size:]
        self._head = bytes(data)
        return len(block) == READ_BYTES

    def _read_body(self, messages: list[memoryview]) -> bool:
        """Read the rest of a long message straight into its place."""
        assert self._body is not None
        count = self.socket.recv_into(self._body[self._filled :])
        self.has_ended = not count
        self._filled += count
        if self._filled == len(self._body):
            messages.append(self._body)
            self._body = None
        return bool(count)
