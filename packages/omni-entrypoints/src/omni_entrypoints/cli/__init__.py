"""The `omni` command. What is slow to import is imported by the command that needs it."""

import os
import signal
import sys

import typer

from omni_core import OmniError
from omni_entrypoints.bench.cli import app as bench
from omni_entrypoints.cli.advice import advise
from omni_entrypoints.cli.flags import EngineCommand
from omni_entrypoints.cli.plan import plan
from omni_entrypoints.cli.serve import serve
from omni_entrypoints.cli.speak import chat, speak
from omni_entrypoints.cli.verify import verify
from omni_entrypoints.cli.voices import app as voices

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
for command in (chat, speak, serve, plan, verify):
    app.command(cls=EngineCommand)(command)
app.add_typer(voices, name="voices")
app.add_typer(bench, name="bench")


def main() -> None:
    # Unwinding, unlike the default action, lets the engine end its workers in order.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # It would warn of each retry, and of having no token.
    try:
        app(prog_name="omni")
    except OmniError as error:
        sys.exit(f"Error: {advise(error)}")
