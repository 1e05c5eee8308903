"""Measure what sleep frees on a GPU, how fast it wakes, and what it costs, with random weights.

    python benchmarks/sleep.py FOLDER [--kv-cache-gib 4] [--cycles 20]

FOLDER holds a Qwen3-TTS CustomVoice checkpoint's configs and tokenizer. Nothing else may use the GPU.
Memory is the driver's count for the whole GPU. Each result is one line of JSON.
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
import time

import psutil
import torch
from harness import report

from omni_entrypoints import AsyncOmni

FRAMES = 125
PROMPT = {
    "additional_information": {"text": "The engine must say the same after a sleep.", "speaker": "ryan"}
}
BARE = "import torch; torch.cuda.mem_get_info(); print(flush=True); input()"


def used_mib() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0"]
    return int(subprocess.check_output(query, timeout=30))


def with_bare_context_mib() -> int:
    with subprocess.Popen(
        [sys.executable, "-c", BARE], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as bare:
        bare.stdout.readline()
        used = used_mib()
        bare.communicate(b"\n", timeout=30)
    return used


def host_mib() -> int:
    return sum(child.memory_info().rss for child in psutil.Process().children(recursive=True)) >> 20


async def speak(engine: AsyncOmni) -> tuple[float, torch.Tensor]:
    """When the first audio came, and the codes."""
    sampling, first, codes = [{"seed": 1, "min_tokens": FRAMES, "max_tokens": FRAMES}, None], 0.0, []
    async for piece in engine.generate(PROMPT, sampling_params_list=sampling):
        first = first or time.perf_counter()
        codes.append(piece.multimodal_output["codes"])
    return first, torch.cat(codes)


async def speed(engine: AsyncOmni) -> dict[str, float]:
    times = []
    for _ in range(9):
        start = time.perf_counter()
        first, _ = await speak(engine)
        times.append((first - start, time.perf_counter() - start))
    firsts, wholes = zip(*times[1:], strict=True)
    return {"first_audio_ms": 1000 * statistics.median(firsts), "reply_ms": 1000 * statistics.median(wholes)}


async def cycle(engine: AsyncOmni, level: int, count: int, bare: int) -> None:
    _, before = await speak(engine)
    rows = []
    for _ in range(count):
        awake, start = used_mib(), time.perf_counter()
        acks = await engine.sleep(level)
        falling, asleep, start = time.perf_counter() - start, used_mib(), time.perf_counter()
        acks += await engine.wake_up()
        assert all(ack.status == "SUCCESS" for ack in acks), acks
        first, codes = await speak(engine)
        rows.append((awake, asleep, falling, first - start, torch.equal(codes, before), host_mib()))
    awakes, asleeps, fallings, wakings, equals, hosts = zip(*rows, strict=True)
    report(
        f"level {level}",
        least_share_freed=min((a - s) / (a - bare) for a, s in zip(awakes, asleeps, strict=True)),
        acknowledged_mib=sum(ack.freed_bytes for ack in acks) >> 20,
        awake_mib=[awakes[0], awakes[1], awakes[-1]],
        asleep_mib=[asleeps[0], asleeps[-1]],
        host_mib=[hosts[0], hosts[-1]],
        first_sleep_s=fallings[0],
        sleep_s=statistics.median(fallings),
        wake_to_audio_s=statistics.median(wakings),
        slowest_wake_to_audio_s=max(wakings),
        equal=f"{sum(equals)} of {count}",
    )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--kv-cache-gib", type=int, help="in place of the planned size")
    parser.add_argument("--cycles", type=int, default=20)
    arguments = parser.parse_args()
    cache = (
        {"talker": {"kv_cache_memory_bytes": arguments.kv_cache_gib << 30}} if arguments.kv_cache_gib else {}
    )
    bare = with_bare_context_mib()
    report("bare context", mib=bare)
    for sleep_mode in (True, False):
        options = {"load_format": "dummy", "enable_sleep_mode": sleep_mode, "stage_overrides": cache}
        async with AsyncOmni(arguments.folder, **options) as engine:
            report("one client", enable_sleep_mode=sleep_mode, **await speed(engine))
            for level in (1, 2) if sleep_mode else ():
                await cycle(engine, level, arguments.cycles, bare)


if __name__ == "__main__":
    asyncio.run(main())
