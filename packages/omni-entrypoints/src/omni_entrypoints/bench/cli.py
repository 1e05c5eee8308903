"""The `omni bench` commands."""

import json
import math
import os
import random
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

import msgspec
import typer

from omni_entrypoints.bench.formats import METERS
from omni_entrypoints.bench.stats import render
from omni_entrypoints.bench.workload import (
    BenchError,
    Call,
    Chat,
    Workload,
    chat_body,
    route_url,
    session_body,
    speech_body,
)

__all__ = ["FORK", "app"]

FORK = "fork"
"""A program without threads may call `app` with this as `obj`, to have its client processes forked."""

_MAX_REQUESTS = 1_000_000
_KINDS = ("image", "audio", "video")

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _bench() -> None:
    """Measure a running server, or the connectors."""


def _option(text: str, default: str | bool = True, **limits: Any) -> Any:
    return typer.Option(help=text, show_default=default, **limits)


BaseUrl = Annotated[str, _option("The server, with or without /v1.")]
Concurrency = Annotated[
    int | None, _option("Clients that each send one request after another.", "1", min=1, max=10_000)
]
Rate = Annotated[float | None, _option("Instead: requests a second, at Poisson times.")]
Requests = Annotated[
    int | None, _option("Timed requests.", "4 a client or 10 s of the rate; at least 8", min=1)
]
Warmup = Annotated[int | None, _option("Untimed requests sent first.", "1 a client", min=0)]
Processes = Annotated[int | None, _option("Client processes.", "follows the load", min=1, max=256)]
Model = Annotated[str | None, _option("The request's model.", "not sent")]
ApiKey = Annotated[str | None, _option("Sent as a bearer token.")]
ExtraBody = Annotated[str, _option("A JSON object of more request fields.")]
Seed = Annotated[int | None, _option("Of the requests and their arrival times.", "new each run")]
Timeout = Annotated[float, _option("Seconds one request may take.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, not a table.")]


@app.command()
def speech(
    context: typer.Context,
    base_url: BaseUrl = "http://127.0.0.1:8000",
    concurrency: Concurrency = None,
    rate: Rate = None,
    requests: Requests = None,
    warmup: Warmup = None,
    frames: Annotated[
        int | None, _option("Fix each reply to this many 80 ms frames, and check it.", min=1, max=1_000_000)
    ] = None,
    form: Annotated[str, typer.Option("--format", help=f"One of {', '.join(METERS)}.")] = "pcm",
    processes: Processes = None,
    model: Model = None,
    voice: Annotated[
        list[str] | None, _option("The request's voice. Repeat it for several, taken in turn.", "not sent")
    ] = None,
    clip_seconds: Annotated[
        int | None, _option("Send a new clip of this length to clone with each request.", min=1, max=120)
    ] = None,
    api_key: ApiKey = None,
    extra_body: ExtraBody = "{}",
    seed: Seed = None,
    timeout: Timeout = 300,
    as_json: AsJson = False,
) -> None:
    """Load an OpenAI-style /v1/audio/speech; report first audio, RTF, throughput and underruns."""
    with _errors():
        url = route_url(base_url, "/audio/speech")
        voices = voice or []
        if form not in METERS:
            raise BenchError(f"--format must be one of {', '.join(METERS)}, not {form!r}")
        body = speech_body(model, voices, bool(clip_seconds), frames, form, _parse_object(extra_body))
        load = _workload(url, body, api_key, concurrency, rate, requests, warmup, processes, seed, timeout)
        _measure(
            context, replace(load, frames=frames, voices=tuple(voices), clip_seconds=clip_seconds), as_json
        )


