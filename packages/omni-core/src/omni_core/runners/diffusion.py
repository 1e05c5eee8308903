"""The runner for models that make images or video in many steps, which requests take in turns."""

import time
from collections import deque
from collections.abc import Callable, Generator, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch

from omni_core.adapters import AdapterManager
from omni_core.device.budget import MemoryBudget, MemoryDemand
from omni_core.device.device import Download, is_device_fault
from omni_core.errors import StageError
from omni_core.outputs import Chunk, FinishReason, Progress
from omni_core.runners.oom_backoff import OomBackoff
from omni_core.stage import Job, StageContext, Usage

__all__ = ["DiffusionModel", "DiffusionRunner", "Results", "Steps"]

T = TypeVar("T")
Results = Callable[[], list[list[Chunk] | Exception]]
"""Gives each job's output or error, once the device has ended the last step."""
Steps = Generator[Progress, None, Results]
MAX_NUM_SEQS = 16
USUAL_PEAK_BYTES = 4 << 30
"""For `omni plan`: twice the peak of decoding a megapixel."""
SHORT_STEP_SECONDS = 0.25
"""Behind steps as short as this, a second is enqueued, so that a GPU never waits for the host."""


class DiffusionModel(Protocol):
    @property
    def adapter_manager(self) -> AdapterManager | None: ...

    def kind(self, job: Job) -> tuple[Hashable, int]:
        """A key that is equal for jobs of the same work, and how many such jobs may share a batch."""

    def run(self, jobs: Sequence[Job]) -> Steps:
        """Enqueue a step on the device before each yield. Batches take turns on one thread, and one may be
        closed at any yield. Run again, a job gives the same result."""

    def warm_up(self) -> None:
        """Called on that thread, if the device is a GPU. Its peak of memory is measured."""


@dataclass(eq=False)
class _Batch:
    jobs: list[Job]
    steps: Steps


@dataclass(eq=False)
class _Line:
    """Requests of one kind. They go in order, a batch at a time, while the lines share the device evenly."""

    priority: int
    batch_size: OomBackoff
    served: float
    """Seconds of the device that it has had, counted from the least of the other lines' at its start."""
    waiting: deque[Job] = field(default_factory=deque)
    batch: _Batch | None = None


@dataclass
class _Step:
    line: _Line
    batch: _Batch
    launched: float
    future: Future[tuple[Progress | Results | Exception, Download]]


