"""Starts the client processes together and gathers their records."""

import multiprocessing
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from typing import Any
from urllib.parse import urlsplit

from omni_entrypoints.bench import client
from omni_entrypoints.bench.stats import Record, failures, summarize, summarize_text, summarize_turns
from omni_entrypoints.bench.workload import BenchError, Workload

_GRACE_SECONDS = 120.0  # for a process to start, or to report after its last request's timeout
_LEAD_SECONDS = 0.05  # for every process to learn the start time before it comes


def run(workload: Workload, progress: Callable[[str], None], fork: bool) -> dict[str, Any]:
    """Warm up, run the load and return the report. Forked clients start at once, but are safe only in a
    process without threads."""
    _check_reachable(workload)
    context: Any = multiprocessing.get_context("fork" if fork else "spawn")
    processes, pipes = [], []
    try:
        for number in range(workload.processes):
            ours, theirs = context.Pipe()
            pipes.append(ours)
            with theirs, _sigint_blocked():
                process = context.Process(target=client.main, args=(workload, number, theirs), daemon=True)
                process.start()
                processes.append(process)
        _gather(pipes, 0)

        progress("Warming up")
        warmup = [r for batch in _phase(pipes, workload.warmup * workload.timeout) for r in batch]
        records: list[Record] = []
        cpu_seconds = 0.0
        # A wrong path or voice is reported now, not after the whole run has failed too.
        if not warmup or any(record.succeeded for record in warmup):
            progress(f"Timing {workload.requests} requests")
            for batch, cpu in _phase(pipes, _longest_run(workload)):
                records += batch
                cpu_seconds = max(cpu_seconds, cpu)
    finally:
        for process in processes:
            process.kill()
            process.join(_GRACE_SECONDS)
        for pipe in pipes:
            pipe.close()
    settings = ("url", "body", "concurrency", "rate", "warmup", "processes", "frames", "words", "seed")
    speech = {"voices": len(workload.voices), "clip_seconds": workload.clip_seconds}
    figures = summarize(records)
    if workload.chat:
        figures |= summarize_text(records, figures["duration_seconds"])
    if workload.call:
        figures |= summarize_turns(records)
    own = asdict(kind) if (kind := workload.chat or workload.call) else speech
    return {
        "settings": {name: getattr(workload, name) for name in settings} | own,
        **figures,
        "warmup_failures": failures(warmup),
        "client_cpu": cpu_seconds / figures["duration_seconds"] if records else None,
    }


@contextmanager
def _sigint_blocked() -> Iterator[None]:
    """Block SIGINT. A child inherits the mask, so Ctrl-C does not interrupt its imports."""
    resource_tracker.ensure_running()  # Its own start would unblock the signal.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _check_reachable(workload: Workload) -> None:
    url = urlsplit(workload.url)
    try:
        socket.create_connection(
            (url.hostname, url.port or (443 if url.scheme == "https" else 80)), workload.timeout
        ).close()
    except (OSError, UnicodeError) as error:  # The latter for a name that cannot be encoded.
        raise BenchError(
            f"Cannot connect to {url.netloc} ({error}). Start a server with `omni serve` and wait until it "
            "is ready, or give its address with --base-url"
        ) from None


def _longest_run(workload: Workload) -> float:
    if offsets := workload.schedule():
        return offsets[-1] + workload.timeout
    return workload.requests * workload.timeout


def _phase(pipes: list[Connection], seconds: float) -> list[Any]:
    """Start a phase in all processes at one time on the machine's clock, and gather their results."""
    start = time.monotonic() + _LEAD_SECONDS
    try:
        for pipe in pipes:
            pipe.send(start)
    except ConnectionError:
        raise BenchError("A client process died, so there are no figures") from None
    return _gather(pipes, seconds)


def _gather(pipes: list[Connection], seconds: float) -> list[Any]:
    deadline = time.monotonic() + seconds + _GRACE_SECONDS
    replies: dict[Connection, Any] = {}
    while pending := [pipe for pipe in pipes if pipe not in replies]:
        if time.monotonic() > deadline:
            raise BenchError("A client process stopped answering, so there are no figures")
        ready = wait(pending, timeout=1)
        try:
            replies |= {pipe: pipe.recv() for pipe in pending if pipe in ready}
        except (EOFError, OSError):
            raise BenchError("A client process died, so there are no figures") from None
    return list(replies.values())
