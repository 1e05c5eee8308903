"""`omni serve`, with a side door for the soak: no route tells what the stages hold.

The first argument is a socket's descriptor. Each line on it is answered with the stages' usage. First, "tidy"
gives back the main process's free memory, and "spoil" damages it in every way that the soak must notice.
A frontend does its own part of these on the signals `TIDY` and `SPOIL`.
"""

import asyncio
import ctypes
import gc
import itertools
import mmap
import os
import signal
import socket
import subprocess
import sys
import threading
from unittest import mock

import msgspec

from omni_core import SamplingParams
from omni_core.orchestrator import Orchestrator
from omni_core.request import Request, Speech
from omni_entrypoints.cli import main
from omni_entrypoints.server.speech import speech
from testing.checkpoints.tiny_tts import WIDTH
from testing.harness.inspection import first_pids

KEPT = []
TIDY, SPOIL = signal.SIGUSR1, signal.SIGUSR2


def spoil(engine):
    segment = os.memfd_create("spoiled")
    os.ftruncate(segment, 4096)
    child = subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE)
    KEPT.extend([mmap.mmap(segment, 0), child, b"x" * (64 << 20)])

    async def abandon():
        voice = Speech(text="Never read.", speaker_embedding=[0.0] * WIDTH, max_new_tokens=200)
        sampling = [SamplingParams(min_tokens=200), SamplingParams()]
        KEPT.append(engine.submit(engine.plan(Request(sampling=sampling, speech=voice))))

    asyncio.run(abandon())


def spoil_frontend(*_):
    numbers, to_request = itertools.count(), speech.to_request

    async def spoiled(*arguments):
        request, number = await to_request(*arguments), next(numbers)
        if number < 1:
            await asyncio.Event().wait()
        if number < 6:
            request.speech.text = "Other words."
        return request

    speech.to_request = spoiled


def tidy(*_):
    """After a burst the allocator keeps 5% of a process's size free, for a while."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


class Watched(Orchestrator):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        threading.Thread(target=answer, args=[self], daemon=True).start()


def answer(engine):
    for line in door.makefile():
        if line == "spoil\n":
            spoil(engine)
        if line == "tidy\n":
            tidy()
        door.sendall(msgspec.json.encode({"usage": engine.usage(), "pids": first_pids(engine)}) + b"\n")


if __name__ == "__main__":
    door = socket.socket(fileno=int(sys.argv.pop(1)))
    mock.patch("omni_entrypoints.engine.engine.Orchestrator", Watched).start()
    # Each frontend keeps its last requests' timelines. A new one would still be filling 1,024 at the end.
    mock.patch("omni_entrypoints.telemetry.observer.REMEMBERED", 32).start()
    signal.signal(TIDY, tidy)
    signal.signal(SPOIL, spoil_frontend)
    main()
