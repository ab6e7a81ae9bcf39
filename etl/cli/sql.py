"""`etl sql`"""

import contextlib
import csv
import enum
import itertools
import json
import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from etl.cli.output import print_table, spell
from etl.core import duck, run
from etl.core.errors import EtlError
from etl.core.registry import installed_pipelines
from etl.core.settings import data_dir
from etl.operate.status import known_pipelines
from etl.stage import quarantined_rows
from etl.stage.export import inert
from etl.warehouse.base import Warehouse

if TYPE_CHECKING:
    import pyarrow

ROWS_SHOWN = 1000


class Format(enum.StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"


def sql(
    query: Annotated[str | None, typer.Argument(help="Default: list the tables.")] = None,
    pipeline: Annotated[str, typer.Option(help="Ask this pipeline's warehouse.")] = "",
    output: Annotated[Format, typer.Option("--format")] = Format.TABLE,
    quarantine: Annotated[
        bool, typer.Option("--quarantine", help="Ask the table `quarantine`, of rejected rows.")
    ] = False,
) -> None:
    """Query a warehouse, read-only.

    Example: etl sql "SELECT day, trips FROM taxi_daily ORDER BY day" --format csv
    """
    with run.pinned():
        if pipeline and pipeline not in {*installed_pipelines(), *known_pipelines()}:
            raise EtlError(f"There is no pipeline {pipeline}. `etl status` lists them.")
        if quarantine:
            chunks = _ask_quarantine(query or "SELECT * FROM quarantine")
        elif query:
            chunks = Warehouse.of(pipeline).stream(query)
        else:
            print("\n".join(Warehouse.of(pipeline).tables()))
            return
        with contextlib.closing(chunks):
            first = next(chunks)
            columns = (
                [column.to_pylist() for column in chunk.columns]
                for chunk in itertools.chain([first], chunks)
            )
            rows = (row for chunk in columns for row in zip(*chunk, strict=True))
            _PRINTERS[output](first.column_names, rows)


def _ask_quarantine(query: str) -> Generator["pyarrow.Table", None, None]:
    with duck.connect() as db:
        db.execute(f"CREATE VIEW quarantine AS {quarantined_rows()}")
        if [statement.type.name for statement in db.extract_statements(query)] != ["SELECT"]:
            raise EtlError("Give one SELECT statement.")
        db.execute(f"SET allowed_directories = {duck.literal([str(data_dir() / 'quarantine')])}")
        db.execute("SET enable_external_access = false")
        yield db.sql(query).to_arrow_table()


def _as_table(names: list[str], rows: Iterator[tuple[Any, ...]]) -> None:
    shown = itertools.islice(rows, ROWS_SHOWN)
    print_table(names, (["NULL" if cell is None else cell for cell in row] for row in shown))
    if next(rows, None):
        print(f"The first {ROWS_SHOWN:,} rows. --format csv gives them all.", file=sys.stderr)


def _as_csv(names: list[str], rows: Iterator[tuple[Any, ...]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows(map(inert, row) for row in itertools.chain([names], rows))


def _as_json(names: list[str], rows: Iterator[tuple[Any, ...]]) -> None:
    if len(set(names)) < len(names):
        raise EtlError("Two columns have the same name. Tell them apart with AS.")
    sys.stdout.write("[")
    for number, row in enumerate(rows):
        record = json.dumps(dict(zip(names, row, strict=True)), ensure_ascii=False, default=spell)
        sys.stdout.write(f"{',' if number else ''}\n  {record}")
    print("\n]")


_PRINTERS = {Format.TABLE: _as_table, Format.CSV: _as_csv, Format.JSON: _as_json}
