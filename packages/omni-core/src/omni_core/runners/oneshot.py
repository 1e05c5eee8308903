"""The runner for models that take one whole item at a time: encoders, sentence synthesizers."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch

from omni_core.cache import ByteCache
from omni_core.device.budget import MemoryBudget, MemoryDemand
from omni_core.device.device import is_device_fault
from omni_core.outputs import FinishReason
from omni_core.runners.oom_backoff import OomBackoff
from omni_core.stage import Job, StageContext, Usage

__all__ = ["Items", "OneShotModel", "OneShotRunner"]

CACHE_BYTES = 64 << 20


class Items:
    """Cuts one request's input into items. By default each chunk from the stage before is one, or else
    the job's input is."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def begin(self) -> Iterable[Any]:
        return () if self.job.has_upstream else [self.job.input]

    def receive(self, payload: Any) -> Iterable[Any]:
        """The items that a chunk from the stage before completes."""
        return [payload]

    def close(self) -> Iterable[Any]:
        """The items left when the stage before has ended."""
        return ()


class OneShotModel(ABC):
    """A model for `OneShotRunner`. `run` is called on a thread of its own, the rest on the worker's."""

    def items(self, job: Job) -> Items:
        return Items(job)

    def key(self, item: Any) -> Hashable | None:
        """What the result depends on, if it may be cached. Such a result is an array or a struct of them."""
        return None

    def largest_item(self) -> Any | None:
        """An item to warm a GPU up with and to measure peak memory on."""
        return None

    @abstractmethod
    def run(self, item: Any) -> Any:
        """Compute an item's result, on the host. An exception fails that request alone."""

    @abstractmethod
    def deliver(self, job: Job, result: Any) -> None:
        """Hand a result to `job.send` or `job.output`."""


@dataclass(eq=False)
class _Request:
    job: Job
    items: Items
    queue: deque[Any] = field(default_factory=deque)
    """The items that have not been delivered yet."""
    ended: FinishReason | None = None
    held: int = 0
    """Chunks whose credit is kept back until the queue has drained."""


class OneShotRunner:
    """Runs one item at a time beside the worker's loop, so a long clip delays no other stage's step."""

    def __init__(
        self, context: StageContext, load: Callable[[], OneShotModel], cache_bytes: int = CACHE_BYTES
    ) -> None:
        self._device = context.device
        self._load = load
        self._requests: dict[int, _Request] = {}
        self._due: set[_Request] = set()
        self._running: tuple[_Request, Hashable | None, Future[Any]] | None = None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=context.name)
        self._cache = ByteCache(cache_bytes)
        self._oom_backoff = OomBackoff(1)
        self._steps = self._hits = 0

    def load(self) -> MemoryDemand:
        self._model = self._load()
        item = self._model.largest_item()
        working = 0
        if item is not None:
            working = self._device.peak_bytes(lambda: self._thread.submit(self._run, item).result())
        return MemoryDemand(weights=self._device.memory.allocated["weights"], working=working)

    def start(self, budget: MemoryBudget) -> None:
        pass

    def add(self, job: Job) -> None:
        request = self._requests[job.id] = _Request(job, self._model.items(job))
        request.queue.extend(request.items.begin())
        if job.has_upstream:
            self._update(request)
        else:
            self.end(job.id, "stop")

    def feed(self, request: int, payload: Any) -> None:
        state = self._requests[request]
        state.queue.extend(state.items.receive(payload))
        state.held += 1
        self._update(state)

    def end(self, request: int, reason: FinishReason) -> None:
        state = self._requests[request]
        state.queue.extend(state.items.close())
        state.ended = reason
        self._update(state)

    def abort(self, request: int) -> None:
        if state := self._requests.pop(request, None):
            self._due.discard(state)

    def deadline(self) -> float | None:
        request = self._next()
        return request.job.deadline if request else None

    def launch(self) -> int:
        if (request := self._next()) is None:
            return 0
        item = request.queue[0]
        key = self._model.key(item)
        if (cached := self._cache.get(key)) is not None:
            self._hits += 1
            request.queue.popleft()
            self._model.deliver(request.job, cached)
            self._update(request)
        else:
            self._steps += 1
            self._running = request, key, self._thread.submit(self._run, item)
        return int(cached is None)

    def collect(self) -> bool:
        if self._running is None:
            return False
        request, key, future = self._running
        if not future.done():
            return True
        self._running = None
        error = future.exception()
        if isinstance(error, torch.OutOfMemoryError):
            if (error := self._oom_backoff.missed(1)) is None:
                return False  # The item is still first in its queue, and other stages may give memory back.
        else:
            self._oom_backoff.fitted()
        if error and is_device_fault(error):
            raise error
        if error is None and key is not None:
            self._cache.put(key, future.result())
        if request.job.id not in self._requests:
            return False
        if isinstance(error, Exception):
            self.abort(request.job.id)
            request.job.fail(error)
        else:
            request.queue.popleft()
            self._model.deliver(request.job, future.result())
            self._update(request)
        return False

    def reset_cache(self) -> None:
        self._cache.clear()

    def usage(self) -> Usage:
        return Usage(requests=len(self._requests), steps=self._steps, cache_hits=self._hits)

    def _run(self, item: Any) -> Any:
        with torch.inference_mode(), self._device.stream():
            return self._model.run(item)

    def _next(self) -> _Request | None:
        if self._running:
            return None
        ready = (request for request in self._due if request.job.credit > 0)
        return min(ready, key=lambda request: (request.job.priority, request.job.deadline), default=None)

    def _update(self, request: _Request) -> None:
        if request.queue:
            self._due.add(request)
            return
        self._due.discard(request)
        if request.held:
            request.job.consumed(request.held)
            request.held = 0
        if request.ended:
            del self._requests[request.job.id]
            request.job.finish(request.ended)
