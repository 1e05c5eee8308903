"""Measure how fast speech stops an answer on /v1/realtime, with the cascade's trained weights.

    python benchmarks/realtime.py [--rounds 10]

The client, the server and the engine's front share this process, and so a clock. Each round asks for an
endless answer, waits for its first audio, and then speaks in real time, 20 ms at once. Times count from the
sending of the piece in which speech is detected. Each result is one line of JSON.
"""

import argparse
import asyncio
import base64
import json
import os
import random
import statistics
import sys
import time
from pathlib import Path

from harness import report
from websockets.asyncio.client import connect

from omni_entrypoints import Omni
from omni_entrypoints.server.realtime.formats import PCM, Reader
from omni_entrypoints.server.realtime.microphone import RATE, Detection, Microphone

PARTS = {
    "thinker": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "listener": {"model": "openai/whisper-tiny"},
}
STEP, PIECE = 0.02, 960
STARTED, AUDIO = "input_audio_buffer.speech_started", "response.output_audio.delta"


def until_detected(pcm: bytes) -> list[bytes]:
    """The pieces up to the one in which the server's detector will find speech."""
    reader, microphone, pieces = Reader(PCM, 24000, RATE), Microphone(), []
    microphone.detection = Detection()
    for start in range(0, len(pcm), PIECE):
        pieces.append(pcm[start : start + PIECE])
        if microphone.add(reader.read(pieces[-1])):
            return pieces
    raise SystemExit("The detector heard no speech.")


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
        usage = omni._engine._orchestrator.usage
        while any(stage.requests for stage in (await asyncio.to_thread(usage)).values()):
            pass
        idle = time.monotonic()
        await asyncio.sleep(1)  # For any audio that comes late.
        await send("session.update", session={})
        await reading
    assert latest["response.done"] >= latest[STARTED], "The answer had ended by itself."
    times = {"speech_started": latest[STARTED], "last_audio": max(latest[AUDIO], detected), "idle": idle}
    return {name: 1000 * (at - detected) for name, at in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    count, chance = parser.parse_args().rounds, random.Random(0)
    sys.path.append(str(Path(__file__).parents[1] / "testing"))
    from serving import attached

    with Omni(stage_overrides=PARTS, device="cpu") as omni, attached(omni, "cascade") as http:
        speech = http.post("/v1/audio/speech", json={"input": "Wait a moment.", "response_format": "pcm"})
        pieces = until_detected(bytes(10 * PIECE) + speech.content)
        omni._engine._pipeline.numbered[0].sampling.ignore_eos = True
        rounds = [
            asyncio.run(asyncio.wait_for(interrupt(omni, http.base_url.port, pieces, chance.random()), 300))
            for _ in range(count)
        ]
    report("setting", cores=os.cpu_count(), load=os.getloadavg()[0], speech_needed_ms=20 * (len(pieces) - 10))
    for name in rounds[0]:
        times = [one[name] for one in rounds]
        report(name, median_ms=round(statistics.median(times), 1), max_ms=round(max(times), 1))


if __name__ == "__main__":
    main()