@app.command()
def chat(
    context: typer.Context,
    base_url: BaseUrl = "http://127.0.0.1:8000",
    concurrency: Concurrency = None,
    rate: Rate = None,
    requests: Requests = None,
    warmup: Warmup = None,
    media: Annotated[str, _option("The kinds that each item is drawn from, or none.")] = ",".join(_KINDS),
    items: Annotated[int, _option("Media items in a request.", min=1, max=64)] = 3,
    size: Annotated[str, _option("Of images and videos, in pixels: a side, or such as 1280x720.")] = "256",
    seconds: Annotated[str, _option("The length of sounds and videos, or a range such as 3-7.")] = "2",
    fps: Annotated[int, _option("A video's frames a second.", min=1, max=60)] = 2,
    words: Annotated[int, _option("Words of text after the media.", min=0, max=1_000_000)] = 30,
    speaks: Annotated[
        bool, typer.Option("--speech/--no-speech", help="Ask for audio beside the text.")
    ] = True,
    tokens: Annotated[int | None, _option("Fix each reply to this many tokens, and check it.", min=1)] = None,
    frames: Annotated[
        int | None, _option("Fix the talker's frames, in a model of three stages.", min=1)
    ] = None,
    processes: Processes = None,
    model: Model = None,
    voice: Annotated[str | None, _option("The request's voice.", "not sent")] = None,
    api_key: ApiKey = None,
    extra_body: ExtraBody = "{}",
    seed: Seed = None,
    timeout: Timeout = 300,
    as_json: AsJson = False,
) -> None:
    """Load /v1/chat/completions with random media; report first text and audio, RTF and throughput."""
    with _errors():
        kinds = () if media == "none" else tuple(kind.strip() for kind in media.split(","))
        if not set(kinds) <= set(_KINDS):
            raise BenchError(f"--media must be none, or some of {','.join(_KINDS)}, not {media!r}")
        if "video" in kinds and find_spec("av") is None:
            raise BenchError("Videos are made with PyAV: install av, or leave video out of --media")
        if not (kinds or words):
            raise BenchError("With --media none and --words 0 there is nothing to send")
        shortest, longest = sorted(_pair("--seconds", seconds, "-", 1, 120))
        asked = Chat(
            kinds, items, _pair("--size", size, "x", 32, 4096), (shortest, longest), fps, speaks, tokens
        )
        url = route_url(base_url, "/chat/completions")
        body = chat_body(model, voice, frames, asked, _parse_object(extra_body))
        load = _workload(url, body, api_key, concurrency, rate, requests, warmup, processes, seed, timeout)
        _measure(context, replace(load, frames=frames, chat=asked, words=words), as_json)


@app.command()
def realtime(
    context: typer.Context,
    base_url: BaseUrl = "http://127.0.0.1:8000",
    callers: Annotated[int, _option("Calls, each on a socket of its own.", min=1, max=10_000)] = 1,
    spread: Annotated[int, _option("Callers begin at random within these seconds.", min=0, max=3600)] = 8,
    turns: Annotated[int, _option("How often a caller speaks and hears an answer.", min=1, max=1000)] = 3,
    speech: Annotated[
        list[Path] | None,
        _option("A recording of one turn. Repeat it for several.", "noise", exists=True, dir_okay=False),
    ] = None,
    seconds: Annotated[int | None, _option("Of noise in a turn.", "4", min=1, max=120)] = None,
    turn_detection: Annotated[
        Literal["none", "server_vad", "semantic_vad"] | None,
        _option("With none, callers commit.", "server_vad with --speech, else none"),
    ] = None,
    eagerness: Annotated[
        Literal["low", "medium", "high"] | None, _option("Of semantic_vad.", "not sent")
    ] = None,
    form: Annotated[Literal["mulaw", "pcm"], typer.Option("--format", help="The audio both ways.")] = "mulaw",
    words: Annotated[int, _option("Words in each call's own instructions.", min=0, max=100_000)] = 300,
    tokens: Annotated[int | None, _option("The session's max_output_tokens.", "not sent", min=1)] = None,
    warmup: Annotated[int, _option("Untimed calls of one turn, sent first.", min=0)] = 1,
    processes: Processes = None,
    model: Model = None,
    voice: Annotated[str | None, _option("The session's voice.", "not sent")] = None,
    api_key: ApiKey = None,
    extra_body: Annotated[str, _option("A JSON object of more session fields.")] = "{}",
    seed: Seed = None,
    timeout: Annotated[float, _option("Seconds one call may take.")] = 300,
    as_json: AsJson = False,
) -> None:
    """Hold live calls on an OpenAI-style /v1/realtime; report the end of speech to first audio."""
    with _errors():
        if speech and seconds:
            raise BenchError("Give --speech or --seconds, not both")
        kind = turn_detection or ("server_vad" if speech else "none")
        if kind != "none" and not speech:
            raise BenchError("Turn detection takes noise for silence: give a recording with --speech")
        if eagerness and kind != "semantic_vad":
            raise BenchError("--eagerness needs --turn-detection semantic_vad")
        detection = (
            None if kind == "none" else {"type": kind} | ({"eagerness": eagerness} if eagerness else {})
        )
        if (processes or 1) > callers:
            raise BenchError(f"--processes must not exceed --callers ({callers})")
        url = route_url(re.sub("^ws", "http", base_url), "/realtime")
        if model is not None:
            url += ("&" if "?" in url else "?") + urlencode({"model": model})
        body = session_body(voice, tokens, form, detection, _parse_object(extra_body))
        load = _workload(url, body, api_key, callers, None, callers, warmup, processes, seed, timeout)
        call = Call(
            turns, None if speech else seconds or 4, spread, tuple(path.name for path in speech or ())
        )
        load = replace(load, call=call, words=words)
        if speech:
            from omni_entrypoints.bench.recordings import read  # NumPy would slow every other `omni` command

            load = replace(load, recordings=tuple(read(path, load.sample_rate) for path in speech))
        if turns * (call.seconds or max(one.speech_seconds for one in load.recordings)) >= timeout:
            raise BenchError(f"A caller's {turns} turns take longer than {timeout:g} s: raise --timeout")
        _measure(context, load, as_json)


