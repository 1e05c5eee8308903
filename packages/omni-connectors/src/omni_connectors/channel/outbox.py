"""The sender's bounded copies of the payloads that wait for a receiver.

Shared memory is a memfd. It has no name in any file system, so the kernel frees it however its owner ends,
and the size of /dev/shm does not limit it. It starts with a table of slots, one for each waiting payload. A
slot is two words: the sender's random ticket, and the receipt, which a receiver that maps it sets to the
ticket once it has the payload.

A reader holds no lock, so one that is killed or stopped at any point blocks nobody. Instead the sender
withdraws a ticket before it reuses the space, and what was read is valid if the ticket stands afterwards.
"""

import contextlib
import io
import mmap
import os
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from omni_connectors.channel import cuda
from omni_connectors.channel.allocator import Allocator, Count
from omni_connectors.channel.cuda import CudaAddress
from omni_connectors.codec import Bytes, Encoded
from omni_connectors.errors import BufferFullError, PayloadError
from omni_connectors.options import Options

SLOTS = 4096
TABLE_BYTES = SLOTS * 16


class Address(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where a payload waits."""

    pool: str
    pid: Count
    fd: Count
    slot: Annotated[int, msgspec.Meta(ge=0, lt=SLOTS)]
    ticket: Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]
    offset: Count
    size: Count
    deadline: float  # on the sender's monotonic clock, which a machine's processes share
    endpoint: str = ""  # the sender's side channel
    cuda: CudaAddress | None = None


class Parcel(NamedTuple):
    key: str
    address: Address
    content: Bytes
    cuda: Any  # a flat tensor of bytes, or None


def table_of(memory: Bytes) -> np.ndarray[Any, Any]:
    """[slot, (ticket or 0, receipt)]"""
    return memory[:TABLE_BYTES].view(np.uint64).reshape(SLOTS, 2)


class Outbox:
    """A thread-safe pool of payloads. Its memory is freed with its last view, so no transfer faults."""

    def __init__(self, label: str, options: Options, *, shared: bool) -> None:
        """Raises OSError or MemoryError if the system has no memory."""
        self.name = f"omni-connectors-{secrets.token_hex(8)}"
        self._label, self._capacity = label, options.pool_bytes
        self._ttl = min(options.ttl_seconds, 1e9)  # JSON has no infinity
        self._lock = threading.Lock()
        self._allocator = Allocator(self._capacity)
        self._cuda = cuda.Pool(self._capacity)
        self._waiting: OrderedDict[int, Parcel] = OrderedDict()  # by slot, oldest first
        self._free_slots = list(range(SLOTS))
        self._expired = self._backed = 0
        self._fd = -1
        with contextlib.ExitStack() as files:
            if shared:
                self._fd = files.enter_context(io.FileIO(os.memfd_create(self.name), "r+")).fileno()
                os.fchmod(self._fd, 0o600)
                os.ftruncate(self._fd, TABLE_BYTES + self._capacity)
                self._back(TABLE_BYTES)
                memory = np.frombuffer(mmap.mmap(self._fd, 0), np.uint8)
            else:
                memory = np.empty(TABLE_BYTES + self._capacity, np.uint8)  # NumPy asks for huge pages
                memory[:TABLE_BYTES] = 0
            self._files = files.pop_all()
        self._table, self.memory = table_of(memory), memory[TABLE_BYTES:]

    def write(
        self, key: str, payload: Encoded, endpoint: str = "", new_buffer: cuda.NewBuffer = cuda.plain_buffer
    ) -> Address:
        """Raises OSError or MemoryError if the system has no memory."""
        with self._lock:
            self._reclaim()
            offset = self._allocator.allocate(payload.size) if self._free_slots else None
            if offset is None:
                raise BufferFullError(
                    f"{self._label} has no room for a payload of {payload.size} bytes: "
                    f"{self._allocator.used} of the pool's {self._capacity} bytes are held by "
                    f"{len(self._waiting)} unfetched payloads (at most {SLOTS}). "
                    "Raise pool_bytes, or fetch sooner."
                )
            slot = self._free_slots.pop()
        try:
            with self._lock:
                self._back(TABLE_BYTES + offset + payload.size)
            position = offset
            for part in payload.parts:
                self.memory[position : position + len(part)] = part
                position += len(part)
            tensor, place = None, None
            if payload.cuda_parts:
                tensor, place = self._cuda.write(payload.cuda_parts, payload.cuda_size, new_buffer)
        except BaseException:
            with self._lock:
                self._allocator.free(offset)
                self._free_slots.append(slot)
            raise
        ticket, fd = secrets.randbits(63) | 1, max(self._fd, 0)
        with self._lock:
            deadline = time.monotonic() + self._ttl
            address = Address(
                self.name, os.getpid(), fd, slot, ticket, offset, payload.size, deadline, endpoint, place
            )
            self._table[slot, 0] = ticket
            self._waiting[slot] = Parcel(key, address, self.memory[offset:position], tensor)
        return address

    def find(self, address: Address, *, free: bool = False) -> Parcel | None:
        with self._lock:
            self._reclaim()
            parcel = self._waiting.get(address.slot)
            if parcel is None or parcel.address.ticket != address.ticket:
                return None
            if parcel.address != address:
                raise PayloadError("The metadata was changed on its way: pass what `put` returned")
            if free:
                self._release(address.slot)
            return parcel

    def withdraw(self, matches: Callable[[str], bool]) -> None:
        with self._lock:
            for slot in [slot for slot, parcel in self._waiting.items() if matches(parcel.key)]:
                self._release(slot)

    def counts(self) -> dict[str, int]:
        with self._lock:
            self._reclaim()
            used = self._allocator.used + self._cuda.used
            return {"pool_used_bytes": used, "waiting": len(self._waiting), "expired": self._expired}

    def close(self) -> None:
        with self._lock:
            self._fd = -1
            self._files.close()

    def _reclaim(self) -> None:
        """Free what has been fetched or has expired."""
        tickets, receipts = self._table.T
        for slot in np.flatnonzero((tickets == receipts) & (tickets != 0)).tolist():
            self._release(slot)
        now = time.monotonic()
        while self._waiting and self._waiting[oldest := next(iter(self._waiting))].address.deadline < now:
            self._release(oldest)
            self._expired += 1

    def _release(self, slot: int) -> None:
        self._table[slot, 0] = 0
        address = self._waiting.pop(slot).address
        self._allocator.free(address.offset)
        if address.cuda:
            self._cuda.free(address.cuda.offset)
        self._free_slots.append(slot)

    def _back(self, end: int) -> None:
        # Touching a page that the system cannot supply is a bus error; asking for it first is an OSError.
        if self._fd >= 0 and end > self._backed:
            os.posix_fallocate(self._fd, self._backed, end - self._backed)
            self._backed = end
