"""Decides which requests run in a step, and who gives way when slots or blocks run out.

Requests rank by priority, then age. One may take what a blocked or lower-ranked request holds, so the
first unblocked request always runs: the cache is never smaller than one longest request.

A prefill-only request takes only what nobody else wants, and is dropped rather than preempted.
"""

import math
import time
from bisect import bisect_left, insort
from operator import attrgetter
from typing import NamedTuple

from omni_core.device.budget import BLOCK_SIZE
from omni_core.errors import StageError
from omni_core.lora.turns import Turns
from omni_core.runners.autoregressive.blocks import BlockPool
from omni_core.runners.autoregressive.sequence import Sequence
from omni_core.runners.oom_backoff import OomBackoff

RANK = attrgetter("rank")
RECENT_SECONDS = 5.0
"""While other requests run, a prefill-only one evicts no block that was used this recently. In a cache that
turns over so fast, its own blocks would be gone before they are needed."""


class Work(NamedTuple):
    sequence: Sequence
    start: int
    rows: int
    samples: bool
    """Whether the rows reach the end of the input, so that the step draws a sample."""


class Scheduler:
    def __init__(
        self,
        blocks: int,
        slots: int,
        max_tokens: int,
        lone_tokens: int,
        chunked: bool,
        caching: bool,
        depth: int,
        turns: Turns | None = None,
    ) -> None:
        """A request that is alone may have `lone_tokens` rows in a step. At position `depth`, a row's
        attention takes about as long as all its matrix products."""
        self.pool = BlockPool(blocks)
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.prefills: list[Sequence] = []
        """The prefill-only sequences, oldest first, with or without a slot."""
        self.dropped: list[Sequence] = []
        """Prefill-only sequences that were given up, for the runner to finish."""
        self.preemptions = self.cache_hits = 0
        self._slots = list(range(slots))
        self._rows, self._chunked, self._caching = OomBackoff(max_tokens), chunked, caching
        self._lone_tokens, self._depth = lone_tokens, depth
        self._turns = turns

    @property
    def slots(self) -> int:
        """The slots in use."""
        return len(self.running) + sum(sequence.slot is not None for sequence in self.prefills)

    def add(self, sequence: Sequence) -> None:
        if sequence.job.prefill_only:
            self.prefills.append(sequence)
        else:
            insort(self.waiting, sequence, key=RANK)

    def remove(self, sequence: Sequence) -> None:
        """Free a sequence. Steps in flight may write to its blocks, but end before any that reuses them."""
        if sequence in self.prefills:
            self.prefills.remove(sequence)
        elif sequence.slot is not None:
            self.running.remove(sequence)
        if sequence.slot is None:
            at = bisect_left(self.waiting, sequence.rank, key=RANK)
            if self.waiting[at : at + 1] == [sequence]:
                del self.waiting[at]
            return
        self._publish(sequence)
        self._slots.append(sequence.slot)
        self.pool.release(sequence.blocks)
        sequence.slot, sequence.blocks, sequence.computed, sequence.published = None, [], 0, 0
        sequence.slot_ready = False

    def deadline(self) -> float | None:
        deadlines = [sequence.job.deadline for sequence in self.running if sequence.runnable]
        if self._slots or self.prefills or not deadlines:
            first = next((sequence for sequence in self.waiting if sequence.runnable), None)
            deadlines += [first.job.deadline] if first else []
        return min(deadlines, default=None)

    def schedule(self, prefills: bool) -> list[Work]:
        """The next step. With `prefills`, prefill-only sequences may fill one that holds no other prompt."""
        self._admit()
        rows = self._rows.size
        if len(self.running) == 1 and not (self.waiting or self.prefills) and rows == self._rows.most:
            rows = self._lone_tokens
        ready = self._with_turn([sequence for sequence in self.running if sequence.runnable])[:rows]
        spare = rows - len(ready)  # One row each, so that no prefill holds up a decode.
        whole = not self._chunked and rows >= self._rows.most
        long_spare = None if whole else self._long_share(ready, rows)
        work = []
        for sequence in ready:
            if sequence.slot is None:
                continue
            length = sequence.length
            pending = length - sequence.computed
            count = min(pending, 1 + spare)
            if long_spare is not None and pending * (weight := self._weight(sequence)) > rows:
                count = min(count, 1 + int(long_spare / weight))
                long_spare -= (count - 1) * weight
            if count < pending and whole:
                continue
            if length > len(sequence.blocks) * BLOCK_SIZE and not self._grow(sequence):
                self._preempt(sequence)
                continue
            spare -= count - 1
            work.append(Work(sequence, sequence.computed, count, count == pending))
        if prefills and self.prefills and spare == rows - len(ready):
            work += self._fill(spare / 2)
        return work

    def advance(self, batch: list[Work]) -> None:
        self._rows.fitted()
        for sequence, _, count, samples in batch:
            sequence.slot_ready = True
            sequence.computed += count
            sequence.in_flight += samples
            if sequence.launched == sequence.limit:
                self.remove(sequence)
            elif sequence.computed // BLOCK_SIZE > sequence.published:
                self._publish(sequence)

    def back_off(self, batch: list[Work]) -> StageError | None:
        """The batch ran out of memory part-way, so its slots must be set up again. Its blocks stay: giving
        them up would free no memory. Gives the error for a request that does not fit even alone."""
        self.preemptions += len(batch)
        for work in batch:
            work.sequence.slot_ready = False
        return self._rows.missed(sum(work.rows for work in batch))

    def reset(self) -> None:
        """Drop all KV blocks. Running sequences are preempted, and recompute their rows."""
        for sequence in [*self.running, *self.prefills]:
            self._preempt(sequence)
        self.pool.forget()  # Last, because leaving publishes.

    def _with_turn(self, runnable: list[Sequence]) -> list[Sequence]:
        """Those that have no adapter, or one that has a slot in this step."""
        if (turns := self._turns) is None:
            return runnable
        now, adapted = time.monotonic(), ((one.adapter, one.job) for one in runnable)
        turns.next_step(
            (key, (job.playing_until or math.inf) - now) for key, job in adapted if key is not None
        )
        return [one for one in runnable if one.adapter is None or one.adapter in turns.slots]

    def _weight(self, sequence: Sequence) -> float:
        """The time that its next row takes, against a row at the start of a prompt."""
        return 1 + sequence.computed / self._depth

    def _long_share(self, ready: list[Sequence], rows: int) -> float | None:
        """The weighted rows for prompts that take more than a step, if they must leave time for others: for a
        live stream's next token, or for a shorter prompt."""
        prompts = [sequence for sequence in ready if sequence.computed < sequence.prompt_rows]
        long = sum((one.length - one.computed) * self._weight(one) > rows for one in prompts)
        if long and (long < len(prompts) or any(one.job.paced and one.launched for one in ready)):
            return rows / 2
        return None

    def _fill(self, rows: float) -> list[Work]:
        """Up to this many weighted rows of prefill-only sequences."""
        work = []
        for sequence in list(self.prefills):
            if rows <= 0:
                break
            if self._turns and not self._turns.take_spare(sequence.adapter):
                continue
            if sequence.slot is None and not self._place_prefill(sequence):
                self._preempt(sequence)
                continue
            pending, weight = sequence.length - sequence.computed, self._weight(sequence)
            count = min(pending, max(1, int(rows / weight)))
            rows = rows - count * weight if count == pending else 0
            work.append(Work(sequence, sequence.computed, count, count == pending))
        return work

    def _admit(self) -> None:
        rows = 0
        while rows < self._rows.size:
            sequence = next((sequence for sequence in self.waiting if sequence.runnable), None)
            if sequence is None or not self._place(sequence):
                break
            rows += sequence.length - sequence.computed

    def _place(self, sequence: Sequence) -> bool:
        fits = self._slots and sequence.length <= self.pool.free * BLOCK_SIZE
        victims = [] if fits else self._victims(sequence)
        if not self._slots and not victims:
            return False
        cached = self.pool.share(sequence.hashes(sequence.reusable_rows)) if self._caching else []
        wanted = -(-sequence.length // BLOCK_SIZE) - len(cached)
        if wanted <= self.pool.free + sum(len(victim.blocks) for victim in victims):
            while victims and (wanted > self.pool.free or not self._slots):
                self._preempt(victims.pop())
        if wanted > self.pool.free or not self._slots:
            self.pool.release(cached)
            return False
        self.remove(sequence)
        insort(self.running, sequence, key=RANK)
        self._occupy(sequence, cached, wanted)
        self.cache_hits += sequence.computed
        return True

    def _place_prefill(self, sequence: Sequence) -> bool:
        if not (self._caching and self._chunked and self._slots):
            return False
        cached = self.pool.share(sequence.hashes(sequence.length - 1))
        wanted = -(-sequence.length // BLOCK_SIZE) - len(cached)
        # A few more rows cost the request that follows far less than they could cost those that run now.
        least, recent = (
            (self._rows.most // 16, RECENT_SECONDS) if self.running else (self._rows.most // 64, 0)
        )
        if sequence.length - len(cached) * BLOCK_SIZE <= least or not self.pool.can_spare(wanted, recent):
            self.pool.release(cached)
            return False
        self._occupy(sequence, cached, wanted)
        return True

    def _occupy(self, sequence: Sequence, cached: list[int], wanted: int) -> None:
        sequence.slot = self._slots.pop()
        sequence.blocks = cached + [self.pool.take() for _ in range(wanted)]
        sequence.published, sequence.computed = len(cached), len(cached) * BLOCK_SIZE

    def _grow(self, sequence: Sequence) -> bool:
        """Give it one more block, if one can be had."""
        while not self.pool.free:
            if not (victims := self._victims(sequence)):
                return False
            self._preempt(victims.pop())
        sequence.blocks.append(self.pool.take())
        return True

    def _victims(self, sequence: Sequence) -> list[Sequence]:
        """The sequences that may be preempted for `sequence`, to be popped from the end."""
        behind = [other for other in self.running if other.rank > sequence.rank and other.runnable]
        blocked = [other for other in self.running if not other.runnable]
        return behind + blocked + [other for other in self.prefills if other.slot is not None]

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        if sequence.job.prefill_only:
            self.dropped.append(sequence)
        else:
            self.preemptions += 1
            self.add(sequence)

    def _publish(self, sequence: Sequence) -> None:
        if self._caching:
            for digest in sequence.hashes(sequence.computed, skip=sequence.published):
                self.pool.publish(sequence.blocks[sequence.published], digest)
                sequence.published += 1
