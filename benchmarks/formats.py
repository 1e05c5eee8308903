"""Qwen3-TTS in each form that it is asked for, against raw pcm on the same server, and a whole chapter."""

import json
import time
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

from benchmarks.harness import REQUEST_SECONDS, Rows, Server
from benchmarks.setting import FRAME_SECONDS, Run
from benchmarks.speech import ROUTE, closed_loop, fixed_length
from benchmarks.targets import is_spoiled
from omni_entrypoints.bench.formats import METERS
from omni_entrypoints.bench.texts import text

SPEED = 1.25
SEGMENT_WORDS = 60
"""About the words in one of the server's segments. The limits on frames apply to each segment."""


def _load(run: Run, server: Server, name: str, **options: Any) -> Any:
    """The crowd is not warmed up: it follows another load."""
    if name == "busy":
        return closed_loop(run, server, run.sizes.busy, requests=4 * run.sizes.busy, **options)
    return closed_loop(run, server, run.sizes.crowd, warmup=0, **options)


def pcm(run: Run, server: Server) -> Rows:
    for name in ("busy", "crowd"):
        yield name, _load(run, server, name)


def peak(run: Run, server: Server) -> Rows:
    """The highest throughput of a load that was served whole with no underrun."""
    reports = [run.figures["pcm"][name] for name in ("busy", "crowd")]
    for clients in (2 * run.sizes.crowd, 3 * run.sizes.crowd // 2):
        reports.append(closed_loop(run, server, clients, warmup=0))
        yield f"{clients} clients", reports[-1]
        if not is_spoiled(reports[-1]):
            break
    yield "throughput", max((one["throughput"] for one in reports if not is_spoiled(one)), default=0)


def _against_pcm(run: Run, server: Server, *loads: str, speed: float = 1, **options: Any) -> Rows:
    """Seconds count as the model made them, before a change of speed."""
    for name in loads:
        report = _load(run, server, name, **options)
        share = speed * report["throughput"] / run.figures["pcm"][name]["throughput"]
        yield name, report | {"percent_of_pcm": 100 * share}


def mp3(run: Run, server: Server) -> Rows:
    return _against_pcm(run, server, "busy", "crowd", format="mp3")


def opus(run: Run, server: Server) -> Rows:
    return _against_pcm(run, server, "busy", "crowd", format="opus")


def narrowband(run: Run, server: Server) -> Rows:
    return _against_pcm(run, server, "busy", extra_body=json.dumps({"sample_rate": 8000}))


def faster(run: Run, server: Server) -> Rows:
    return _against_pcm(run, server, "busy", speed=SPEED, extra_body=json.dumps({"speed": SPEED}))


def chapter(run: Run, server: Server, form: str = "pcm") -> Rows:
    """One request, not streamed, timed until its last byte."""
    words, frames = run.sizes.chapter_words, run.sizes.frames * SEGMENT_WORDS // 30
    said = text(list(METERS).index(form), 0, words)  # A text for each format, so that no cache holds it.
    body = {"input": said, "response_format": form, **fixed_length(frames)}
    # httpx would add a tenth of a second to a reply of this size.
    connection = HTTPConnection(urlsplit(server.url).netloc, timeout=REQUEST_SECONDS)
    began = time.monotonic()
    connection.request("POST", ROUTE, json.dumps(body), {"Content-Type": "application/json"})
    with connection.getresponse() as response:
        data, seconds = response.read(), time.monotonic() - began
    connection.close()
    if response.status != 200:
        raise RuntimeError(f"HTTP {response.status}: {data[:300]!r}")
    meter = METERS[form](24000)
    meter.add(data)
    meter.finish()
    audio, planned = meter.samples / meter.rate, words / SEGMENT_WORDS * frames * FRAME_SECONDS
    yield from {"words": words, "audio_seconds": audio, "seconds": seconds}.items()
    if not 0.8 <= audio / planned <= 1.25:
        raise RuntimeError(f"Expected about {planned:.0f} s, from segments of {SEGMENT_WORDS} words")
    yield "times_real_time", audio / seconds


def chapter_mp3(run: Run, server: Server) -> Rows:
    return chapter(run, server, "mp3")
