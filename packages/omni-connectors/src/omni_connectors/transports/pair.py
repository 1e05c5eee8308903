"""One end of the two-rank communicators between a sender (rank 0) and a receiver (rank 1).

They are never torch's default group, which belongs to the host program. Each end has a store in its own
memory, and the side channel copies keys between the two, so no store listens on a port.
"""

import atexit
import os
import queue
import threading
import time
import weakref
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch

from omni_connectors.options import LOOPBACK, NetworkOptions

dist: Any = torch.distributed  # its stubs leave out most of what is used here
GLOO = "gloo"
_STRIPES = 2  # one socket's two threads copy at a fraction of the memory's speed
_STRIPE_BYTES = 2**20  # at least
_NO_WATCHDOG = "TORCH_NCCL_BLOCKING_WAIT"
_setup = threading.Lock()


class _Devices(list[Any]):
    """gloo's listeners. Each has a thread that wakes 100 times a second, so a process's pairs share them."""


_devices: weakref.WeakValueDictionary[tuple[int, str], _Devices] = weakref.WeakValueDictionary()
_pairs: weakref.WeakSet["Pair"] = weakref.WeakSet()


@atexit.register
def _end_threads() -> None:
    # A thread that returns from torch while Python is finalising aborts the process.
    deadline = time.monotonic() + 10
    for pair in list(_pairs):
        pair.close(deadline - time.monotonic())


def _byte() -> torch.Tensor:
    return torch.zeros(1, dtype=torch.uint8, device="cpu")


class Pair:
    """One end's groups. torch's calls may wait for the other end, so they run on a disposable thread."""

    def __init__(self, rank: int, options: NetworkOptions) -> None:
        self.error = ""
        self._rank, self._options = rank, options
        self._timeout = timedelta(seconds=options.timeout_seconds)
        self._store = dist.HashStore()
        self._store.set_timeout(self._timeout)
        self._groups: dict[str, Any] = {}
        self._jobs: queue.SimpleQueue[tuple[str, torch.Tensor, Future[None]] | None] = queue.SimpleQueue()
        self._devices: _Devices | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="omni-connector-pair", daemon=True)
        self._thread.start()
        _pairs.add(self)

    def move(self, group: str, content: torch.Tensor) -> Future[None]:
        """Send or receive flat bytes. `group` is `GLOO`, or names an NCCL communicator by its two GPUs."""
        done: Future[None] = Future()
        self._jobs.put((group, content, done))
        return done

    def trade(self, theirs: dict[str, bytes]) -> dict[str, bytes]:
        """Learn the other end's keys, and give ours."""
        ours = {key: self._store.get(key) for key in self._store.list_keys()}
        for key in theirs.keys() - ours.keys():
            self._store.set(key, theirs[key])
        return ours

    def close(self, wait: float = 0) -> None:
        self._closed = True
        self._jobs.put(None)
        self._thread.join(wait)

    def _work(self) -> None:
        while not self._closed and (job := self._jobs.get()):
            try:
                (self._by_gloo if job[0] == GLOO else self._by_nccl)(job[0], job[1])
                job[2].set_result(None)
            except Exception as error:
                self.error, self._closed = str(error) or repr(error), True
                job[2].set_exception(RuntimeError(self.error))
            del job  # or it would keep a payload alive
        while self._groups:
            name, group = self._groups.popitem()
            if name != GLOO:
                group.abort()
        self._devices = None

    def _by_gloo(self, name: str, content: torch.Tensor) -> None:
        if name not in self._groups:
            self._groups[name] = self._new_gloo(dist.PrefixStore(name, self._store))
        stripes = content.split(max(_STRIPE_BYTES, -(-len(content) // _STRIPES)))
        # When a peer dies, gloo wakes the waits for messages that have not begun, but not for one that is
        # half moved. So each end first waits for a byte that can only follow the content: the receiver for
        # one behind each stripe, the sender for a receipt. The tag, modulo the stripes, picks the socket.
        group, receipt = self._groups[name], 2 * _STRIPES
        first = [] if self._rank else [group.recv([_byte()], 1, receipt)]
        works = [self._post(name, stripe, tag) for tag, stripe in enumerate(stripes)]
        trailers = [self._post(name, _byte(), _STRIPES + tag) for tag in range(len(stripes))]
        for work in first + trailers + works:
            work.wait(self._timeout)
        if self._rank:
            group.send([_byte()], 0, receipt).wait(self._timeout)

    def _by_nccl(self, name: str, content: torch.Tensor) -> None:
        if name not in self._groups:
            self._groups[name] = self._new_nccl(dist.PrefixStore(name, self._store))
        torch.cuda.set_device(content.device)
        deadline = time.monotonic() + self._options.timeout_seconds
        with torch.cuda.stream(torch.cuda.Stream()):  # not behind the program's own work
            work = self._post(name, content, 0)
            while not work.is_completed():
                if self._closed or time.monotonic() > deadline:
                    raise TimeoutError("NCCL did not finish within timeout_seconds")
                time.sleep(1e-4)
            work.wait()  # raises if it completed by failing

    def _new_gloo(self, store: Any) -> Any:
        gloo, host = dist.ProcessGroupGloo, self._options.host or LOOPBACK
        with _setup:
            self._devices = _devices[os.getpid(), host] = _devices.get((os.getpid(), host)) or _Devices(
                gloo.create_device(hostname=host, lazy_init=False) for _ in range(_STRIPES)
            )
        options = gloo._Options()
        options._devices, options._timeout, options._threads = self._devices, self._timeout, 1
        return gloo(store, self._rank, 2, options)

    def _new_nccl(self, store: Any) -> Any:
        with _setup:
            # NCCL has one interface for the whole process, so a program with groups of its own chooses it.
            if not dist.is_initialized():
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={self._options.interface}")
            # torch's watchdog would end this process when the peer dies. Only the constructor reads this.
            before, os.environ[_NO_WATCHDOG] = os.environ.get(_NO_WATCHDOG), "1"
            try:
                options = dist.ProcessGroupNCCL.Options()
                options._timeout = self._timeout
                return dist.ProcessGroupNCCL(store, self._rank, 2, options)
            finally:
                del os.environ[_NO_WATCHDOG]
                if before is not None:
                    os.environ[_NO_WATCHDOG] = before

    def _post(self, name: str, content: torch.Tensor, tag: int) -> Any:
        group = self._groups[name]
        return group.recv([content], 0, tag) if self._rank else group.send([content], 1, tag)
