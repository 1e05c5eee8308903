"""Requests, aborts, pauses, sleeps, updates and kills in a seeded order, on real workers."""

import asyncio
import contextlib
import os
import random
import signal
from collections import Counter

import pytest

from omni_core import InvalidRequestError, OmniError, StageError, UnavailableError, WorkerDiedError
from omni_core.orchestrator.workers import handle
from omni_core.outputs import Audio, Finished
from testing.toys.toy_engine import (
    COUNTER,
    FIRST,
    LONG,
    SINGER,
    errors,
    in_loop,
    is_idle,
    states,
    until,
    weights,
)
from testing.toys.toy_engine import start as start
from testing.toys.toy_family import plan, save, tensors, trip, weights_in

SEEDS = int(os.environ.get("OMNI_TEST_SEEDS", 3))
LAYOUTS = [{"process": False}, {"shm_threshold_bytes": 0}, {"replicas": 2, "connector": "zmq"}]
MODES, PARTS = ["abort", "wait", "keep"], [None, None, COUNTER, SINGER]


class Machine:
    def __init__(self, engine, rng, folder):
        self.engine, self.life, self.rng, self.folder = engine, engine.lifecycle, rng, folder
        self.versions = {0: FIRST}
        self.streams, self.readers, self.timers = [], [], []
        self.value, self.is_torn, self.kills = 0, False, 0

    async def request(self):
        for _ in range(self.rng.randint(1, 4)):
            count = self.rng.choice([0, 1, 5, 30, 30, LONG // 3])
            fault = self.rng.choice([""] * 40 + ["raise", "raise", "exit"])
            asked = plan(count, fail_at=self.rng.choice([0, 3]) if fault else -1, fault=fault, cached=True)
            version = self.life.version
            with contextlib.suppress(UnavailableError):
                self.streams.append(stream := self.engine.submit(asked, self.rng.randrange(2)))
                reading = self.read(stream, count, version, fault, self.rng.choice([0, 0, 0.003]))
                self.readers.append(asyncio.create_task(reading))

    async def read(self, stream, count, oldest, fault, dawdle):
        """How the request ended, and each chunk with the versions that it may have come from."""
        chunks, spans, ends, error = [], [], [], None
        try:
            async for stage, item in stream:
                if isinstance(item, Audio):
                    chunks.append(item.samples)
                    spans.append(range(stream.first_weight_version, stream.weight_version + 1))
                    assert stream.first_weight_version >= oldest
                elif isinstance(item, Finished):
                    ends.append(stage)
                await asyncio.sleep(dawdle)
        except OmniError as caught:
            error = caught
        assert len(ends) == len(set(ends))
        if isinstance(error, StageError):
            assert "second death" in str(error) or (fault and "sour note" in str(error)), error
        elif isinstance(error, WorkerDiedError):
            assert chunks or ends or "too often" in str(error)
        elif error:
            assert type(error) is UnavailableError
        elif not stream.aborted:
            assert (len(chunks), sorted(ends)) == (count, ["counter", "singer"])
        ending = type(error).__name__ if error else "aborted" if stream.aborted else "whole"
        return ending, list(zip(weights_in(chunks), spans, strict=True))

    async def abort(self):
        for stream in self.rng.sample(self.streams[-8:], min(1, len(self.streams))):
            stream.abort()

    async def kill(self):
        """After a moment, so that it may land in the middle of the next call."""

        def strike(worker):
            if process := worker.process:
                self.kills += 1
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)

        worker = self.rng.choice(self.engine._supervisor.workers)
        self.timers.append(asyncio.get_running_loop().call_later(self.rng.expovariate(50), strike, worker))

    async def fault(self):
        call = self.rng.choice(["sleep", "wake", "begin", "write", "write_folder", "commit"])
        stage, fault = self.rng.choice(["counter", "singer"]), self.rng.choice(["raise", "exit"])
        trip(self.engine.model, stage, call, fault)

    async def pause(self):
        how = self.rng.choice(MODES), self.rng.random() < 0.5, self.rng.choice(PARTS)
        await asyncio.to_thread(self.life.pause, *how)

    async def resume(self):
        await asyncio.to_thread(self.life.resume, self.rng.choice(PARTS))

    async def sleep(self):
        how = self.rng.randrange(3), self.rng.choice(MODES), self.rng.choice(PARTS)
        await asyncio.to_thread(self.life.sleep, *how)

    async def wake(self):
        tags = self.rng.choice([None, None, None, ["weights"], ["kv_cache"]])
        await asyncio.to_thread(self.life.wake, tags, self.rng.choice(PARTS))

    async def update(self, kind=None):
        """After one that failed, a trainer sends everything. Others get their turn within a long one."""
        self.value += 1
        kind = kind or self.rng.choice(["folder", "abc"] + ([] if self.is_torn else ["a", "b", "ac"]))
        letters, before = "abc" if kind == "folder" else kind, self.versions[self.life.version]
        after = tuple(
            self.value if letter in letters else old for letter, old in zip("abc", before, strict=True)
        )
        sources = [tensors(**{letter: self.value}) for letter in letters]
        if kind == "folder":
            sources = [save(self.folder / str(self.value), *after)]
        version, is_long = (
            self.life.version,
            self.life.weights.status in ("open", "broken") or self.rng.random() < 0.5,
        )
        with contextlib.suppress(InvalidRequestError, UnavailableError):
            if is_long:
                await asyncio.to_thread(self.life.start_update)
                for source in sources:
                    await asyncio.to_thread(self.life.update, source)
                    await self.rng.choice([self.request] * 6 + [self.resume, self.kill, self.sleep])()
                outcomes = await asyncio.to_thread(self.life.finish_update, None)
            else:
                source = sources[0] if kind == "folder" else tensors(**dict.fromkeys(letters, self.value))
                outcomes = await asyncio.to_thread(self.life.update, source)
            assert self.life.version == version + (not errors(outcomes))
        self.is_torn = self.life.version == version
        if not self.is_torn:
            self.versions[self.life.version] = after

    async def recover(self):
        """What a careful user would do. Then every request must end."""
        for timer in self.timers:
            timer.cancel()
        while set(states(self.engine)) != {"ready"}:
            await asyncio.to_thread(self.life.wake)
            await asyncio.to_thread(self.life.resume)
            if {"updating", "needs_weights"} & set(states(self.engine)) or self.life.weights.status:
                await self.update("folder")
            await asyncio.sleep(0.02)
        await until(lambda: all(reader.done() for reader in self.readers))


@pytest.mark.parametrize("seed", range(SEEDS))
@in_loop
async def test_every_request_ends_once_with_the_output_of_the_version_it_reports(
    start, tmp_path, monkeypatch, seed
):
    monkeypatch.setattr(handle, "BACKOFF_SECONDS", (0,))
    rng = random.Random(seed)
    engine = start(max_restarts=1000, max_num_requests=rng.choice([4, 64]), **LAYOUTS[seed % 3])
    m = Machine(engine, rng, tmp_path)
    moves = {m.request: 12, m.abort: 2, m.kill: 2, m.fault: 1, m.update: 4, m.recover: 2}
    moves |= {m.pause: 2, m.resume: 3, m.sleep: 2, m.wake: 5}
    for move in rng.choices(list(moves), list(moves.values()), k=150):
        await move()
        await asyncio.sleep(rng.choice([0, 0, 0.002, 0.02]))
    await m.recover()

    results = await asyncio.gather(*m.readers)
    for _, chunks in results:
        for (a, b, c), span in chunks:
            # Only a request that was kept across an update has more than one to choose from.
            allowed = [m.versions[version] for version in span]
            assert a in {one[0] for one in allowed} and (b, c) in {one[1:] for one in allowed}
    endings = Counter(ending for ending, _ in results)
    print(dict(endings), m.kills, "kills,", len(m.versions), "versions")
    assert endings["whole"] and m.kills and len(m.versions) > 1
    await m.recover()
    assert await weights(engine) == m.versions[m.life.version]
    assert is_idle(engine) and not any(stream.items for stream in m.streams)
    assert not +engine._supervisor.requests._balancer.load
