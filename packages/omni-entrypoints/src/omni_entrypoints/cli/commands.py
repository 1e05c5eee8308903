"""The subcommands of `omni`. What is slow to import is imported by the command that needs it."""

import typer

from omni_entrypoints.bench.cli import app as bench
from omni_entrypoints.cli.flags import EngineCommand
from omni_entrypoints.cli.plan import plan
from omni_entrypoints.cli.serve import serve
from omni_entrypoints.cli.speak.command import chat, speak
from omni_entrypoints.cli.verify import verify
from omni_entrypoints.cli.voices import app as voices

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
