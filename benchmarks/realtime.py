"""How fast speech stops an answer on /v1/realtime, with the cascade's trained weights.

The client, the server and the engine's frontend share this process, and so a clock. Each round asks for an
endless answer, waits for its first audio, and then speaks in real time, 20 ms at once. Times count from the
sending of the chunk in which speech is detected.
"""

import asyncio
import base64
import json
import os
import random
import statistics
import time

from websockets.asyncio.client import connect

from benchmarks.harness import Rows
from benchmarks.setting import CASCADE_PARTS, Run
from omni_entrypoints import Omni
from omni_entrypoints.server.realtime.formats import PCM, Reader
from omni_entrypoints.server.realtime.microphone import RATE, Detection, Microphone
from testing.harness.serving import attached

STEP, PIECE = 0.02, 960
STARTED, AUDIO = "input_audio_buffer.speech_started", "response.output_audio.delta"


def until_detected(pcm: bytes) -> list[bytes]:
    """The chunks up to the one in which the server's detector will find speech."""
    reader, microphone, pieces = Reader(PCM, 24000, RATE), Microphone(), []
    microphone.detection = Detection()
    for start in range(0, len(pcm), PIECE):
        pieces.append(pcm[start : start + PIECE])
        if microphone.add(reader.read(pieces[-1])):
            return pieces
    raise RuntimeError("The detector heard no speech.")


async def interrupt(omni: Omni, port: int, pieces: list[bytes], wait: float) -> dict[str, float]:
    async with connect(f"ws://127.0.0.1:{port}/openai/v1/realtime", proxy=None) as socket:
        latest: dict[str, float] = {}

        async def send(type: str, **fields: object) -> None:
            await socket.send(json.dumps({"type": type, **fields}))

        async def read(until: str) -> None:
            while until not in latest:
                event = json.loads(await socket.recv())
                assert event["type"] != "error", event
                latest[event["type"]] = time.monotonic()

        await send("response.create", response={"instructions": "Tell a story.", "max_output_tokens": 4000})
        await read(AUDIO)
        reading = asyncio.create_task(read("session.updated"))
        await asyncio.sleep(wait)
        for piece in pieces:
            await asyncio.sleep(STEP)
            detected = time.monotonic()
            await send("input_audio_buffer.append", audio=base64.b64encode(piece).decode())
        usage = omni._engine.orchestrator.usage
        while any(stage.requests for stage in (await asyncio.to_thread(usage)).values()):
            pass
        idle = time.monotonic()
        await asyncio.sleep(1)  # For any audio that comes late.
        await send("session.update", session={})
        await reading
    assert latest["response.done"] >= latest[STARTED], "The answer had ended by itself."
    times = {"speech_started": latest[STARTED], "last_audio": max(latest[AUDIO], detected), "idle": idle}
    return {name: 1000 * (at - detected) for name, at in times.items()}


def interruption(run: Run) -> Rows:
    count, chance = run.sizes.rounds, random.Random(0)
    with Omni(stage_overrides=CASCADE_PARTS, device="cpu") as omni, attached(omni, "cascade") as http:
        speech = http.post("/v1/audio/speech", json={"input": "Wait a moment.", "response_format": "pcm"})
        pieces = until_detected(bytes(10 * PIECE) + speech.content)
        omni._engine.pipeline.numbered[0].sampling.ignore_eos = True
        rounds = [
            asyncio.run(asyncio.wait_for(interrupt(omni, http.base_url.port, pieces, chance.random()), 300))
            for _ in range(count)
        ]
    yield "setting", {"load": os.getloadavg()[0], "speech_needed_ms": 20 * (len(pieces) - 10)}
    for name in rounds[0]:
        times = [one[name] for one in rounds]
        yield name, {"median_ms": statistics.median(times), "max_ms": max(times)}
