"""The subcommands of `omni`. What is slow to import is imported by the command that needs it."""

import logging
from typing import Annotated, Any

import typer
from typer import Argument, Option

from omni_entrypoints.bench.cli import app as bench
from omni_entrypoints.cli.flags import MODEL_HELP, EngineCommand, with_engine_flags
from omni_entrypoints.cli.image import image
from omni_entrypoints.cli.logs import log_to_stderr
from omni_entrypoints.cli.serve import serve
from omni_entrypoints.cli.speak.command import chat, speak
from omni_entrypoints.cli.transcribe import transcribe
from omni_entrypoints.cli.verify import verify
from omni_entrypoints.cli.voices import app as voices
from omni_entrypoints.config.options import DEFAULT_MODEL

app = typer.Typer(
    help="Run and serve speech and image models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)


@with_engine_flags
def plan(
    model: Annotated[str, Argument(help=MODEL_HELP)] = DEFAULT_MODEL,
    *,
    gpu_gib: Annotated[
        float | None,
        Option(min=0.001, max=1e6, help="Plan for GPUs with this much memory, not this machine's."),
    ] = None,
    omni: Annotated[bool, Option("--omni", hidden=True)] = False,
    keywords: dict[str, Any],
) -> None:
    """Show the stages, workers, connectors and memory that these flags give. Loads no weights."""
    from omni_entrypoints.cli.plan_report import report

    log_to_stderr(logging.WARNING)
    for line in report(model, keywords, gpu_gib):
        print(line, flush=True)


for command in (chat, speak, transcribe, image, serve, plan, verify):
    app.command(cls=EngineCommand)(command)
app.add_typer(voices, name="voices")
app.add_typer(bench, name="bench")
