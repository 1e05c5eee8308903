"""Makes a stage of an autoregressive model. Step n+1 is launched before step n is collected."""

import math
import random
import time
from collections import deque
from collections.abc import Callable
from itertools import compress
from typing import Any

import numpy as np
import torch

from omni_core.adapters import AdapterManager
from omni_core.device.budget import BLOCK_SIZE, CRAMPED_BATCH, MemoryBudget, MemoryDemand
from omni_core.device.device import Download
from omni_core.errors import ConfigError, StageError
from omni_core.lora.manager import LoraManager
from omni_core.outputs import FinishReason, Logprobs
from omni_core.runners.autoregressive.handler import RequestHandler
from omni_core.runners.autoregressive.masking import HeldStep, Masking, dead_end
from omni_core.runners.autoregressive.masks import Grammars
from omni_core.runners.autoregressive.model import AutoregressiveModel
from omni_core.runners.autoregressive.overlap import Overlap
from omni_core.runners.autoregressive.prompt_logprobs import Scores
from omni_core.runners.autoregressive.scheduler import Scheduler, Work
from omni_core.runners.autoregressive.sequence import Sequence
from omni_core.runners.autoregressive.states import States
from omni_core.runners.autoregressive.step import Launched, Step
from omni_core.stage import Job, StageContext, Usage

__all__ = ["AutoregressiveRunner"]

STEPS_IN_FLIGHT = 2
CROWDED = 96
LONE_PROMPT_ROWS = 4096
"""The default step of a mixture of experts for a long prompt that has the stage to itself, if memory allows.
Each step reads all experts, so fewer steps take less time."""
KEPT_STATE_BYTES = 64 << 20
"""The states of long prompts that stay on the device for the next stage, if memory allows."""
UNCHUNKED_CONTEXT = 8192
"""The longest default context without chunked prefill, where one step's activations grow with it."""


