"""Qwen3-TTS through HTTP: distinct 30-word texts, replies of a fixed length, default sampling."""

import hashlib
import math
import threading
from bisect import bisect_left
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.flatness import over_a_reply
from benchmarks.harness import Rows, Server, nvidia_smi, peer, serve, used_mib
from benchmarks.setting import FRAME_SECONDS, TTS, Run
from benchmarks.targets import is_spoiled
from omni_entrypoints.bench.texts import text

ROUTE = "/v1/audio/speech"
SHARES_OF_PEAK = (0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.95)
LISTENER_WAIT_MS = 1000
"""The p95 of first audio past which a load is too high: queueing alone keeps live streams from underruns."""
CARD_BYTES, CARD_CLIENTS = 8e9, 8


def closed_loop(run: Run, server: Server, clients: int, **options: Any) -> Any:
    requests = max(run.sizes.requests, clients * (6 if clients <= run.sizes.busy else 3))
    options = {"frames": run.sizes.frames, "requests": requests} | options
    return server.bench("speech", concurrency=clients, **options)


def open_loop(run: Run, server: Server, rate: float, seconds: float, **options: Any) -> Any:
    requests = math.ceil(rate * seconds)
    return server.bench("speech", frames=run.sizes.frames, rate=rate, requests=requests, **options)


def fixed_length(frames: int) -> dict[str, object]:
    return {"max_new_tokens": frames, "extra_params": {"min_tokens": frames}}


def _body(frames: int, **fields: object) -> dict[str, object]:
    return {"input": text(0, frames), "response_format": "pcm", **fixed_length(frames), **fields}


def _seeded_reply(run: Run, server: Server) -> str:
    with server.http() as http:
        pcm = http.post(ROUTE, json=_body(run.sizes.frames, seed=1)).raise_for_status().content
    if not any(pcm):
        raise RuntimeError("The seeded reply is silence, which would equal any other silence")
    return hashlib.sha256(pcm).hexdigest()


def single(run: Run, server: Server) -> Rows:
    yield "seeded_reply", _seeded_reply(run, server)  # First, so that no cache has a part in it.
    yield "1 client", closed_loop(run, server, 1)


def flatness(run: Run, server: Server) -> Rows:
    def reply(frames: int) -> Iterator[bytes]:
        body = _body(frames, stream_format="audio")
        with server.http() as http, http.stream("POST", ROUTE, json=body) as response:
            yield from response.raise_for_status().iter_raw()

    return over_a_reply(run, server, reply)


def sweep(run: Run, server: Server) -> Rows:
    reports = {}
    for clients in run.sizes.clients:
        reports[clients] = closed_loop(run, server, clients)
        yield f"{clients} clients", reports[clients]
    busy = reports[run.sizes.busy]
    yield "busy", busy
    yield "peak", max(reports.values(), key=lambda report: report["throughput"])
    beyond = [report["throughput"] for clients, report in reports.items() if clients > run.sizes.busy]
    yield "least_beyond_busy", min(beyond) / busy["throughput"]


def rate(run: Run, server: Server) -> Rows:
    yield "open loop", open_loop(run, server, run.sizes.rate, run.sizes.seconds)


def _listening(run: Run, server: Server, listeners: float, seconds: float) -> Any:
    """Replies begin at the rate at which this many are playing at once, on average."""
    return open_loop(run, server, listeners / (run.sizes.frames * FRAME_SECONDS), seconds)


def listeners(run: Run, server: Server) -> Rows:
    """Bisects below the peak throughput: each live stream takes a second of audio a second."""
    counts = [math.ceil(share * run.figures["sweep"]["peak"]["throughput"]) for share in SHARES_OF_PEAK]
    reports = {}

    def is_too_many(count: int) -> bool:
        report = reports[f"{count} listeners"] = _listening(run, server, count, run.sizes.seconds)
        return is_spoiled(report) or report["first_audio_ms"]["p95"] > LISTENER_WAIT_MS

    most = [0, *counts][bisect_left(counts, True, key=is_too_many)]
    yield from reports.items()
    yield "most", most


def overload(run: Run, server: Server) -> Rows:
    # If few live streams were sustained, twice as many might be no overload at all.
    offered = max(2 * run.figures["listeners"]["most"], 1.25 * run.figures["sweep"]["peak"]["throughput"])
    report = _listening(run, server, offered, 3 * run.sizes.seconds)
    yield "offered_listeners", offered
    yield "open loop", report
    admitted = report["requests"] - report["turned_away"]
    yield "percent_unspoiled", 100 * (report["succeeded"] - report["underruns"]["streams"]) / max(admitted, 1)


def front(run: Run, server: Server) -> Rows:
    """A frame's time as served, and the CPU time of the processes that speak HTTP, for the profile."""
    for batch in run.sizes.batches:
        report = closed_loop(run, server, batch, requests=max(4, 2 * batch), warmup=0)
        seconds, steps = report["cpu_seconds"]["frontends"], report["audio_seconds"] / FRAME_SECONDS / batch
        yield f"{batch} clients", report
        yield (
            f"batch {batch}",
            {"served_ms": 1000 * report["duration_seconds"] / steps, "http_ms": 1000 * seconds / steps},
        )


def start(run: Run) -> Rows:
    """The first start warms the caches, whatever ran before."""
    for name in ("first_seconds", "ready_seconds"):
        with serve(run, TTS) as server:
            yield name, server.ready_seconds


def eager(run: Run) -> Rows:
    with serve(run, TTS, "--enforce-eager") as server:
        yield "equals_graphs", _seeded_reply(run, server) == run.figures["single"]["seeded_reply"]


def small_card(run: Run) -> Rows:
    """The server is given what its default share, 0.9, would be on such a card."""
    limit = ["--cpu-memory-bytes", int(0.9 * CARD_BYTES)]
    if run.device == "cuda":
        limit = [
            "--gpu-memory-utilization",
            f"{0.9 * CARD_BYTES / 2**20 / int(nvidia_smi('memory.total')):.4f}",
        ]
    ended = threading.Event()

    def peak_mib() -> float:
        peak = used_mib(run)
        while not ended.wait(0.1):
            peak = max(peak, used_mib(run))
        return peak

    yield "flags", (flags := [*limit, "--max-num-seqs", CARD_CLIENTS])
    with ThreadPoolExecutor() as pool:
        watching = pool.submit(peak_mib)  # From before the start, whose own peak must fit too.
        try:
            with serve(run, TTS, *flags) as server:
                yield "clients", closed_loop(run, server, CARD_CLIENTS)
        finally:
            ended.set()
    yield "peak_gb", watching.result() * 2**20 / 1e9


def faster_qwen3_tts(run: Run) -> Rows:
    yield from peer("peer_faster_qwen3_tts", run.folder(TTS), "--frames", run.sizes.frames).items()
