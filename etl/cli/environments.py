"""The option `--env`, and `etl env`"""

import os
from typing import Annotated

import typer

from etl.cli.output import Json, local, print_json, print_table
from etl.core import environment
from etl.core.errors import EtlError, printable
from etl.operate import environments

# These always act on production. They refuse to run under ETL_ENV, which would suggest otherwise.
_FOR_PRODUCTION = ("dashboard", "demo", "prune", "schedule", "verify")


def _enter(name: str | None) -> str | None:
    """Set ETL_ENV, so that code which a pipeline's module runs at import sees it too."""
    if name == "":
        raise EtlError("--env needs a name. Leave it out for production.")
    if name is not None:
        os.environ["ETL_ENV"] = name
    return name


Env = Annotated[
    str | None,
    typer.Option(metavar="NAME", callback=_enter, help="Use this environment, not production."),
]


def refuse_if_production_only(command: str | None) -> None:
    if command in _FOR_PRODUCTION and environment.name():
        raise EtlError(f"`etl {command}` works on production only. Unset ETL_ENV to use it.")


app = typer.Typer(
    name="env",
    no_args_is_help=True,
    help="List and drop the environments that `etl run --env` has made.\n\nExample: etl env list",
)


@app.command("list")
def list_environments(as_json: Json = False) -> None:
    """Show each environment, and what it has built."""
    found = list(map(environments.summary, environments.names()))
    if as_json:
        print_json(found)
    elif not found:
        print("There is no environment. `etl run --env dev` makes one.")
    else:
        rows = ([e.name, local(e.last_run), e.files, ", ".join(e.tables)] for e in found)
        print_table(["environment", "last run", "files", "tables"], rows)


@app.command()
def drop(name: Annotated[str, typer.Argument(help="The environment to drop.")]) -> None:
    """Remove an environment's tables, files and history."""
    kept = environments.drop(name)
    print(f"Dropped the environment {name}.")
    if kept:
        print(printable(f"Its schema stays, for what etl did not make: {', '.join(kept)}."))
