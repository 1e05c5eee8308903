"""A sender's pool of shared memory, and how a receiver reads from it.

The pool is a memfd. It has no name in any file system, so the kernel frees it however its owner ends, and
the size of /dev/shm does not limit it. A receiver opens it through /proc for the length of one read.

It starts with a table of slots, one for each waiting payload. A slot is two words with one writer each:
the sender's ticket, which is never used twice, and the receiver's receipt, a copy of the ticket once it has
read the payload. No lock is shared, so a process killed or stopped at any point blocks nobody.
"""

import contextlib
import io
import itertools
import mmap
import os
import secrets
import struct
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from omni_connectors import codec
from omni_connectors.allocator import Allocator
from omni_connectors.errors import BufferFullError, PayloadError, PeerError

SLOTS = 4096
_WORD = struct.Struct("=Q")
_SLOT = struct.Struct("=QQ")  # ticket (0 when free), receipt
_TABLE_BYTES = SLOTS * _SLOT.size
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class Address(msgspec.Struct, frozen=True):
    """Where a payload waits."""

    pool: str
    pid: _Count
    fd: _Count
    slot: Annotated[int, msgspec.Meta(ge=0, lt=SLOTS)]
    ticket: Annotated[int, msgspec.Meta(ge=1)]
    offset: _Count
    size: _Count
    deadline: float  # on the monotonic clock, which a machine's processes share


class _Waiting(NamedTuple):
    key: str
    offset: int
    deadline: float


class Pool:
    """The sender's side. Not thread-safe."""

    def __init__(self, capacity: int, ttl: float) -> None:
        self.pid = os.getpid()
        self.expired = 0
        self._capacity, self._ttl = capacity, ttl
        self._name = f"omni-connectors-{secrets.token_hex(8)}"
        self._allocator = Allocator(capacity)
        self._waiting: OrderedDict[int, _Waiting] = OrderedDict()  # by slot, oldest first
        self._free_slots = list(range(SLOTS))
        self._tickets = itertools.count(1)
        self._backed = 0
        with contextlib.ExitStack() as on_failure:
            self._file = on_failure.enter_context(io.FileIO(os.memfd_create(self._name), "r+"))
            os.fchmod(self._file.fileno(), 0o600)
            self._file.truncate(_TABLE_BYTES + capacity)
            self._back(_TABLE_BYTES)
            self._memory = mmap.mmap(self._file.fileno(), 0)
            on_failure.pop_all()
        self._table = np.frombuffer(self._memory, np.uint64, 2 * SLOTS).reshape(SLOTS, 2)

    @property
    def used_bytes(self) -> int:
        return self._allocator.used

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def write(self, key: str, parts: list[memoryview], size: int) -> Address:
        """Copy `parts`, `size` bytes in all, into the pool. Raises OSError if the system has no memory."""
        self.reclaim()
        offset = self._allocator.allocate(size) if self._free_slots else None
        if offset is None:
            raise BufferFullError(
                f"Shared memory has no room for a payload of {size} bytes: {self.used_bytes} of the pool's "
                f"{self._capacity} bytes are held by {self.waiting} unfetched payloads (at most {SLOTS}). "
                "Raise pool_bytes, or fetch sooner."
            )
        try:
            position = _TABLE_BYTES + offset
            self._back(position + size)
            for part in parts:
                self._memory[position : position + len(part)] = part
                position += len(part)
        except BaseException:
            self._allocator.free(offset)
            raise
        slot, ticket, deadline = self._free_slots.pop(), next(self._tickets), time.monotonic() + self._ttl
        self._table[slot, 0] = ticket
        self._waiting[slot] = _Waiting(key, offset, deadline)
        return Address(self._name, self.pid, self._file.fileno(), slot, ticket, offset, size, deadline)

    def reclaim(self) -> None:
        """Free what has been fetched or has expired."""
        tickets, receipts = self._table.T
        for slot in np.flatnonzero((tickets == receipts) & (tickets != 0)).tolist():
            self._release(slot)
        now = time.monotonic()
        while self._waiting and self._waiting[oldest := next(iter(self._waiting))].deadline < now:
            self._release(oldest)
            self.expired += 1

    def discard(self, matches: Callable[[str], bool]) -> None:
        for slot in [slot for slot, waiting in self._waiting.items() if matches(waiting.key)]:
            self._release(slot)

    def close(self) -> None:
        del self._table  # a mapping cannot be closed under a view
        self._memory.close()
        self._file.close()

    def _release(self, slot: int) -> None:
        self._table[slot, 0] = 0
        self._allocator.free(self._waiting.pop(slot).offset)
        self._free_slots.append(slot)

    def _back(self, end: int) -> None:
        # Touching a page that the system cannot supply is a bus error; asking for it first is an OSError.
        if end > self._backed:
            os.posix_fallocate(self._file.fileno(), self._backed, end - self._backed)
            self._backed = end


def fetch(address: Address) -> tuple[Any, int] | None:
    """Copy a payload out of its sender's pool. None if it was fetched before, discarded or has expired."""
    slot_position = address.slot * _SLOT.size
    with _open(address) as file:

        def is_waiting() -> bool:
            ticket, receipt = _SLOT.unpack(os.pread(file.fileno(), _SLOT.size, slot_position))
            return ticket == address.ticket != receipt

        def fill(view: memoryview) -> None:
            while view:  # one read gives at most 2 GiB
                view = view[file.readinto(view) :]

        if time.monotonic() > address.deadline or not is_waiting():
            return None
        if _TABLE_BYTES + address.offset + address.size > os.fstat(file.fileno()).st_size:
            raise PayloadError("The metadata points outside the sender's shared memory")
        file.seek(_TABLE_BYTES + address.offset)
        # The sender withdraws a ticket before it reuses the space, so what was read is sound only if the
        # ticket still stands afterwards.
        try:
            data = codec.decode(fill, address.size)
        except PayloadError:
            if is_waiting():
                raise
            return None
        if not is_waiting():
            return None
        os.pwrite(file.fileno(), _WORD.pack(address.ticket), slot_position + _WORD.size)
        return data, address.size


@contextlib.contextmanager
def _open(address: Address) -> Iterator[io.FileIO]:
    path = f"/proc/{address.pid}/fd/{address.fd}"
    name = f"/memfd:{address.pool}"
    try:
        # Pids and descriptors are reused. The first check keeps us from opening a stranger's file, and
        # the second from using one that took the pool's place in between.
        if os.readlink(path).removesuffix(" (deleted)") != name:
            raise FileNotFoundError("the descriptor is another file now")
        with io.FileIO(os.open(path, os.O_RDWR), "r+") as file:
            if os.readlink(f"/proc/self/fd/{file.fileno()}").removesuffix(" (deleted)") != name:
                raise FileNotFoundError("the descriptor is another file now")
            yield file
    except OSError as error:
        raise PeerError(
            f"Cannot read the shared memory of process {address.pid} ({error}). The sender must keep its "
            "connector open until the payload is fetched, and run as the same user in the same PID namespace."
        ) from error
