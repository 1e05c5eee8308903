"""An engine of the toy family, and what tests of its lifecycle do to it."""

import asyncio
import contextlib
import functools
import os
import signal
import time

import numpy as np
import pytest

from omni_core import Deployment, StageOptions
from omni_core.orchestrator import Orchestrator
from omni_core.outputs import Audio
from omni_core.stage import EDGE_WINDOW
from testing.harness.inspection import first_pids
from testing.toys import toy_family

FIRST = (0, 0, 0)
"""The weights that it starts with."""
LONG = EDGE_WINDOW + 50
"""Chunks of a request that stays in both stages until it is read."""
COUNTER, SINGER = frozenset(["counter"]), frozenset(["singer"])


@pytest.fixture
def start(tmp_path):
    """Starts an engine, by default with a worker for each stage."""
    with contextlib.ExitStack() as stack:

        def start(process=True, replicas=1, toy=None, **settings):
            deployment = Deployment(defaults=StageOptions(process=process, num_replicas=replicas), **settings)
            model = toy_family.install(tmp_path / "model", **toy or {})
            return stack.enter_context(Orchestrator(model, deployment))

        yield start


def in_loop(test):
    @functools.wraps(test)
    def run(*arguments, **keywords):
        asyncio.run(asyncio.wait_for(test(*arguments, **keywords), 300))

    return run


async def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.01)


async def heard(stream):
    """The weights that made each chunk."""
    chunks = [item.samples async for _, item in stream if isinstance(item, Audio)]
    return toy_family.weights_in(np.array(chunks))


async def weights(engine):
    """Those that a new request gets, with every cache on."""
    first, *rest = await heard(engine.submit(toy_family.plan(3, cached=True)))
    assert rest == [first, first]
    return first


async def begun(engine, count=LONG):
    """A request that has begun to answer, with nothing read yet."""
    stream = engine.submit(toy_family.plan(count))
    await until(lambda: stream.items or stream.ended)
    return stream


def states(engine):
    return [stage.state for stage in engine.health().stages]


def restarts(engine):
    return [stage.restarts for stage in engine.health().stages]


def is_idle(engine):
    return not any(usage.requests for usage in engine.usage().values())


async def kill(engine, stage, how=signal.SIGKILL):
    """Returns once the engine has noticed."""

    def life():
        return next(
            (one.restarts, one.state == "restarting") for one in engine.health().stages if one.stage == stage
        )

    await until(lambda: not life()[1])
    before = life()
    os.kill(first_pids(engine)[stage], how)
    await until(lambda: life() != before or not engine.is_running)


def errors(outcomes):
    return {outcome.stage: outcome.error for outcome in outcomes if outcome.error}
