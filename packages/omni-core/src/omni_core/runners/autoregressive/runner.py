"""Makes a stage of an autoregressive model. Step n+1 is launched before step n is collected."""

import math
import random
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from omni_core.device import Download
from omni_core.errors import ConfigError, StageError
from omni_core.outputs import FinishReason, Logprobs
from omni_core.planner import BLOCK_SIZE, Grant, Need
from omni_core.runners.autoregressive.model import AutoregressiveModel
from omni_core.runners.autoregressive.scheduler import Scheduler
from omni_core.runners.autoregressive.script import Script
from omni_core.runners.autoregressive.sequence import Sequence
from omni_core.runners.autoregressive.step import Launched, Step
from omni_core.stage import Job, StageContext, Usage

__all__ = ["AutoregressiveRunner"]

STEPS_IN_FLIGHT = 2


class AutoregressiveRunner:
    def __init__(
        self, context: StageContext, load: Callable[[], AutoregressiveModel], script: Callable[[Job], Script]
    ) -> None:
        self._options, self._device, self._load, self._script = context.options, context.device, load, script
        self._seeds = random.Random(context.options.seed)
        self._sequences: dict[int, Sequence] = {}
        self._in_flight: deque[tuple[Launched, Download]] = deque()
        self._steps = 0

    def load(self) -> Need:
        with self._device.stream():
            self.model = self._load()
            max_model_len = self._choose_limits()
            self.step = Step(self.model, self._device, self._slots, self._max_tokens, max_model_len)
            working = self.step.measure()
        shape, allocated = self.model.shape, self._device.memory.allocated
        token_bytes = (
            shape.layers * 2 * shape.kv_heads * shape.head_dim + shape.state_width
        ) * self._device.dtype.itemsize
        return Need(
            weights=allocated["weights"],
            working=working,
            slots=allocated["state"] + allocated["kv_cache"],
            block_bytes=token_bytes * BLOCK_SIZE,
            max_model_len=max_model_len,
            max_num_seqs=self._slots,
            may_shrink=self._options.max_model_len is None,
            cache_bytes=self._options.kv_cache_memory_bytes,
        )

    def start(self, grant: Grant) -> None:
        self._max_model_len = grant.max_model_len
        chunked, caching = self._options.enable_chunked_prefill, self._options.enable_prefix_caching
        self._scheduler = Scheduler(grant.blocks, self._slots, self._max_tokens, chunked, caching)
        with self._device.stream():
            self.step.start(grant.blocks)

    def add(self, job: Job) -> None:
        seed = self._seeds.getrandbits(63) if job.sampling.seed is None else job.sampling.seed
        sequence = Sequence(
            self._script(job), self.model.shape, self._max_model_len, seed, gives_processed=True
        )
        sequence.pull()
        self._sequences[job.id] = sequence
        self._scheduler.add(sequence)

    def feed(self, request: int, payload: Any) -> None:
        self._sequences[request].script.receive(payload)
        self._sequences[request].pull()

    def end(self, request: int, reason: FinishReason) -> None:
        if self._sequences[request].close(reason):
            self.abort(request)

    def abort(self, request: int) -> None:
        if sequence := self._sequences.pop(request, None):
            self._scheduler.remove(sequence)

    def deadline(self) -> float | None:
        return self._scheduler.deadline() if len(self._in_flight) < STEPS_IN_FLIGHT else None

    def launch(self) -> int:
        batch = self._scheduler.schedule()
        try:
            with self._device.stream():
                launched = self.step.launch(batch)
        except torch.OutOfMemoryError:
            if error := self._scheduler.retreat(batch):
                self.abort(batch[0].sequence.job.id)
                batch[0].sequence.job.fail(error)
            return 0
        self._scheduler.advance(batch)
        self._steps += 1
        if launched.last:
            self._in_flight.append((launched, launched.last))
        for sequence in launched.sequences:
            self._guarded(Sequence.pull, sequence)
        return len(batch)

    def collect(self) -> bool:
        while self._in_flight and self._in_flight[0][1].ready():
            launched, _ = self._in_flight.popleft()
            if launched.states:
                states = launched.states.array()
                for sequence, span in launched.readers:
                    self._guarded(lambda one, rows: one.script.states(rows), sequence, states[span])
            if launched.samples:
                logprobs: dict[Sequence, list[float]] = {}
                for asking, download in launched.logprobs:
                    logprobs.update(zip(asking, download.array().tolist(), strict=True))
                for sequence, row in zip(launched.sequences, launched.samples.array(), strict=True):
                    self._guarded(self._report, sequence, row, logprobs.get(sequence))
        return bool(self._in_flight)

    def reset_cache(self) -> None:
        self._scheduler.reset()

    def usage(self) -> Usage:
        scheduler = self._scheduler
        return Usage(
            requests=len(self._sequences),
            slots=len(scheduler.running),
            blocks=scheduler.pool.count - scheduler.pool.free,
            steps=self._steps,
            preemptions=scheduler.preemptions,
            cache_hits=scheduler.cache_hits,
        )

    def _choose_limits(self) -> int:
        options, shape = self._options, self.model.shape
        max_model_len = options.max_model_len or min(shape.default_max_model_len, shape.max_positions)
        if max_model_len > shape.max_positions:
            raise ConfigError(
                f"max_model_len={max_model_len} is past the model's {shape.max_positions}. Lower it."
            )
        slots, tokens = (128, 1024) if self._device.is_gpu else (16, 256)
        self._slots = options.max_num_seqs or min(slots, options.max_num_batched_tokens or slots)
        least = self._slots + (0 if options.enable_chunked_prefill else max_model_len)
        self._max_tokens = options.max_num_batched_tokens or max(tokens, least)
        if self._max_tokens < least:
            raise ConfigError(
                f"max_num_batched_tokens must be at least {least}: max_num_seqs, plus max_model_len if "
                f"chunked prefill is off. Got {self._max_tokens}."
            )
        return max_model_len

    def _report(self, sequence: Sequence, row: np.ndarray, logprobs: list[float] | None) -> None:
        if row[-1]:
            raise StageError("the model's logits are not finite")
        sequence.in_flight -= 1
        asked = None
        if logprobs:
            books = self.model.shape.codebooks
            middle = (books + len(logprobs)) // 2
            best = zip(logprobs[middle:], logprobs[books:middle], strict=True)
            top = [(int(id_), value) for id_, value in best if value > -math.inf]
            asked = Logprobs(logprobs[0], top[: sequence.job.sampling.logprobs], logprobs[1:books])
        if sequence.accept(row[:-1], asked):
            self.abort(sequence.job.id)

    def _guarded(self, call: Callable[..., None], sequence: Sequence, *arguments: Any) -> None:
        """Call into one request's script, whose exception is that request's alone."""
        if sequence.job.id not in self._sequences:
            return  # It has ended, and ran one step too many.
        try:
            call(sequence, *arguments)
        except Exception as error:
            self.abort(sequence.job.id)
            sequence.job.fail(error)