class DiffusionRunner:
    def __init__(self, context: StageContext, load: Callable[[], DiffusionModel]) -> None:
        self._device, self._load = context.device, load
        self._max_num_seqs = context.options.max_num_seqs or MAX_NUM_SEQS
        self._thread = ThreadPoolExecutor(1, context.name)
        self._lines: dict[Hashable, _Line] = {}
        self._reported: dict[int, int] = {}
        """For each open request, the last step that it was told of."""
        self._in_flight: deque[_Step] = deque()
        self._enqueuing: _Step | None = None
        """The step that the thread is working on."""
        self._last_end = self._last_seconds = 0.0
        self._steps = self._restarts = 0

    def load(self) -> MemoryDemand:
        self._model = self._load()
        self.adapter_manager = self._model.adapter_manager
        self._mark = self._device.memory.zeros("state", [1], torch.uint8)
        working = self._device.peak_bytes(
            lambda: self._submit(self._model.warm_up).result(), USUAL_PEAK_BYTES
        )
        weights = self._device.memory.allocated["weights"]
        return MemoryDemand(weights=weights, working=working // 2, max_num_seqs=self._max_num_seqs)

    def start(self, budget: MemoryBudget) -> None:
        pass

    def add(self, job: Job) -> None:
        kind, batch_size = self._model.kind(job)
        if (key := (kind, job.priority, job.lora)) not in self._lines:
            served = min(
                (line.served for line in self._lines.values() if line.priority == job.priority), default=0
            )
            self._lines[key] = _Line(job.priority, OomBackoff(batch_size), served)
        self._lines[key].waiting.append(job)
        self._reported[job.id] = 0

    def feed(self, request: int, payload: Any) -> None:
        raise StageError("a diffusion stage takes nothing from a stage before it")

    def end(self, request: int, reason: FinishReason) -> None:
        pass

    def abort(self, request: int) -> None:
        """A batch goes on with the request's row while any of its others is wanted."""
        self._reported.pop(request, None)
        for line in self._lines.values():
            line.waiting = deque(job for job in line.waiting if job.id != request)
            if line.batch and not self._wanted(line.batch):
                self._stop(line)

    def deadline(self) -> float | None:
        return 0.0 if self._next() else None

    def launch(self) -> int:
        if (line := self._next()) is None:
            return 0
        if line.batch is None:
            jobs = [
                line.waiting.popleft()
                for _ in range(min(len(line.waiting), line.batch_size.size, self._room()))
            ]
            line.batch = _Batch(jobs, self._model.run(jobs))
        batch = line.batch
        self._enqueuing = _Step(line, batch, time.monotonic(), self._submit(lambda: self._advance(batch)))
        self._steps += 1
        return len(batch.jobs)

    def collect(self) -> bool:
        if (step := self._enqueuing) and step.future.done():
            self._enqueuing = None
            self._in_flight.append(step)
            if not isinstance(step.future.result()[0], Progress) and step.line.batch is step.batch:
                step.line.batch = None
        while self._in_flight and self._in_flight[0].future.result()[1].ready():
            step, now = self._in_flight.popleft(), time.monotonic()
            self._last_seconds, self._last_end = now - max(step.launched, self._last_end), now
            step.line.served += self._last_seconds
            self._report(step.line, self._wanted(step.batch), step.batch, step.future.result()[0])
        if is_busy := bool(self._in_flight or self._enqueuing):
            busy = {step.line for step in (*self._in_flight, self._enqueuing) if step}
        self._lines = {
            key: line
            for key, line in self._lines.items()
            if line.waiting or line.batch or (is_busy and line in busy)
        }
        return is_busy

    def reset_cache(self) -> None:
        """Batches start again, so that they hold no memory in a sleep, and no image mixes two weights."""
        for line in self._lines.values():
            if line.batch:
                self._requeue(line, self._wanted(line.batch))
                self._stop(line)
        self._submit(lambda: None).result()

    def usage(self) -> Usage:
        slots = self._max_num_seqs - self._room()
        return Usage(requests=len(self._reported), slots=slots, steps=self._steps, preemptions=self._restarts)

    def _submit(self, work: Callable[[], T]) -> Future[T]:
        def on_thread() -> T:
            with torch.inference_mode(), self._device.stream():
                return work()

        return self._thread.submit(on_thread)

    def _advance(self, batch: _Batch) -> tuple[Progress | Results | Exception, Download]:
        """On the thread. The download is ready once the device has ended the step."""
        outcome: Progress | Results | Exception
        try:
            outcome = next(batch.steps)
        except StopIteration as end:
            outcome = end.value
        except torch.OutOfMemoryError:  # Not kept, since its traceback holds the batch's tensors.
            outcome = StageError(
                "the device is out of memory. Ask for fewer or smaller images or frames, or start with "
                "vae_use_tiling"
            )
        except Exception as error:
            if is_device_fault(error):
                raise
            outcome = error
        return outcome, self._device.download(self._mark)

    def _report(
        self, line: _Line, jobs: list[Job], batch: _Batch, outcome: Progress | Results | Exception
    ) -> None:
        if isinstance(outcome, Progress):
            for job in jobs:
                # Never waited for, so that a slow reader holds up none of its batch.
                if outcome.step > self._reported[job.id] and job.credit > 0:
                    self._reported[job.id] = outcome.step
                    job.output(outcome)
        elif isinstance(outcome, Exception) and len(batch.jobs) > 1:
            line.batch_size.missed(len(batch.jobs))  # Halves it, until the cause is alone.
            self._requeue(line, jobs)
        else:
            line.batch_size.fitted()
            results = [outcome] if isinstance(outcome, Exception) else outcome()
            for job, result in zip(batch.jobs, results, strict=True):
                if self._reported.pop(job.id, None) is None:
                    continue
                if isinstance(result, Exception):
                    job.fail(result)
                else:
                    for chunk in result:
                        job.output(chunk)
                    job.finish("stop")

    def _next(self) -> _Line | None:
        if self._enqueuing or len(self._in_flight) > (self._last_seconds < SHORT_STEP_SECONDS):
            return None
        has_room = self._room() > 0
        ready = (line for line in self._lines.values() if line.batch or (line.waiting and has_room))
        # Of equals the newest, which has had no step yet.
        return min(reversed([*ready]), key=lambda line: (line.priority, line.served), default=None)

    def _room(self) -> int:
        return self._max_num_seqs - sum(len(line.batch.jobs) for line in self._lines.values() if line.batch)

    def _wanted(self, batch: _Batch) -> list[Job]:
        return [job for job in batch.jobs if job.id in self._reported]

    def _requeue(self, line: _Line, jobs: list[Job]) -> None:
        self._restarts += len(jobs)
        line.waiting.extendleft(reversed(jobs))

    def _stop(self, line: _Line) -> None:
        assert line.batch
        self._submit(line.batch.steps.close)
        line.batch = None