@app.command()
def connectors(
    ways: Annotated[
        list[str] | None,
        typer.Option("--way", help="shm-borrow, shm, zmq-ipc, zmq-tcp, nccl or nixl.", show_default="all"),
    ] = None,
    sizes: Annotated[
        list[int] | None, typer.Option("--bytes", help="A payload's size.", show_default="1 KB to 98 MB")
    ] = None,
    repeats: Annotated[int, _option("Timed transfers of each size.")] = 20,
    cuda: Annotated[bool, typer.Option("--cuda", help="Move a CUDA tensor, not a NumPy array.")] = False,
    as_json: AsJson = False,
) -> None:
    """Time a payload from one process to another, beside memcpy. Repeat --way and --bytes for several."""
    from omni_connectors import ConnectorError, bench  # NumPy would slow every other `omni` command

    with _errors():
        try:
            report = bench.run(ways or (), sizes or (), repeats, cuda)
        except ConnectorError as error:
            raise BenchError(str(error)) from None
    typer.echo(json.dumps(report) if as_json else bench.render(report))


@contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except BenchError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None


def _workload(
    url: str,
    body: dict[str, Any],
    api_key: str | None,
    concurrency: int | None,
    rate: float | None,
    requests: int | None,
    warmup: int | None,
    processes: int | None,
    seed: int | None,
    timeout: float,
) -> Workload:
    for name, value in (("--rate", rate), ("--timeout", timeout)):
        if value is not None and not 1e-3 <= value <= 1e6:
            raise BenchError(f"{name} must be between 0.001 and 1000000, not {value:g}")
    if api_key is not None and not (api_key.isascii() and api_key.isprintable()):
        raise BenchError("--api-key must be printable ASCII, without a line break")
    if rate is None:
        concurrency = concurrency or 1
        requests = requests or max(8, 4 * concurrency)
        if requests < concurrency:
            raise BenchError(f"{requests} requests cannot occupy {concurrency} clients: raise --requests")
        processes = processes or _default_processes(concurrency / 8)
        if processes > concurrency:
            raise BenchError(f"--processes must not exceed --concurrency ({concurrency})")
    elif concurrency is None:
        requests = requests or max(8, math.ceil(10 * rate))
        processes = processes or _default_processes(rate / 4)
    else:
        raise BenchError("Give --concurrency or --rate, not both")
    if max(requests, warmup or 0) > _MAX_REQUESTS:
        raise BenchError(f"--requests and --warmup must not exceed {_MAX_REQUESTS}")
    return Workload(
        url=url,
        body=body,
        api_key=api_key,
        concurrency=concurrency,
        rate=rate,
        requests=requests,
        warmup=(concurrency or processes) if warmup is None else warmup,
        processes=processes,
        frames=None,
        # With a fixed default, a second run would find its texts in the server's prefix cache.
        seed=random.randrange(10**9) if seed is None else seed,
        timeout=timeout,
    )


def _measure(context: typer.Context, workload: Workload, as_json: bool) -> None:
    from omni_entrypoints.bench.load import run  # aiohttp would slow every other `omni` command

    report = run(workload, _progress, fork=context.obj == FORK)
    typer.echo(json.dumps(report) if as_json else render(report))
    if report["failures"] or report["warmup_failures"]:
        raise typer.Exit(1)


def _default_processes(wanted: float) -> int:
    # Half the cores are left to the server, which is often on the same machine.
    return min(math.ceil(wanted), max(2, (os.cpu_count() or 1) // 2), 16)


def _pair(name: str, given: str, between: str, least: int, most: int) -> tuple[int, int]:
    """Two numbers, or one that stands for both."""
    found = re.fullmatch(rf"([0-9]{{1,9}})(?:{between}([0-9]{{1,9}}))?", given)
    pair = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    if not least <= min(pair) <= max(pair) <= most:
        raise BenchError(f"{name} must be N or N{between}M, whole and from {least} to {most}, not {given!r}")
    return pair


def _parse_object(extra_body: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(extra_body, type=dict[str, Any])
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise BenchError(f"--extra-body must be a JSON object: {error}") from None


def _progress(message: str) -> None:
    if sys.stderr.isatty():
        typer.echo(message, err=True)
