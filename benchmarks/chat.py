"""Models that answer aloud, through /v1/chat/completions, and Transformers on the same workload."""

from collections.abc import Sequence
from typing import Any

from benchmarks.harness import Rows, Server, peer
from benchmarks.setting import QWEN2_5_OMNI, QWEN3_OMNI, Run

STEPS_A_FRAME = {QWEN3_OMNI: 1, QWEN2_5_OMNI: 4}
"""A talker's steps in 80 ms of speech."""


def _ours(run: Run, server: Server, model: str, crowds: Sequence[int]) -> Rows:
    sizes = run.sizes

    def bench(**options: object) -> Any:
        return server.bench(
            "chat", tokens=sizes.tokens, frames=sizes.frames * STEPS_A_FRAME[model], **options
        )

    yield "1 client", bench(media="none", requests=max(1, sizes.requests // 2))
    yield "an image", bench(media="image", items=1, requests=max(1, sizes.requests // 4))
    for clients in crowds:
        name = "busy" if clients == sizes.busy else f"{clients} clients"
        yield name, bench(media="none", concurrency=clients, requests=2 * clients)


def _transformers(run: Run, model: str, ours: str) -> Rows:
    lengths = "--tokens", run.sizes.tokens, "--steps", run.sizes.frames * STEPS_A_FRAME[model]
    report = peer("peer_transformers", run.folder(model), *lengths)
    yield from report.items()
    yield "speedup", report["rtf"] / run.figures[ours]["1 client"]["rtf"]["median"]


def qwen3_omni(run: Run, server: Server) -> Rows:
    return _ours(run, server, QWEN3_OMNI, [run.sizes.busy])


def qwen3_omni_transformers(run: Run) -> Rows:
    return _transformers(run, QWEN3_OMNI, "qwen3-omni")


def qwen2_5_omni(run: Run, server: Server) -> Rows:
    return _ours(run, server, QWEN2_5_OMNI, [max(1, run.sizes.busy // 4), run.sizes.busy])


def qwen2_5_omni_transformers(run: Run) -> Rows:
    return _transformers(run, QWEN2_5_OMNI, "qwen2.5-omni")


def cascade(run: Run, server: Server) -> Rows:
    """The length is fixed, so that an answer is of several sentences."""
    report = server.bench("chat", media="none", tokens=run.sizes.text_tokens, requests=run.sizes.rounds)
    yield "1 client", report
    yield "audio_against_text", report["first_audio_ms"]["median"] / report["last_text_ms"]["median"]
