"""The option `--env`, `etl env` and `etl diff`"""

import os
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from etl.cli.output import Json, local, print_json, print_table
from etl.core import environment, run
from etl.core.errors import EtlError, printable
from etl.operate import environments
from etl.warehouse.base import Warehouse
from etl.warehouse.environments.overlay import Overlay

# These act on production's raw layer or health, so an ETL_ENV that was left set must not mislead.
_FOR_PRODUCTION = ("dashboard", "demo", "prune", "schedule", "verify")
_WIDEST_CELL = 60


def _enter(name: str | None) -> str | None:
    """Through the variable, which also reaches what a pipeline's module does at import."""
    if name == "":
        raise EtlError("--env needs a name. Leave it out for production.")
    if name is not None:
        os.environ["ETL_ENV"] = name
    return name


Env = Annotated[
    str | None,
    typer.Option(metavar="NAME", callback=_enter, help="Use this environment, not production."),
]


def require_fitting(command: str | None) -> None:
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
def drop(name: str) -> None:
    """Remove an environment's tables, files and history."""
    kept = environments.drop(name)
    print(f"Dropped the environment {name}.")
    if kept:
        print(printable(f"Its schema stays, for what etl did not make: {', '.join(kept)}."))


def diff(
    table: str,
    env: Env = None,
    key: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Match rows by this. Default: the table's key."),
    ] = None,
    samples: Annotated[int, typer.Option(min=0, max=1000, help="Rows to show of each kind.")] = 5,
    pipeline: Annotated[str, typer.Option(help="Ask this pipeline's warehouse.")] = "",
    as_json: Json = False,
) -> None:
    """Show how an environment's table differs from production's.

    Example: etl diff orders --env dev
    """
    # It needs Arrow, which is slow to import.
    from etl.warehouse.environments.diff import compare

    with run.pinned():
        environments.require_known()
        holders = [each for each in environments.warehouses() if table in each.own_tables()]
        warehouse = holders[0] if holders and not pipeline else Warehouse.of(pipeline)
        if not isinstance(warehouse, Overlay):
            raise EtlError("Say which environment to compare with production: --env NAME.")
        found = compare(warehouse, table, key or (), samples)
    if as_json:
        print_json(found)
    elif not found.is_built:
        print(f"{table} is the same: {warehouse.environment} reads it from production.")
    else:
        counts = f"{found.rows_before:,} rows in production, {found.rows_after:,}"
        print(f"{table}: {counts} in {warehouse.environment}\n")
        _print_summary(found)
        _print_samples(found.samples)


def _print_summary(found: Any) -> None:
    columns = [f"+ {column} {kind}" for column, kind in found.columns_added.items()]
    columns += [f"- {column} {kind}" for column, kind in found.columns_removed.items()]
    columns += [
        f"~ {column} {old} -> {new}" for column, (old, new) in found.columns_retyped.items()
    ]
    lines = ["Columns:", *(f"  {line}" for line in columns)] if columns else ["Columns: the same"]
    counts = f"{found.rows_added:,} added, {found.rows_removed:,} removed"
    if found.key:
        lines.append(f"Rows, by {', '.join(found.key)}: {counts}, {found.rows_changed:,} changed")
        lines += [f"  {c} differs in {n:,}" for c, n in found.changes_by_column.items()]
    else:
        lines.append(f"Rows: {counts}")
        if found.rows_added and found.rows_removed:
            lines.append("  With no key, a changed row counts as both. Name one with --key.")
    print(printable("\n".join(lines)))


def _print_samples(samples: dict[str, list[dict[str, Any]]]) -> None:
    for kind in ("added", "removed"):
        if rows := samples[kind]:
            print(f"\n{kind.capitalize()}:")
            print_table(list(rows[0]), (_cells(row.values()) for row in rows))
    if changes := samples["changed"]:
        print("\nChanged:")
        print_table(
            [*changes[0]["key"], "column", "production", "environment"],
            (
                _cells([*change["key"].values(), column, before, change["after"][column]])
                for change in changes
                for column, before in change["before"].items()
            ),
        )


def _cells(values: Iterable[object]) -> list[str]:
    texts = ("NULL" if value is None else str(value) for value in values)
    return [t if len(t) <= _WIDEST_CELL else f"{t[: _WIDEST_CELL - 3]}..." for t in texts]
