"""The `etl` command: each subcommand lives in a module of its own."""

import sys

import typer

from etl.cli import demo
from etl.core.console import printable
from etl.core.errors import EtlError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


@app.callback()
def about() -> None:
    """Luigi batch pipelines that rebuild only what changed, and land every row once."""


app.command()(demo.demo)


def main() -> None:
    try:
        app()
    except EtlError as error:
        sys.exit(printable(str(error)))
