"""Pauses and sleeps, with requests in flight, keepers that fail and workers that die."""

import asyncio
import os
import signal

import pytest

from omni_core import EngineDeadError, InvalidRequestError, UnavailableError, WorkerDiedError
from omni_core.request import Plan
from testing.harness.inspection import first_pids
from testing.toys.toy_engine import (
    COUNTER,
    FIRST,
    LONG,
    SINGER,
    begun,
    errors,
    heard,
    in_loop,
    is_idle,
    kill,
    restarts,
    states,
    until,
    weights,
)
from testing.toys.toy_engine import start as start
from testing.toys.toy_family import WIDTH, plan, trip


def steps(engine):
    return [usage.steps for usage in engine.usage().values()]


def counting_only(count):
    return Plan(legs=plan(count).legs[:1])


@pytest.mark.parametrize("level", ["pause", 0, 1, 2])
@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
@in_loop
async def test_each_mode_does_the_same_to_a_request_in_flight_at_every_level(start, mode, level):
    engine = start()
    life, stream = engine.lifecycle, await begun(engine)
    call = (life.pause, mode, True) if level == "pause" else (life.sleep, level, mode)
    stopping = asyncio.create_task(asyncio.to_thread(*call))
    if mode == "wait":
        assert not (await asyncio.wait([stopping], timeout=0.2))[0]
    else:
        await stopping
    reading = asyncio.create_task(heard(stream))
    await stopping
    assert (life.is_paused, life.is_sleeping) == (level == "pause", level != "pause")
    assert states(engine) == ["paused" if level == "pause" else "asleep"] * 2 and engine.health().serving

    before, late = steps(engine), None
    if level in (1, 2):
        with pytest.raises(UnavailableError, match=r"asleep.*wake_up"):
            engine.submit(plan(1))
    else:
        late = engine.submit(plan(2))
    await asyncio.sleep(0.1)
    assert steps(engine) == before and is_idle(engine) == stream.ended == (mode != "keep")

    life.resume() if level == "pause" else life.wake()
    chunks = await reading
    assert set(chunks) == {FIRST} and (len(chunks) < LONG) == stream.aborted == (mode == "abort")
    assert late is None or await heard(late) == [FIRST] * 2
    assert await weights(engine) == FIRST and states(engine) == ["ready"] * 2


@pytest.mark.parametrize("process", [False, True], ids=["one worker", "a worker per stage"])
@in_loop
async def test_a_pause_of_one_stage_holds_only_the_requests_that_need_it(start, process):
    engine = start(process)
    kept = await begun(engine)
    engine.lifecycle.pause("keep", True, SINGER)
    assert states(engine) == ["ready", "paused"]
    late, sung = engine.submit(plan(2)), steps(engine)[1]
    ((_, finished),) = [item async for item in engine.submit(counting_only(5))]
    assert finished.reason == "stop" and steps(engine)[1] == sung and not late.route
    engine.lifecycle.resume(COUNTER)
    assert engine.lifecycle.is_paused
    engine.lifecycle.resume(SINGER)
    assert (await heard(kept), await heard(late)) == ([FIRST] * LONG, [FIRST] * 2)

    kept, other = await begun(engine), engine.submit(counting_only(2000))
    engine.lifecycle.pause("abort", False, SINGER)
    assert len([item async for item in other]) == 1 and kept.aborted and not other.aborted


@in_loop
async def test_an_abort_reaches_the_requests_that_arrived_before_it_and_need_its_stages(start):
    engine = start()
    before = [engine.open(), engine.open()]
    engine.lifecycle.pause("abort", False, SINGER)
    engine.lifecycle.resume()
    asked = [(plan(2), before[0]), (counting_only(2), before[1]), (plan(2), engine.open())]
    streams = [request.submit([one])[0] for one, request in asked]
    assert [await heard(stream) for stream in streams] == [[], [], [FIRST] * 2]
    assert [stream.aborted for stream in streams] == [True, False, False]


@in_loop
async def test_a_sleep_does_not_wait_for_requests_that_a_pause_holds_up(start):
    engine = start(max_num_requests=1)
    kept = await begun(engine)
    engine.lifecycle.pause("keep", False, SINGER)
    behind = engine.submit(counting_only(1))
    await asyncio.to_thread(engine.lifecycle.sleep, 1, "wait")
    engine.lifecycle.wake()
    assert states(engine) == ["ready", "paused"]
    engine.lifecycle.resume()
    assert await heard(kept) == [FIRST] * LONG and len([item async for item in behind]) == 1


