"""What sections measure with: a server, load clients, peers in processes of their own, and memory."""

import io
import json
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass, replace
from typing import Any

import httpx
import psutil

from benchmarks import ROOT, voice_agent
from benchmarks.card import only_free
from benchmarks.setting import (
    CASCADE,
    CASCADE_PARTS,
    DEFAULT_CASCADE,
    QWEN2_5_OMNI,
    QWEN3_ASR,
    QWEN3_OMNI,
    TRAINED_WHISPER,
    VOICE_AGENT,
    Quantized,
    Run,
)
from omni_entrypoints.bench import cli

OMNI = [sys.executable, "-m", "omni_entrypoints"]
START_SECONDS, STOP_SECONDS, REQUEST_SECONDS = 300, 15, 200

Rows = Iterator[tuple[str, Any]]
"""A section gives each figure, under its name, as soon as it has it."""


@dataclass(frozen=True)
class Server:
    model: str
    url: str
    pid: int
    ready_seconds: float
    others_mib: float = 0
    """The GPU memory that was in use before it started, where that is known."""

    def http(self) -> httpx.Client:
        return httpx.Client(base_url=self.url, timeout=REQUEST_SECONDS, trust_env=False)

    def is_healthy(self) -> bool:
        with self.http() as http:
            return _is_healthy(http, self.url)

    def processes(self) -> tuple[list[psutil.Process], list[psutil.Process]]:
        """All of the server's processes: the frontends with their parent, and the workers."""
        family, workers = family_of(self.pid), []
        for process in family:
            with suppress(psutil.NoSuchProcess):
                if "omni_core.worker" in process.cmdline() and process not in workers:
                    workers += family_of(process.pid)
        return [process for process in family if process not in workers], workers

    @contextmanager
    def cpu_seconds(self) -> Iterator[dict[str, float]]:
        """Once the block has ended: the CPU time that the frontends and the workers took in it."""
        groups = dict(zip(("frontends", "workers"), self.processes(), strict=True))
        before, spent = {name: cpu_seconds(group) for name, group in groups.items()}, dict[str, float]()
        yield spent
        spent |= {name: cpu_seconds(group) - before[name] for name, group in groups.items()}

    def bench(self, kind: str, *flags: str, **options: object) -> Any:
        """The report of `omni bench`, with the server's CPU time over it and its warm-up. A list stands for
        a repeated flag."""
        command = [kind, *flags, "--base-url", self.url, "--timeout", str(REQUEST_SECONDS), "--json"]
        for name, given in options.items():
            for value in given if isinstance(given, list) else [given]:
                command += [f"--{name.replace('_', '-')}", str(value)]
        with self.cpu_seconds() as spent, redirect_stdout(io.StringIO()) as printed:
            cli.app(command, standalone_mode=False, obj=cli.FORK if threading.active_count() == 1 else None)
        if not printed.getvalue():
            raise RuntimeError(f"omni bench {kind} gave no figures")
        report = json.loads(printed.getvalue())
        report["cpu_seconds"] = spent
        if not report["requests"] or report["failed"] == report["requests"]:
            raise RuntimeError(f"Every request failed: {report['failures'] or report['warmup_failures']}")
        return report


@contextmanager
def serve(run: Run, model: str, *flags: object, seconds: float = START_SECONDS) -> Iterator[Server]:
    """`omni serve`, with random weights for all but the CPU's models. It may take `seconds` to start."""
    if model == CASCADE:
        words = [model, "--device", "cpu", "--stage-overrides", json.dumps(CASCADE_PARTS)]
    elif model == DEFAULT_CASCADE:
        words = [CASCADE, "--device", "cpu"]
    elif model == TRAINED_WHISPER:
        words = [model, "--device", "cpu"]
    else:
        words = voice_agent.serve_words(run) if model == VOICE_AGENT else [run.folder(model)]
        words += ["--device", run.device, "--load-format", "dummy"]
        if model == QWEN2_5_OMNI:  # Five minutes are 15,000 codes, more than its talker holds by default.
            words += ["--stage-overrides", json.dumps({"talker": {"max_model_len": 16384}})]
        if model == QWEN3_OMNI:  # For live calls. Every other request states its own lengths.
            lengths = {"thinker": run.sizes.tokens, "talker": run.sizes.turn_frames}
            defaults = {
                stage: {"default_sampling_params": {"max_tokens": length, "ignore_eos": True}}
                for stage, length in lengths.items()
            }
            words += ["--stage-overrides", json.dumps(defaults)]
        if model == QWEN3_ASR:  # Its clients state how many tokens they get.
            words += [
                "--stage-overrides",
                json.dumps({"0": {"default_sampling_params": {"ignore_eos": True}}}),
            ]
        words += [*run.serve_flags, "--custom-voice-dir", str(run.scratch / "voices")]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        *OMNI,
        "serve",
        *words,
        "--port",
        str(port),
        "--uvicorn-log-level",
        "warning",
        *map(str, flags),
    ]
    url, started = f"http://127.0.0.1:{port}", time.monotonic()
    with run.log.open("ab") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        with httpx.Client(trust_env=False) as client:
            while not _is_healthy(client, url):
                if process.poll() is not None:
                    raise RuntimeError(f"The server exited with {process.returncode} before it was ready")
                if time.monotonic() > started + seconds:
                    raise TimeoutError(f"The server was not ready in {seconds:.0f} s")
                time.sleep(0.05)
        yield Server(model, url, process.pid, time.monotonic() - started)
    finally:
        if process.poll() is None:
            family = family_of(process.pid)
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)
            kill(family)
            process.wait(STOP_SECONDS)


@contextmanager
def serve_quantized(run: Run, served: Quantized, seconds: float = START_SECONDS) -> Iterator[Server]:
    is_held = served.card_bytes and run.device == "cuda"
    with only_free(served.card_bytes) if is_held else nullcontext():
        others = used_mib(run) if run.device == "cuda" else 0
        with serve(run, served.model, "--quantization", served.quantization, seconds=seconds) as server:
            yield replace(server, others_mib=others)


def _is_healthy(client: httpx.Client, url: str) -> bool:
    with suppress(httpx.TransportError):
        return client.get(f"{url}/health", timeout=1).is_success
    return False


def peer(module: str, *arguments: object) -> Any:
    """Run a script of this folder whose last line is JSON. The section's deadline bounds the wait."""
    command = [sys.executable, "-P", str(ROOT / "benchmarks" / f"{module}.py"), *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    last = done.stdout.rstrip().rpartition("\n")[2]
    if not last.startswith("{"):
        raise RuntimeError(f"{module} exited with {done.returncode} and gave no figures")
    return json.loads(last)


def family_of(pid: int) -> list[psutil.Process]:
    """A process and its descendants."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    return []


def kill(processes: list[psutil.Process]) -> None:
    """Wait for their end too: only then is their GPU memory free for the next."""
    deadline = time.monotonic() + STOP_SECONDS
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.02)


def cpu_seconds(processes: list[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def resident_mib(processes: list[psutil.Process]) -> float:
    """Pages that forks share are counted in each."""
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total / 2**20


def nvidia_smi(field: str) -> str:
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits", "--id=0"]
    return subprocess.check_output(query, timeout=30, text=True).strip()


def used_mib(run: Run, pid: int | None = None) -> float:
    """The driver's count for the whole GPU; on a CPU, what the descendants of `pid` or this process hold."""
    if run.device == "cuda":
        return int(nvidia_smi("memory.used"))
    return resident_mib(psutil.Process(pid).children(recursive=True))
