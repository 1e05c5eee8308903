"""What a sleep frees, how fast Qwen3-TTS wakes, and what sleep mode costs. Nothing else may use the GPU."""

import asyncio
import statistics
import subprocess
import sys
import time
from typing import Any

import psutil
import torch

from benchmarks.harness import Rows, resident_mib, used_mib
from benchmarks.setting import TTS, Run
from omni_entrypoints import AsyncOmni

PROMPT = {
    "additional_information": {"text": "The engine must say the same after a sleep.", "speaker": "ryan"}
}
BARE = "import torch; torch.cuda.mem_get_info(); print(flush=True); input()"


def with_bare_context_mib(run: Run) -> float:
    with subprocess.Popen(
        [sys.executable, "-c", BARE], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as bare:
        bare.stdout.readline()
        used = used_mib(run)
        bare.communicate(b"\n", timeout=30)
    return used


def host_mib() -> float:
    return resident_mib(psutil.Process().children(recursive=True))


async def speak(run: Run, engine: AsyncOmni) -> tuple[float, torch.Tensor]:
    """When the first audio came, and the codes."""
    frames = run.sizes.frames
    sampling, first, codes = [{"seed": 1, "min_tokens": frames, "max_tokens": frames}, None], 0.0, []
    async for piece in engine.generate(PROMPT, sampling_params_list=sampling):
        first = first or time.perf_counter()
        codes.append(piece.multimodal_output["codes"])
    return first, torch.cat(codes)


async def speed(run: Run, engine: AsyncOmni) -> dict[str, float]:
    times = []
    for _ in range(run.sizes.rounds):
        start = time.perf_counter()
        first, _ = await speak(run, engine)
        times.append((first - start, time.perf_counter() - start))
    firsts, wholes = zip(*times[1:], strict=True)
    return {"first_audio_ms": 1000 * statistics.median(firsts), "reply_ms": 1000 * statistics.median(wholes)}


async def cycle(run: Run, engine: AsyncOmni, level: int, count: int, bare: float) -> dict[str, Any]:
    # A sleep empties the cache, and in bfloat16 a prompt that is read in part is rounded otherwise.
    await engine.reset_prefix_cache()
    _, before = await speak(run, engine)
    rows = []
    for _ in range(count):
        awake, start = used_mib(run), time.perf_counter()
        acks = await engine.sleep(level)
        falling, asleep, start = time.perf_counter() - start, used_mib(run), time.perf_counter()
        acks += await engine.wake_up()
        assert all(ack.status == "SUCCESS" for ack in acks), acks
        first, codes = await speak(run, engine)
        rows.append((awake, asleep, falling, first - start, torch.equal(codes, before), host_mib()))
    awakes, asleeps, fallings, wakings, equals, hosts = zip(*rows, strict=True)
    return dict(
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
        share_equal=sum(equals) / count,
    )


async def _measure(run: Run, bare: float, count: int, **options: Any) -> dict[str, Any]:
    """With `count` cycles at each level, or with sleep mode off if that is 0."""
    options |= {"load_format": "dummy", "device": run.device, "enable_sleep_mode": count > 0}
    async with AsyncOmni(run.folder(TTS), **options) as engine:
        figures: dict[str, Any] = await speed(run, engine)
        for level in (1, 2) if count else ():
            figures[f"level {level}"] = await cycle(run, engine, level, count, bare)
    return figures


def cycles(run: Run) -> Rows:
    yield "bare_context_mib", (bare := with_bare_context_mib(run) if run.device == "cuda" else 0)
    yield "sleep mode", asyncio.run(_measure(run, bare, 2 * run.sizes.rounds))
    # The KV cache is most of what a sleep frees, so a small one gives a lower share.
    small = {"talker": {"kv_cache_memory_bytes": run.sizes.small_cache}}
    yield "small cache", asyncio.run(_measure(run, bare, 3, stage_overrides=small))
    yield "no sleep mode", asyncio.run(_measure(run, bare, 0))
