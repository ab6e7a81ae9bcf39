"""`etl sql`"""

import contextlib
import csv
import enum
import itertools
import json
import queue
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from etl.cli.environments import Env
from etl.cli.output import json_default, print_table
from etl.core import duck, run
from etl.core.environment import own_dir
from etl.core.errors import EtlError
from etl.core.registry import installed_pipelines
from etl.operate import environments
from etl.operate.status import known_pipelines
from etl.operate.tables import readable
from etl.stage import quarantined_rows
from etl.stage.export import inert
from etl.warehouse.base import Chunks, Warehouse

if TYPE_CHECKING:
    import pyarrow

ROWS_SHOWN = 1000


class Format(enum.StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"


def sql(
    query: Annotated[
        str | None, typer.Argument(help="A SELECT statement. Default: list the tables.")
    ] = None,
    pipeline: Annotated[
        str, typer.Option(metavar="NAME", help="Use this pipeline's warehouse.")
    ] = "",
    output: Annotated[
        Format, typer.Option("--format", metavar="FORMAT", help="table (the default), csv or json.")
    ] = Format.TABLE,
    quarantine: Annotated[
        bool,
        typer.Option("--quarantine", help="Query the rejected rows, as the table `quarantine`."),
    ] = False,
    env: Env = None,
) -> None:
    """Query a warehouse, read-only.

    Example: etl sql "SELECT day, trips FROM taxi_daily ORDER BY day" --format csv
    """
    with run.pinned():
        environments.require_known()
        if pipeline and pipeline not in {*installed_pipelines(), *known_pipelines()}:
            raise EtlError(f"There is no pipeline {pipeline}. `etl status` lists them.")
        if quarantine:
            chunks = _query_quarantine(query or "SELECT * FROM quarantine")
        elif query:
            chunks = Warehouse.of(pipeline).stream(query)
        else:
            print("\n".join(Warehouse.of(pipeline).tables()))
            return
        chunks = _first_rows(chunks) if output is Format.TABLE else _spooled(chunks)
        with contextlib.closing(chunks):
            first = next(chunks)
            rows = _rows(itertools.chain([first], chunks), output)
            _PRINTERS[output](first.column_names, rows)


def _rows(chunks: Iterable["pyarrow.Table"], output: Format) -> Iterator[tuple[Any, ...]]:
    for chunk in chunks:
        columns = readable(chunk, keep_nested=output is Format.JSON).columns
        yield from zip(*(column.to_pylist() for column in columns), strict=True)


# A query holds locks until its last row is read, and a pager may never ask for that row. So both
# of the next functions finish the query, whether or not its rows have been printed.


def _first_rows(chunks: Chunks) -> Chunks:
    """Yield enough rows to fill the printed table, and to tell whether there are more."""
    kept = []
    with contextlib.closing(chunks):
        for chunk in chunks:
            kept.append(chunk.slice(0, ROWS_SHOWN + 1))
            if sum(map(len, kept)) > ROWS_SHOWN:
                break
    yield from kept


def _spooled(chunks: Chunks) -> Chunks:
    """Yield the same chunks, while a thread reads ahead into temporary files."""
    from pyarrow import feather

    ready: queue.SimpleQueue[Path | None] = queue.SimpleQueue()
    is_wanted = threading.Event()

    def spool(folder: str) -> None:
        try:
            with contextlib.closing(chunks):
                for number, chunk in enumerate(chunks):
                    feather.write_feather(chunk, path := Path(folder, str(number)))
                    ready.put(path)
                    if not is_wanted.is_set():
                        return
        finally:
            ready.put(None)

    # The main thread reads the first chunk, so that Ctrl-C can stop a slow query.
    first = next(chunks)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:
        is_wanted.set()
        spooling = thread.submit(spool, folder)
        try:
            yield first
            for path in iter(ready.get, None):
                yield feather.read_table(path)
                path.unlink()
        finally:
            is_wanted.clear()
        spooling.result()


def _query_quarantine(query: str) -> Chunks:
    with duck.connect() as db:
        db.execute(f"CREATE VIEW quarantine AS {quarantined_rows()}")
        if [statement.type.name for statement in db.extract_statements(query)] != ["SELECT"]:
            raise EtlError("Give one SELECT statement.")
        db.execute(f"SET allowed_directories = {duck.literal([str(own_dir() / 'quarantine')])}")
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
        record = json.dumps(
            dict(zip(names, row, strict=True)), ensure_ascii=False, default=json_default
        )
        sys.stdout.write(f"{',' if number else ''}\n  {record}")
    print("\n]")


_PRINTERS = {Format.TABLE: _as_table, Format.CSV: _as_csv, Format.JSON: _as_json}
