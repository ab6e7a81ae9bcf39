"""`etl diff`"""

from collections.abc import Iterable
from typing import Annotated, Any

import typer

from etl.cli.environments import Env
from etl.cli.output import Json, print_json, print_table
from etl.core import run
from etl.core.errors import EtlError, printable
from etl.core.words import plural
from etl.operate import environments
from etl.warehouse.base import Warehouse
from etl.warehouse.environments.overlay import Overlay

_WIDEST_CELL = 60


def diff(
    table: Annotated[str, typer.Argument(help="The table to compare.")],
    env: Env = None,
    key: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Match rows by this column. Default: the table's key."),
    ] = None,
    samples: Annotated[
        int,
        typer.Option(
            metavar="N", min=0, max=1000, help="How many added, removed and changed rows to show."
        ),
    ] = 5,
    pipeline: Annotated[
        str, typer.Option(metavar="NAME", help="Use this pipeline's warehouse.")
    ] = "",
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
        counts = f"{plural(found.rows_before, 'row')} in production, {found.rows_after:,}"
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
