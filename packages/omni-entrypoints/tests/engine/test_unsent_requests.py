"""Requests that a front has accepted, and no worker has yet, when a pause or a sleep begins."""

import asyncio
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from omni_entrypoints import AsyncOmni
from omni_entrypoints.telemetry.observer import RequestObserver
from testing.harness.inspection import open_requests
from testing.harness.serving import until
from testing.toys import toy_family
from testing.toys.toy_engine import in_loop

ENDLESS = 50_000
ABORTS = {
    "sleep": lambda engine: engine.sleep(1),
    "sleep of a stage": lambda engine: engine.sleep([1], 1),
    "level 0": lambda engine: engine.sleep(0),
    "level 0 of a stage": lambda engine: engine.sleep([1], 0),
    "pause": lambda engine: engine.pause_generation(),
    "pause of a stage": lambda engine: engine.pause_generation(stage_ids=[0]),
}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with AsyncOmni(toy_family.install(tmp_path_factory.mktemp("model")), max_num_requests=3) as engine:
        yield engine


@pytest.fixture
def engine(running):
    yield running
    asyncio.run(running.wake_up())
    asyncio.run(running.resume_generation())


async def endings(engine, chunks, n=1):
    async with asyncio.timeout(20):
        outputs = [output async for output in engine.generate({"prompt": str(chunks), "n": n})]
    return [one.finish_reason for one in outputs[-1].outputs]


async def ask(engine, *request):
    """Returns once the engine has accepted the request."""
    task = asyncio.create_task(endings(engine, *request))
    await asyncio.sleep(0)
    return task


def after(monkeypatch, owner, name, then):
    call = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (call(*arguments), then())[0])


@pytest.mark.parametrize("how", ABORTS)
@in_loop
async def test_an_abort_ends_a_request_whose_plan_is_ready_just_after_it(engine, monkeypatch, how):
    orchestrator, planning, aborted = engine._engine.orchestrator, threading.Event(), threading.Event()
    after(monkeypatch, orchestrator, "plan", lambda: (planning.set(), aborted.wait(20)))
    late = await ask(engine, ENDLESS)
    [request] = open_requests(engine).values()
    await asyncio.to_thread(planning.wait, 20)

    def let_it_in():
        aborted.set()
        until(lambda: request.streams or late.done())

    after(monkeypatch, orchestrator._supervisor.requests, "abort_all", let_it_in)
    await ABORTS[how](engine)
    assert await late == ["abort"]


@pytest.mark.parametrize("how", ABORTS)
@in_loop
async def test_an_abort_between_two_samples_ends_both(engine, monkeypatch, how):
    with ThreadPoolExecutor(1) as other_loop:
        aborts = [lambda: other_loop.submit(asyncio.run, ABORTS[how](engine)).result(20), lambda: None]
        after(monkeypatch, RequestObserver, "submitted", lambda: aborts.pop(0)())
        assert await endings(engine, ENDLESS, n=2) == ["abort"] * 2


@in_loop
async def test_a_sleep_that_waits_waits_for_requests_that_have_no_plan_yet(engine, monkeypatch):
    after(monkeypatch, engine._engine.orchestrator, "plan", lambda: time.sleep(0.1))
    batch = [await ask(engine, 2) for _ in range(7)]
    await engine.sleep(1, "wait")
    assert await asyncio.gather(*batch) == [["stop"]] * 7


@in_loop
async def test_a_sleep_does_not_wait_for_requests_that_a_pause_keeps_out(engine):
    await engine.pause_generation()
    batch = [await ask(engine, 2) for _ in range(7)]
    await asyncio.wait_for(engine.sleep(1, "wait"), 20)
    await engine.wake_up()
    await engine.resume_generation()
    assert await asyncio.gather(*batch) == [["stop"]] * 7


def test_a_sleep_gives_up_on_a_request_whose_loop_stands_still(tmp_path):
    with AsyncOmni(toy_family.install(tmp_path), stall_timeout=0.3) as engine, asyncio.Runner() as stopped:
        unsent = stopped.run(ask(engine, 2))
        asyncio.run(asyncio.wait_for(engine.sleep(1, "wait"), 20))
        asyncio.run(engine.wake_up())
        assert stopped.get_loop().run_until_complete(unsent) == ["stop"]


@pytest.mark.parametrize("seed", range(3))
@in_loop
async def test_no_request_outlasts_a_call_that_should_end_it(engine, monkeypatch, seed):
    """The delays widen the gaps between the steps of a request, and between those of the call."""
    rng, streams = random.Random(seed), engine._engine.orchestrator._supervisor.requests
    for owner, name in ((engine._engine.orchestrator, "plan"), (streams, "abort_all"), (streams, "set_gate")):
        after(monkeypatch, owner, name, lambda: time.sleep(rng.choice([0, 0.002, 0.01])))
    for how in rng.sample([*ABORTS, "wait", "wait"], 8):
        sizes = [rng.randint(1, 3) for _ in range(rng.randint(1, 9))]
        batch = [await ask(engine, 3 if how == "wait" else ENDLESS, n) for n in sizes]
        await asyncio.sleep(rng.choice([0, 0.003, 0.02]))
        await (engine.sleep(1, "wait") if how == "wait" else ABORTS[how](engine))
        assert await asyncio.gather(*batch) == [["stop" if how == "wait" else "abort"] * n for n in sizes]
        await engine.wake_up()
        await engine.resume_generation()
        assert await endings(engine, 1) == ["stop"]
