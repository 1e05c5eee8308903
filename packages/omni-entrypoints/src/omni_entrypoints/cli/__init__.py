"""The `omni` command. What is slow to import is imported by the command that needs it."""

import logging
import math
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from omni_core import ConfigError, OmniError
from omni_entrypoints.bench.cli import app as bench
from omni_entrypoints.cli.flags import with_engine_flags
from omni_entrypoints.options import DEFAULT_MODEL

__all__ = ["main"]

app = typer.Typer(
    help="Run and serve speech models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)
app.add_typer(bench, name="bench")

Output = Annotated[Path, Option("--output", "-o", help="The audio file to write: .wav, .mp3 or .pcm.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]


@app.command()
@with_engine_flags
def chat(
    text: Annotated[str | None, Argument(help="The question.")] = None,
    *,
    output: Output,
    model: Annotated[str, Option(help="A hub name or a folder.")] = DEFAULT_MODEL,
    audio: Annotated[str | None, Option(metavar="FILE", help="A spoken question.")] = None,
    image: Annotated[list[str] | None, Option(metavar="FILE", help="A picture. Repeatable.")] = None,
    video: Annotated[list[str] | None, Option(metavar="FILE", help="A video. Repeatable.")] = None,
    voice: Annotated[str | None, Option(help="One of the model's speakers.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The longest answer, in tokens.")] = None,
    seed: Seed = None,
    keywords: dict[str, Any],
) -> None:
    """Answer a question aloud, and print the answer."""
    from omni_entrypoints.cli.record import record

    if not (text and text.strip()) and not (audio or image or video):
        raise ConfigError("Ask a question: give TEXT, or a FILE with --audio, --image or --video.")
    prompt = {
        "messages": [{"role": "user", "content": text}] if text else [],
        "multi_modal_data": {"audio": audio, "image": image, "video": video},
        "additional_information": {"speaker": voice},
    }
    sampling = {
        key: value for key, value in {"max_tokens": max_tokens, "seed": seed}.items() if value is not None
    }
    _log_to_stderr(logging.WARNING)
    record(model, keywords, prompt, sampling, output, limit_flag="--max-tokens")


@app.command()
@with_engine_flags
def speak(
    text: Annotated[str, Argument(help="The words to read aloud.")],
    *,
    output: Output,
    model: Annotated[str, Option(help="A hub name or a folder.")] = DEFAULT_MODEL,
    voice: Annotated[str | None, Option(help="One of the model's speakers.")] = None,
    language: Annotated[str | None, Option(help="The text's language, such as English.")] = None,
    instructions: Annotated[str | None, Option(help="How to speak, or the voice to design.")] = None,
    ref_audio: Annotated[str | None, Option(metavar="FILE", help="A voice to clone, 1 to 30 s.")] = None,
    ref_text: Annotated[str | None, Option(help="The words spoken in --ref-audio.")] = None,
    x_vector_only_mode: Annotated[
        bool, Option("--x-vector-only-mode", help="Clone without --ref-text.")
    ] = False,
    max_new_tokens: Annotated[int | None, Option(min=1, help="The longest audio, in codec frames.")] = None,
    seed: Seed = None,
    keywords: dict[str, Any],
) -> None:
    """Read a text aloud into a file."""
    from omni_entrypoints.cli.record import record

    if not text.strip():
        raise ConfigError("The text is empty. Give the words to read aloud.")
    information = {
        "text": text,
        "speaker": voice,
        "language": language,
        "instruct": instructions,
        "ref_audio": ref_audio,
        "ref_text": ref_text,
        "x_vector_only_mode": x_vector_only_mode or None,
        "max_new_tokens": max_new_tokens,
    }
    sampling = {} if seed is None else {"seed": seed}
    _log_to_stderr(logging.WARNING)
    record(model, keywords, {"additional_information": information}, sampling, output, "--max-new-tokens")


@app.command()
@with_engine_flags
def serve(
    model: Annotated[str | None, Argument(help=f"A hub name or a folder. Default: {DEFAULT_MODEL}.")] = None,
    *,
    host: Annotated[str, Option(help="0.0.0.0 opens the server to other machines.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free port.")] = 8000,
    api_key: Annotated[
        list[str] | None, Option(metavar="KEY", help="A key that clients must send. Repeatable.")
    ] = None,
    served_model_name: Annotated[
        list[str] | None, Option(help="The model's name for clients. Repeatable.")
    ] = None,
    allowed_local_media_path: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="The folder that file:// URLs may name.")
    ] = None,
    allowed_media_domains: Annotated[
        list[str] | None,
        Option(help="The only hosts that media URLs may name, private or not. Repeat it, or use commas."),
    ] = None,
    allow_private_media: Annotated[
        bool, Option("--allow-private-media", help="Let media URLs reach private and loopback addresses.")
    ] = False,
    drain_timeout: Annotated[
        float, Option(min=0, help="Seconds that SIGTERM leaves requests in flight to finish.")
    ] = 25,
    speech_stream_default: Annotated[
        Literal["sse", "audio"], Option(help="What `stream: true` means without a stream_format.")
    ] = "sse",
    tool_call_parser: Annotated[
        str | None, Option(help="hermes. Tools work without it; with it, a model that has none cannot start.")
    ] = None,
    enable_auto_tool_choice: Annotated[bool, Option("--enable-auto-tool-choice", hidden=True)] = False,
    uvicorn_log_level: Annotated[
        Literal["debug", "info", "warning", "error", "critical"], Option(help="warning drops the access log.")
    ] = "info",
    model_flag: Annotated[str | None, Option("--model", hidden=True)] = None,
    omni: Annotated[bool, Option("--omni", hidden=True)] = False,
    disable_log_stats: Annotated[bool, Option("--disable-log-stats", hidden=True)] = False,
    keywords: dict[str, Any],
) -> None:
    """Serve a model over HTTP, in the style of OpenAI's API."""
    from omni_entrypoints.media.sources import Access
    from omni_entrypoints.server import run
    from omni_entrypoints.server.settings import Settings

    if model and model_flag and model != model_flag:
        raise ConfigError("Name the model once: as MODEL or with --model.")
    model = model or model_flag or DEFAULT_MODEL
    domains = tuple(
        name.strip().lower() for entry in allowed_media_domains or () for name in entry.split(",")
    )
    # An unset shell variable must not leave the server open.
    if "" in (*(api_key or ()), *domains):
        raise ConfigError("--api-key and --allowed-media-domains must not be empty.")
    if not math.isfinite(drain_timeout):
        raise ConfigError("--drain-timeout must be a finite number of seconds.")
    if tool_call_parser not in (None, "hermes"):
        raise ConfigError(f"Unknown --tool-call-parser {tool_call_parser!r:.80}. The only one is hermes.")
    if disable_log_stats:
        keywords["log_stats"] = False
    folder = allowed_local_media_path and allowed_local_media_path.resolve()
    settings = Settings(
        model=model,
        names=tuple(served_model_name or [model]),
        api_keys=tuple(api_key or ()),
        access=Access(folder, domains, allow_private_media),
        dev_mode=os.environ.get("VLLM_SERVER_DEV_MODE") == "1",
        drain_timeout=drain_timeout,
        stream_default=speech_stream_default,
        needs_tools=enable_auto_tool_choice or tool_call_parser is not None,
    )
    _log_to_stderr(logging.INFO, "%(asctime)s %(levelname)s %(message)s")
    run.serve(settings, keywords, host, port, uvicorn_log_level)


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up for each line: a progress bar replaces it, to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = record.getMessage() if record.name == "omni.stats" else self.format(record)
            print(line, file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


def _log_to_stderr(level: int, layout: str = "%(levelname)s: %(message)s") -> None:
    handler = _Stderr()
    handler.setFormatter(logging.Formatter(layout))
    for name in ("omni", "uvicorn"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)


def main() -> None:
    # Unwinding, unlike the default action, lets the engine end its workers in order.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="omni")
    except OmniError as error:
        sys.exit(f"Error: {error}")