class AutoregressiveRunner:
    takes_device_tensors = True
    """See `Job.sends_on_device`."""

    def __init__(
        self,
        context: StageContext,
        load: Callable[[], AutoregressiveModel],
        handler: Callable[[Job], RequestHandler],
        grammars: Grammars | None = None,
    ) -> None:
        self._options, self._device, self._room = context.options, context.device, context.room
        self._load, self._handler = load, handler
        self._seeds = random.Random(context.options.seed)
        self._sequences: dict[int, Sequence] = {}
        self._promptless: set[int] = set()
        """The requests, other than prefill-only ones, that still wait for their prompts."""
        self._paced: set[int] = set()
        self._in_flight: deque[tuple[Launched, Download]] = deque()
        self._masking = Masking(grammars)
        self._held: HeldStep | None = None
        self._overlap = Overlap()
        self._steps = 0
        self._loras = LoraManager(self._device, self._options) if self._options.enable_lora else None
        self.adapter_manager: AdapterManager | None = self._loras

    def load(self) -> MemoryDemand:
        with self._device.stream():
            self.model = self._load()
            max_model_len = self._choose_limits()
            kept = KEPT_STATE_BYTES if self.model.shape.state_width and self._room.has_spare else 0
            if self._loras and not self._loras.attach(self.model, self._lone_tokens):
                self._loras = self.adapter_manager = None
            sizes = self._slots, self._lone_tokens, max_model_len, kept
            self.step = Step(self.model, self._device, *sizes, self._loras)
            working = self.step.measure()
        shape, allocated = self.model.shape, self._device.memory.allocated
        token_bytes = shape.layers * 2 * shape.kv_heads * shape.head_dim * self._device.cache_dtype.itemsize
        token_bytes += shape.state_width * self._device.dtype.itemsize
        return MemoryDemand(
            weights=allocated["weights"],
            working=working,
            slots=allocated["state"] + allocated["kv_cache"] + kept,
            block_bytes=token_bytes * BLOCK_SIZE,
            max_model_len=max_model_len,
            max_num_seqs=self._slots,
            may_shrink=self._options.max_model_len is None,
            cache_bytes=self._options.kv_cache_memory_bytes,
        )

    def start(self, budget: MemoryBudget) -> None:
        self._max_model_len = budget.max_model_len
        chunked, caching = self._options.enable_chunked_prefill, self._options.enable_prefix_caching
        shape = self.model.shape
        depth = 6 * shape.hidden**2 // (shape.heads * shape.head_dim)  # A layer has about 12 hidden² weights.
        turns = self._loras.turns if self._loras else None
        self._scheduler = Scheduler(
            budget.blocks, self._slots, self._max_tokens, self._lone_tokens, chunked, caching, depth, turns
        )
        with self._device.stream():
            self.step.start(budget.blocks)

    def add(self, job: Job) -> None:
        seed = self._seeds.getrandbits(63) if job.sampling.seed is None else job.sampling.seed
        handler = self._handler(job)
        sequence = Sequence(handler, self.model.shape, self._max_model_len, seed, gives_processed=True)
        sequence.adapter = self._loras.key_of(job) if self._loras else None
        sequence.pull()
        if sequence.mask:
            self._masking.add(sequence)
        self._sequences[job.id] = sequence
        if job.paced:
            self._paced.add(job.id)
        self._queue(sequence)

    def feed(self, request: int, payload: Any) -> None:
        sequence = self._sequences[request]
        sequence.handler.receive(payload)
        sequence.pull()
        self._queue(sequence)

    def end(self, request: int, reason: FinishReason) -> None:
        sequence = self._sequences[request]
        if sequence.close(reason):
            self.abort(request)
        else:
            self._queue(sequence)

    def abort(self, request: int) -> None:
        if sequence := self._sequences.pop(request, None):
            self._promptless.discard(request)
            self._paced.discard(request)
            self._masking.remove(request)
            self._scheduler.remove(sequence)

    def deadline(self) -> float | None:
        if self._held or (self._in_flight and not self._may_queue()):
            return None
        due, prefills = self._scheduler.deadline(), self._scheduler.prefills
        if due is None and prefills and not (self._in_flight or self._promptless):
            return prefills[0].job.deadline
        return due

    def launch(self) -> int:
        batch = self._scheduler.schedule(prefills=not self._promptless)
        self._finish_dropped()
        try:
            with self._device.stream():
                if self._masking.lacks_masks(batch):
                    self._held = HeldStep(batch, self.step.decode(batch), self.step.mark())
                    return len(batch)
                launched = self.step.launch(batch)
        except torch.OutOfMemoryError:
            self._back_off(batch)
            return 0
        self._advance(batch, launched)
        return len(batch)

    def collect(self) -> bool:
        while self._in_flight and self._in_flight[0][1].ready():
            launched, _ = self._in_flight.popleft()
            self._overlap.ended(time.monotonic())
            self._give_scores(launched.scores)
            self._give_states(launched.states)
            if launched.samples:
                self._give_samples(launched, launched.samples.array())
        if self._masking.sequences:
            for sequence, error in self._masking.poll():
                self._fail(sequence, error)
        if self._held:
            self._release(self._held)
        return bool(self._in_flight or self._held) or self._masking.is_busy

    @property
    def seconds_per_step(self) -> float:
        return self.model.shape.seconds_per_step

    def playing_until(self) -> float:
        """When the first of the paced streams that it is making will run dry."""
        jobs = (sequence.job for sequence in self._scheduler.running)
        return min((job.playing_until for job in jobs if job.paced and job.playing_until), default=math.inf)

    def is_sparse(self) -> bool:
        """Whether a step would leave out many requests, which wait for the next stage to catch up."""
        running = self._scheduler.running
        return 4 * sum(sequence.job.send_credit <= sequence.in_flight for sequence in running) > len(running)

    def reset_cache(self) -> None:
        self._scheduler.reset()
        if self._loras:
            self._loras.forget_slots()
        self._finish_dropped()
        for sequence in self._sequences.values():
            sequence.outdate_encodings()

    def usage(self) -> Usage:
        scheduler = self._scheduler
        return Usage(
            requests=len(self._sequences),
            slots=scheduler.slots,
            blocks=scheduler.pool.count - scheduler.pool.free,
            steps=self._steps,
            preemptions=scheduler.preemptions,
            cache_hits=scheduler.cache_hits,
        )

    def _choose_limits(self) -> int:
        options, shape = self._options, self.model.shape
        default = min(shape.default_max_model_len, shape.max_positions)
        if not options.enable_chunked_prefill:
            default = min(default, UNCHUNKED_CONTEXT)
        max_model_len = options.max_model_len or default
        if max_model_len > shape.max_positions:
            raise ConfigError(
                f"max_model_len={max_model_len} is past the model's {shape.max_positions}. Lower it."
            )
        slots, tokens = (128, 1024) if self._device.is_gpu else (16, 256)
        if self._room.is_cramped(self._device.memory.allocated["weights"]):
            slots = CRAMPED_BATCH
        self._slots = options.max_num_seqs or min(slots, options.max_num_batched_tokens or slots)
        least = self._slots + (0 if options.enable_chunked_prefill else max_model_len)
        self._max_tokens = options.max_num_batched_tokens or max(tokens, least)
        if self._max_tokens < least:
            raise ConfigError(
                f"max_num_batched_tokens must be at least {least}: max_num_seqs, plus max_model_len if "
                f"chunked prefill is off. Got {self._max_tokens}."
            )
        may_grow = shape.has_experts and self._room.has_spare and not options.max_num_batched_tokens
        self._lone_tokens = max(self._max_tokens, min(LONE_PROMPT_ROWS, max_model_len) * may_grow)
        return max_model_len

    def _release(self, held: HeldStep) -> None:
        """Launch a held step's sampler, once its masks have come or it can wait no longer."""
        if self._masking.lacks_masks(held.batch) and (self._in_flight or not self._masking.is_overdue(held)):
            return
        self._held = None
        is_open = [work.sequence.job.id in self._sequences for work in held.batch]
        batch = self._masking.leave_out_late(list(compress(held.batch, is_open)))
        try:
            with self._device.stream():
                launched = self.step.sample(batch, held.decoded._replace(picks=held.decoded.picks[is_open]))
        except torch.OutOfMemoryError:
            return self._back_off(batch)
        self._advance(batch, launched)

    def _advance(self, batch: list[Work], launched: Launched) -> None:
        self._scheduler.advance(batch)
        if launched.last:
            self._steps += 1
            self._in_flight.append((launched, launched.last))
            self._overlap.launched(sum(work.rows for work in batch), time.monotonic())
        for sequence in launched.sequences:
            try:
                sequence.pull()
            except Exception as error:
                self._fail(sequence, error)

    def _back_off(self, batch: list[Work]) -> None:
        if batch and (error := self._scheduler.back_off(batch)):
            self._fail(batch[0].sequence, error)

    def _may_queue(self) -> bool:
        """Whether to launch a step behind one in flight. A paced stream's prompt should not wait for both."""
        if len(self._in_flight) == STEPS_IN_FLIGHT or self._is_first_sample():
            return False
        if not self._paced:
            return True
        return self._paced.isdisjoint(self._promptless) and self._overlap.is_due(time.monotonic())

    def _is_first_sample(self) -> bool:
        """Whether a lone request's first sample is in flight. A second step would delay the next stage."""
        if len(self._sequences) != 1:
            return False
        [sequence] = self._sequences.values()
        return sequence.job.has_downstream and sequence.in_flight > 0 and not sequence.sampled

    def _queue(self, sequence: Sequence) -> None:
        """Schedule a sequence once it has a prompt. Until then, every step would have to skip it."""
        if sequence.prompt_rows and not sequence.queued:
            sequence.queued = True
            self._promptless.discard(sequence.job.id)
            self._scheduler.add(sequence)
        elif not (sequence.queued or sequence.job.prefill_only):
            self._promptless.add(sequence.job.id)

    def _finish_dropped(self) -> None:
        while self._scheduler.dropped:
            job = self._scheduler.dropped.pop().job
            self.abort(job.id)
            job.finish("stop")

    def _give_scores(self, scores: list[Scores]) -> None:
        for own in scores:
            if own.sequence.job.id in self._sequences:
                try:
                    own.deliver()
                except StageError as error:
                    self._fail(own.sequence, error)

    def _give_states(self, states: States) -> None:
        on_host = states.download.array(copy=False) if states.download else np.zeros(0)
        for sequence, own in states.readers:
            if sequence.job.id in self._sequences:
                try:
                    if isinstance(own, slice):
                        sequence.handler.states(on_host[own])
                    else:
                        sequence.handler.device_states(own)
                except Exception as error:
                    self._fail(sequence, error)

    def _give_samples(self, launched: Launched, samples: np.ndarray) -> None:
        logprobs = {
            sequence: _logprobs(row, self.model.shape.codebooks, sequence.job.sampling.logprobs or 0)
            for asking, download in launched.logprobs
            for sequence, row in zip(asking, download.array().tolist(), strict=True)
        }
        faults, is_crowded = samples[:, -1].tolist(), len(samples) >= CROWDED
        for sequence, codes, fault in zip(launched.sequences, samples[:, :-1], faults, strict=True):
            if sequence.job.id not in self._sequences:
                continue  # It has ended, and ran one step too many.
            sequence.in_flight -= 1
            sequence.handler.is_crowded = is_crowded
            try:
                if fault:
                    raise dead_end(sequence) or StageError("the model's logits are not finite")
                if sequence.accept(codes, logprobs.get(sequence)):
                    self.abort(sequence.job.id)
                elif sequence.mask:
                    self._masking.advance(sequence, codes.item(0))
            except Exception as error:
                self._fail(sequence, error)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        """Fail one request: an error in its handler affects no other."""
        self.abort(sequence.job.id)
        sequence.job.fail(error)


def _logprobs(row: list[float], codebooks: int, top: int) -> Logprobs:
    """Unpack a row of `Sampler.logprobs`."""
    middle = (codebooks + len(row)) // 2
    best = zip(row[middle:], row[codebooks:middle], strict=True)
    possible = [(int(id_), value) for id_, value in best if value > -math.inf]
    return Logprobs(row[0], possible[:top], row[1:codebooks])
