"""`omni voices`."""

import typer

app = typer.Typer(help="Manage saved voices.", no_args_is_help=True)
