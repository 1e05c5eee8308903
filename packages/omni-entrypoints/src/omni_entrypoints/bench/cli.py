"""The `omni bench` commands."""

import json
import math
import os
import random
import sys
from typing import Annotated, Any

import msgspec
import typer

from omni_entrypoints.bench.table import render
from omni_entrypoints.bench.workload import BenchError, Workload, request_body, speech_url

__all__ = ["app"]

_MAX_REQUESTS = 1_000_000

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _bench() -> None:
    """Measure a running server."""


def _option(text: str, default: str | bool = True, **limits: Any) -> Any:
    return typer.Option(help=text, show_default=default, **limits)


@app.command()
def speech(
    base_url: Annotated[str, _option("The server, with or without /v1.")] = "http://127.0.0.1:8000",
    concurrency: Annotated[
        int | None, _option("Clients that each send one request after another.", "1", min=1, max=10_000)
    ] = None,
    rate: Annotated[float | None, _option("Instead: requests a second, at Poisson times.")] = None,
    requests: Annotated[
        int | None, _option("Timed requests.", "4 a client or 10 s of the rate; at least 8", min=1)
    ] = None,
    warmup: Annotated[int | None, _option("Untimed requests sent first.", "1 a client", min=0)] = None,
    frames: Annotated[
        int | None, _option("Fix each reply to this many 80 ms frames, and check it.", min=1, max=1_000_000)
    ] = None,
    processes: Annotated[int | None, _option("Client processes.", "follows the load", min=1, max=256)] = None,
    model: Annotated[str | None, _option("The request's model.", "not sent")] = None,
    voice: Annotated[str | None, _option("The request's voice.", "not sent")] = None,
    api_key: Annotated[str | None, _option("Sent as a bearer token.")] = None,
    extra_body: Annotated[str, _option("A JSON object of more request fields.")] = "{}",
    seed: Annotated[int | None, _option("Of the texts and the arrival times.", "new each run")] = None,
    timeout: Annotated[float, _option("Seconds one request may take.")] = 300,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, not a table.")] = False,
) -> None:
    """Load an OpenAI-style /v1/audio/speech; report first audio, RTF, throughput and underruns."""
    from omni_entrypoints.bench.load import run  # aiohttp would slow every other `omni` command

    try:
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
        workload = Workload(
            url=speech_url(base_url),
            body=request_body(model, voice, frames, _parse_object(extra_body)),
            api_key=api_key,
            concurrency=concurrency,
            rate=rate,
            requests=requests,
            warmup=(concurrency or processes) if warmup is None else warmup,
            processes=processes,
            frames=frames,
            # With a fixed default, a second run would find its texts in the server's prefix cache.
            seed=random.randrange(10**9) if seed is None else seed,
            timeout=timeout,
        )
        report = run(workload, _progress)
    except BenchError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None
    typer.echo(json.dumps(report) if as_json else render(report))
    if report["failures"] or report["warmup_failures"]:
        raise typer.Exit(1)


def _default_processes(wanted: float) -> int:
    # Half the cores are left to the server, which is often on the same machine.
    return min(math.ceil(wanted), max(2, (os.cpu_count() or 1) // 2), 16)


def _parse_object(extra_body: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(extra_body, type=dict[str, Any])
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise BenchError(f"--extra-body must be a JSON object: {error}") from None


def _progress(message: str) -> None:
    if sys.stderr.isatty():
        typer.echo(message, err=True)