@pytest.mark.parametrize("process", [False, True], ids=["one worker", "a worker per stage"])
@in_loop
async def test_repeated_and_partial_sleeps_and_wakes(start, process):
    engine = start(process)
    life = engine.lifecycle

    async def refused(tags):
        assert life.is_sleeping
        with pytest.raises(UnavailableError, match=rf"asleep \({tags}\)"):
            await weights(engine)

    assert life.wake() is None
    assert [outcome.freed_bytes for outcome in life.sleep(2, "abort")] == [4 * WIDTH, 8 * WIDTH]
    for level in (2, 1, 0):
        assert not any(outcome.freed_bytes or outcome.error for outcome in life.sleep(level, "abort"))
    await refused("kv_cache, weights")
    life.wake(["weights"])
    assert life.wake(["weights"]) is None
    await refused("kv_cache")
    life.wake(None, COUNTER)
    assert states(engine) == ["ready", "asleep"]
    await refused("kv_cache")
    life.wake(["kv_cache"])
    assert life.wake() is None and not life.is_sleeping and await weights(engine) == FIRST

    assert [outcome.stage for outcome in life.sleep(2, "abort", SINGER)] == ["singer"]
    life.wake(["kv_cache"])
    await refused("weights")
    life.wake()
    assert await weights(engine) == FIRST


@pytest.mark.parametrize("fault", ["raise", "exit", "cuda"])
@pytest.mark.parametrize("call", ["sleep", "wake", "commit"])
@in_loop
async def test_a_failure_part_way_leaves_the_stage_asleep_until_the_next_wake(start, call, fault):
    engine = start()
    life = engine.lifecycle
    trip(engine.model, "singer", call, fault)
    outcomes = life.sleep(2, "abort")
    if call != "sleep":
        outcomes = life.wake()
    assert list(errors(outcomes)) == ["singer"] and life.is_sleeping
    assert states(engine)[1] == ("asleep" if fault == "raise" else "restarting")
    with pytest.raises(UnavailableError, match="asleep"):
        await weights(engine)
    assert not errors(life.wake())
    assert await weights(engine) == FIRST and restarts(engine) == [0, fault != "raise"]


@in_loop
async def test_a_worker_that_does_not_acknowledge_is_killed(start):
    engine = start()
    engine.lifecycle._timeout = 2
    trip(engine.model, "singer", "sleep", "hang")
    assert "did not acknowledge 'sleep' within 2 s" in errors(engine.lifecycle.sleep(1, "abort"))["singer"]
    engine.lifecycle._timeout = 300
    assert not errors(engine.lifecycle.wake()) and await weights(engine) == FIRST


@in_loop
async def test_a_refused_sleep_changes_nothing(start):
    engine = start()
    life, stream = engine.lifecycle, await begun(engine)
    placed = engine._supervisor.workers[1].loaded.stages["singer"]
    placed.device = "cuda:0"
    with pytest.raises(InvalidRequestError, match="enable_sleep_mode"):
        life.sleep(1, "abort")
    placed.device = "cpu"
    assert await heard(stream) == [FIRST] * LONG

    life.sleep(0, "abort", COUNTER)
    trip(engine.model, "singer", "sleep", "refuse")
    with pytest.raises(InvalidRequestError, match="a sour note"):
        life.sleep(2, "abort")
    assert states(engine) == ["asleep", "ready"]
    waiting = engine.submit(plan(2))
    life.wake(["scheduling"])
    assert await heard(waiting) == [FIRST] * 2


@in_loop
async def test_a_worker_that_dies_asleep_takes_no_memory_until_the_wake(start):
    engine = start()
    kept = await begun(engine)
    engine.lifecycle.sleep(1, "keep")
    await kill(engine, "counter")
    with pytest.raises(WorkerDiedError):
        await heard(kept)
    await asyncio.sleep(0.5)
    assert restarts(engine) == [0, 0] and not engine.health().serving
    assert not errors(engine.lifecycle.wake())
    assert states(engine) == ["ready"] * 2 and restarts(engine) == [1, 0] and await weights(engine) == FIRST


@in_loop
async def test_a_worker_that_dies_paused_comes_back_paused(start):
    engine = start()
    os.kill(first_pids(engine)["singer"], signal.SIGSTOP)
    stream = engine.submit(plan(3))
    pausing = asyncio.create_task(asyncio.to_thread(engine.lifecycle.pause, "keep", False))
    await until(lambda: engine.lifecycle.is_paused)
    await kill(engine, "singer")
    await pausing
    await until(lambda: states(engine) == ["paused"] * 2)
    assert steps(engine)[1] == 0 and not stream.items
    engine.lifecycle.resume()
    assert await heard(stream) == [FIRST] * 3


@in_loop
async def test_closing_ends_a_call_that_waits(start):
    engine = start()
    await begun(engine)
    sleeping = asyncio.create_task(asyncio.to_thread(engine.lifecycle.sleep, 1, "wait"))
    await asyncio.sleep(0.1)
    engine.close()
    with pytest.raises(EngineDeadError, match="closed"):
        await sleeping
