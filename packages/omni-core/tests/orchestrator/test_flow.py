"""Requests through real workers: order, credits, aborts, failures and stalls."""

import asyncio
import time

import numpy as np
import pytest

from omni_core import ConfigError, Deployment, ListenerStalledError, StageError, StageOptions
from omni_core.orchestrator import Orchestrator
from omni_core.outputs import Audio, Finished
from omni_core.stage import EDGE_WINDOW, OUTPUT_WINDOW
from testing.harness.inspection import first_pids
from testing.toys import toy_family

STALL_TIMEOUT = 3


@pytest.fixture(scope="module", params=[False, True], ids=["one worker", "a worker per stage"])
def engine(request, tmp_path_factory):
    deployment = Deployment(defaults=StageOptions(process=request.param), stall_timeout=STALL_TIMEOUT)
    with Orchestrator(toy_family.install(tmp_path_factory.mktemp("toy")), deployment) as engine:
        assert len(set(first_pids(engine).values())) == 1 + request.param
        yield engine


async def heard(stream):
    return [int(item.samples[0]) async for _, item in stream if isinstance(item, Audio)]


async def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.02)


def is_idle(engine):
    return not any(usage.requests for usage in engine.usage().values())


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 120))


def test_chunks_arrive_in_order_past_every_window(engine):
    async def main():
        counts = [0, 1, 2 * EDGE_WINDOW + 3, 7]
        streams = [engine.submit(toy_family.plan(count)) for count in counts]
        assert await asyncio.gather(*map(heard, streams)) == [list(range(count)) for count in counts]
        assert is_idle(engine)

    run(main())


def test_large_chunks_cross_whole_and_every_stage_finishes_once(engine):
    async def main():
        items = [item async for item in engine.submit(toy_family.plan(3, size=300_000))]
        assert [stage for stage, item in items if isinstance(item, Finished)] in (
            ["counter", "singer"],
            ["singer", "counter"],
        )
        sound = np.stack([item.samples for _, item in items if isinstance(item, Audio)])
        assert np.array_equal(sound, np.arange(3.0)[:, None].repeat(300_000, 1))

    run(main())


def test_a_listener_that_stops_reading_stops_every_stage_and_is_dropped(engine):
    async def main():
        before = {name: usage.steps for name, usage in engine.usage().items()}
        stalled = engine.submit(toy_family.plan(100_000))
        assert await heard(engine.submit(toy_family.plan(5))) == list(range(5))
        await until(lambda: is_idle(engine))
        steps = {name: usage.steps - before[name] - 5 for name, usage in engine.usage().items()}
        assert steps["singer"] == OUTPUT_WINDOW["audio"]
        assert steps["counter"] <= EDGE_WINDOW + OUTPUT_WINDOW["audio"]
        with pytest.raises(ListenerStalledError, match="stall_timeout"):
            await heard(stalled)

    run(main())


def test_a_pause_stops_the_work_and_the_stall_clock(engine):
    async def main():
        stream = engine.submit(toy_family.plan(20))
        await until(lambda: len(stream.items) >= OUTPUT_WINDOW["audio"])
        engine.lifecycle.pause("keep", clear_cache=False)
        try:
            late = engine.submit(toy_family.plan(2))
            await asyncio.sleep(STALL_TIMEOUT + 1)
            assert not late.items
        finally:
            engine.lifecycle.resume()
        assert await heard(stream) == list(range(20))
        assert await heard(late) == [0, 1]

    run(main())


def test_an_abort_reaches_every_stage(engine):
    async def main():
        streams = [engine.submit(toy_family.plan(10_000)) for _ in range(6)]
        for stream in streams[:3]:
            await anext(stream)
        for stream in streams:
            stream.abort()
            stream.abort()
        assert await asyncio.gather(*map(heard, streams)) == [[]] * 6
        assert all(stream.aborted for stream in streams)
        assert is_idle(engine)

    run(main())


def test_a_failure_names_the_stage_and_costs_one_request(engine):
    async def main():
        streams = [engine.submit(toy_family.plan(600, fail_at=at)) for at in (-1, 4, -1)]
        first, error, last = await asyncio.gather(*map(heard, streams), return_exceptions=True)
        assert first == last == list(range(600))
        assert isinstance(error, StageError) and "'singer'" in str(error) and "a sour note" in str(error)
        assert is_idle(engine)

    run(main())


def test_profiles_are_written_by_every_worker(engine, tmp_path):
    with pytest.raises(ConfigError, match="Start one first"):
        engine.stop_profile()
    engine.start_profile(str(tmp_path / "trace"))
    paths = engine.stop_profile()
    assert len(paths) == len(set(first_pids(engine).values()))
    assert sorted(map(str, tmp_path.iterdir())) == paths
    engine.start_profile(str(tmp_path / "trace"), ["singer"])
    assert engine.stop_profile() == paths[-1:]
