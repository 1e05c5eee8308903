"""Models that answer aloud, through /v1/chat/completions, and Transformers on the same workload."""

import base64
import json
from collections.abc import Iterator
from typing import Any

from benchmarks.flatness import over_a_reply
from benchmarks.harness import Rows, Server, peer
from benchmarks.setting import QWEN2_5_OMNI, QWEN3_OMNI, Run
from omni_entrypoints.bench.texts import text
from omni_entrypoints.bench.workload import Chat, chat_body

STEPS_A_FRAME = {QWEN3_OMNI: 1, QWEN2_5_OMNI: 4}
"""A talker's steps in 80 ms of speech."""
LEAD = {QWEN3_OMNI: 555, QWEN2_5_OMNI: 0}
"""Samples that a reply's first frame lacks."""
SECTION = {QWEN3_OMNI: "qwen3-omni", QWEN2_5_OMNI: "qwen2.5-omni"}


def answers(run: Run, server: Server, media: str = "none", **options: object) -> Any:
    steps = run.sizes.frames * STEPS_A_FRAME[server.model]
    return server.bench("chat", tokens=run.sizes.tokens, frames=steps, media=media, **options)


def flatness(run: Run, server: Server) -> Rows:
    def reply(frames: int) -> Iterator[bytes]:
        chat = Chat(
            media=(), items=0, size=(0, 0), seconds=(0, 0), fps=0, speaks=True, tokens=run.sizes.tokens
        )
        body = chat_body(None, None, frames * STEPS_A_FRAME[server.model], chat, {})
        body["messages"] = [{"role": "user", "content": text(0, frames)}]
        with server.http() as http, http.stream("POST", "/v1/chat/completions", json=body) as response:
            for line in response.raise_for_status().iter_lines():
                event = json.loads(line.removeprefix("data: ")) if line.startswith("data: {") else {}
                if event.get("modality") == "audio":
                    yield from (base64.b64decode(c["delta"].get("content") or "") for c in event["choices"])

    return over_a_reply(run, server, reply, LEAD[server.model])


def loads(run: Run, server: Server) -> Rows:
    sizes = run.sizes
    yield "1 client", answers(run, server, requests=max(1, sizes.requests // 2))
    yield "an image", answers(run, server, "image", items=1, requests=max(1, sizes.requests // 4))
    for name, clients in (("a quarter as busy", max(1, sizes.busy // 4)), ("busy", sizes.busy)):
        yield name, answers(run, server, concurrency=clients, requests=2 * clients)


def crowd(run: Run, server: Server) -> Rows:
    """The loads before it have warmed the server up."""
    clients, busy = max(run.sizes.clients), run.figures[SECTION[server.model]]["busy"]
    yield "crowd", (report := answers(run, server, concurrency=clients, requests=clients, warmup=0))
    yield "against_busy", report["throughput"] / busy["throughput"]


def _transformers(run: Run, model: str) -> Rows:
    lengths = "--tokens", run.sizes.tokens, "--steps", run.sizes.frames * STEPS_A_FRAME[model]
    report = peer("peer_transformers", run.folder(model), *lengths)
    yield from report.items()
    yield "speedup", report["rtf"] / run.figures[SECTION[model]]["1 client"]["rtf"]["median"]


def qwen3_omni_transformers(run: Run) -> Rows:
    return _transformers(run, QWEN3_OMNI)


def qwen2_5_omni_transformers(run: Run) -> Rows:
    return _transformers(run, QWEN2_5_OMNI)


def cascade(run: Run, server: Server) -> Rows:
    """The length is fixed, so that an answer is of several sentences."""
    report = server.bench("chat", media="none", tokens=run.sizes.text_tokens, requests=run.sizes.rounds)
    yield "1 client", report
    yield "audio_against_text", report["first_audio_ms"]["median"] / report["last_text_ms"]["median"]
