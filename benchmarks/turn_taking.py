"""From a caller's last word to the first audio of the answer, with the server deciding when a turn ends."""

import os
import statistics
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import ROOT
from benchmarks.harness import Rows, Server, serve
from benchmarks.setting import DEFAULT_CASCADE, Run

QUESTIONS = (
    "What is the capital of France?",
    "Can you tell me what time it is?",
    "Please cancel my last order.",
    "How many legs does a spider have?",
    "Who wrote Romeo and Juliet?",
    "What should I cook for dinner tonight?",
    "Why is the sky blue?",
    "How far away is the moon?",
)
BASELINE = "749b480"
"""The commit that the default cascade is held against. It starts no work until a turn has ended."""


def _spoken(run: Run, questions: tuple[str, ...]) -> list[Path]:
    from testing.harness.serving import wav_bytes
    from testing.media.utterances import RATE, pcm, utterance

    paths = [run.scratch / f"question-{number}.wav" for number in range(len(questions))]
    for path, question in zip(paths, questions, strict=True):
        path.write_bytes(wav_bytes(pcm(utterance(question)), RATE))
    return paths


def by_meaning(run: Run, server: Server) -> Rows:
    """A rehearsal has no turn model, unless it is given one."""
    has_model = not run.quick or any(flag.startswith("--turn-model") for flag in run.serve_flags)
    call = {
        "speech": sorted(run.speech.glob("*.wav")) if run.speech else _spoken(run, QUESTIONS[:3]),
        "turn_detection": "semantic_vad" if has_model else "server_vad",
        "words": run.sizes.instruction_words,
    }
    few, seconds = max(run.sizes.busy // 8, 1), run.sizes.turn_seconds
    yield "few", server.bench("realtime", callers=few, turns=1, spread=seconds // 2, **call)
    yield "calls", server.bench("realtime", callers=run.sizes.busy, spread=2 * seconds - 1, warmup=0, **call)


@contextmanager
def _running(commit: str, folder: Path) -> Iterator[None]:
    """Servers that start in the block run that commit's source, on this environment's libraries."""
    folder.mkdir()
    files = subprocess.run(["git", "archive", commit, "packages"], cwd=ROOT, capture_output=True, timeout=60)
    if files.returncode:
        raise RuntimeError(f"It needs a clone that has the commit {commit}: {files.stderr.decode()}")
    subprocess.run(["tar", "-x", "-C", folder], input=files.stdout, check=True, timeout=60)
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(map(str, folder.glob("packages/*/src")))):
        yield


def _one_caller(run: Run, questions: list[Path]) -> dict[str, Any]:
    """Each question is a call of its own, so that no answer is cached. The first is not timed."""
    with serve(run, DEFAULT_CASCADE) as server:
        call = {"turns": 1, "words": 0, "warmup": 0, "spread": 0, "format": "pcm"}
        _, *reports = (server.bench("realtime", speech=question, **call) for question in questions)
    times = [report["first_audio_ms"]["median"] for report in reports]
    return {
        "median_ms": statistics.median(times),
        "each_ms": times,
        "turn_end_ms": statistics.median(report["turn_end_ms"]["median"] for report in reports),
        "cpu_seconds": sum(sum(report["cpu_seconds"].values()) for report in reports),
        "load": os.getloadavg()[0],
    }


def default_cascade(run: Run) -> Rows:
    """With default settings, and so with `server_vad`."""
    questions = _spoken(run, QUESTIONS[: 2 if run.quick else None])
    yield "now", (now := _one_caller(run, questions))
    with _running(BASELINE, run.scratch / "baseline"):
        yield "baseline", (before := _one_caller(run, questions))
    yield "ratio", now["median_ms"] / before["median_ms"]
