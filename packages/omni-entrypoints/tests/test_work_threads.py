"""The threads on which long work never queues ahead of short work."""

import asyncio
import random
import subprocess
import sys
import threading
import weakref
from bisect import bisect
from contextlib import asynccontextmanager

import numpy as np
import pytest

from omni_core.request import Clip, Message, Part, Request, RgbImage, Speech, Tool, ToolCall, Video
from omni_entrypoints import threads
from omni_entrypoints.audio.writer import SLICE, AudioFormat, Writer
from omni_entrypoints.threads import BOUNDS, SizedPool, planning_seconds

SIZES = [0, 0.05, 0.5, 5]


@asynccontextmanager
async def blocked(run, *sizes, jobs=40):
    """Every thread for these sizes is taken, and more such jobs wait."""
    go = threading.Event()
    tasks = [asyncio.create_task(run(size, go.wait)) for size in sizes for _ in range(jobs)]
    await asyncio.sleep(0)
    try:
        yield
    finally:
        go.set()
        await asyncio.gather(*tasks)


@pytest.mark.parametrize("index", range(3))
def test_a_job_runs_while_every_thread_for_longer_jobs_is_taken(index):
    async def main():
        async with blocked(threads.offload, *SIZES[index + 1 :]), asyncio.timeout(30):
            return await threads.offload(SIZES[index], int, "ff", base=16)

    assert asyncio.run(main()) == 255


def test_the_shortest_job_goes_first_unless_another_has_waited_long(monkeypatch):
    async def main():
        pool, order, tasks = SizedPool("test", 1, 1), [], []
        async with blocked(pool.run, 1, jobs=1):
            for name, seconds in [("long", 9), ("short", 2), ("middle", 5), ("also short", 2)]:
                tasks.append(asyncio.create_task(pool.run(seconds, order.append, name)))
                await asyncio.sleep(0.001)
        await asyncio.gather(*tasks)
        return order

    assert asyncio.run(main()) == ["short", "also short", "middle", "long"]
    monkeypatch.setattr(threads, "PATIENCE", 1e-6)
    assert asyncio.run(main()) == ["long", "short", "middle", "also short"]


def test_a_cancelled_job_never_runs_and_lets_go_of_its_input():
    async def main():
        pool, ran, body = SizedPool("test", 1, 1), [], np.zeros(1)
        async with blocked(pool.run, 1, jobs=1):
            task, held = asyncio.create_task(pool.run(2, ran.append, body)), weakref.ref(body)
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            del task, body
            assert held() is None
        await pool.run(3, ran.append, "next")
        return ran

    assert asyncio.run(main()) == ["next"]


@pytest.mark.parametrize("seed", range(5))
def test_every_job_that_is_not_cancelled_runs_once_and_gets_its_own_result(seed):
    rng, ran = random.Random(seed), []

    def work(number):
        ran.append(number)
        if number % 7 == 0:
            raise KeyError(number)
        return number

    async def main():
        pool, tasks, cancelled = SizedPool("test", 3, 2), [], set()
        for number in range(300):
            tasks.append(asyncio.create_task(pool.run(rng.choice(SIZES) * rng.random(), work, number)))
            if rng.random() < 0.3:
                await asyncio.sleep(0)
            if rng.random() < 0.3 and tasks[victim := rng.randrange(max(0, number - 5), number + 1)].cancel():
                cancelled.add(victim)
        return await asyncio.gather(*tasks, return_exceptions=True), cancelled

    results, cancelled = asyncio.run(main())
    assert len(ran) == len(set(ran)) and cancelled
    for number in set(range(300)) - cancelled:
        assert repr(results[number]) == repr(number if number % 7 else KeyError(number))


def test_a_forked_child_gets_threads_of_its_own():
    script = """
import asyncio, os, signal, time
from omni_entrypoints.threads import offload
asyncio.run(offload(5, int))
time.sleep(0.05)
if not os.fork():
    signal.alarm(20)
    os._exit(asyncio.run(offload(5, int, "7")))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "7\n"


def test_whatever_makes_a_request_slow_to_plan_makes_it_long_work():
    def size(**fields):
        return bisect(BOUNDS, planning_seconds(Request(sampling=[], **fields)))

    text, small = "a" * 200_000, RgbImage(np.zeros((64, 64, 3), np.uint8))
    minute = Clip(np.zeros(60 * 16000, np.float32), 16000)
    assert size(speech=Speech(text="Hello.")) == size(messages=[Message("user", "Hi")], images=[small]) == 0
    for fields in [
        {"prompt": text},
        {"prompt_token_ids": [0] * 10**6},
        {"speech": Speech(text=text)},
        {"speech": Speech(text="Hi", ref_audio=minute)},
        {"messages": [Message("user", [Part("text", text)])]},
        {"messages": [Message("assistant", "", [ToolCall("f", text)])]},
        {"tools": [Tool("f", {"description": text})]},
        {"audio": [minute]},
        {"images": [RgbImage(np.zeros((2000, 2000, 3), np.uint8))]},
        {"images": [small], "mm_processor_kwargs": {"min_pixels": 10**7}},
        {"videos": [Video(np.zeros((8, 720, 1280, 3), np.uint8))]},
    ]:
        assert size(**fields) >= 2, list(fields)


@pytest.mark.parametrize(
    "form", [AudioFormat("wav"), AudioFormat("mp3"), AudioFormat("flac", speed=1.5, sample_rate=8000)]
)
def test_a_long_chunk_is_encoded_beside_long_work_and_to_the_same_bytes(form):
    samples = np.sin(np.arange(3 * SLICE + 1000, dtype=np.float32) / 9) / 2

    async def chunks():
        yield samples

    async def main():
        async with blocked(threads.offload, *SIZES[1:]), asyncio.timeout(30):
            return b"".join([data async for data in Writer(form, 24000).stream(chunks())])

    assert asyncio.run(main()) == Writer(form, 24000)._convert(samples, last=True).data
