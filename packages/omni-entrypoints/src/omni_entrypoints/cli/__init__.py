"""The `omni` command. This module imports little, so that signals are handled from the first moment."""

import os
import sys

from omni_entrypoints.cli import signals

__all__ = ["main"]


def main() -> None:
    with signals.handled():
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # It would warn of each retry, and of no token.
        from omni_core import OmniError
        from omni_entrypoints.cli.advice import advise
        from omni_entrypoints.cli.commands import app

        try:
            app(prog_name="omni")
        except OmniError as error:
            sys.exit(f"Error: {advise(error)}")
