"""`omni plan`."""

import logging
from typing import Annotated, Any

from typer import Argument, Option

from omni_entrypoints.cli.flags import MODEL_HELP, with_engine_flags
from omni_entrypoints.cli.logs import log_to_stderr
from omni_entrypoints.config.options import DEFAULT_MODEL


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
