"""Reads what a load is given, whether files, batches or a query's result, as typed rows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from etl.core import duck
from etl.core.errors import EtlError
from etl.sources import records, tables
from etl.sources.rows import Rows, as_rows
from etl.sources.tables import given
from etl.sources.tables.columns import OWN, Declaration, declared, key
from etl.storage.batches import Batch, Batches
from etl.storage.files import File
from etl.storage.raw import Raw
from etl.warehouse.loads.rules import NewRows, Rules
from etl.warehouse.schema import check_names
from etl.warehouse.table import Table


def is_staged(target: Any) -> bool:
    """Whether it is a Parquet file that a task has made, and so has its names and types."""
    is_ours = isinstance(target, File) and not isinstance(target, Raw)
    return is_ours and target.location.suffix == ".parquet"


def source_key(sources: Sequence[Batches], columns: Declaration) -> list[str]:
    """The key of the sources' last batches, under the names that its columns have in the table."""
    keys = {last.key for source in sources if (last := source.last())}
    if len(keys) > 1:
        listed = " and ".join(sorted(f"({', '.join(names)})" for names in keys))
        raise EtlError(f"The load's sources have the keys {listed}. Give it its own primary_key.")
    renamed = {
        key(alias): name
        for name, column in declared(columns).items()
        for alias in (name, *column.aliases)
    }
    return [renamed.get(key(name), records.column_name(name)) for names in keys for name in names]


def require_source_key(
    family: str, key: Sequence[str], sources: Sequence[Batches], columns: Declaration, table: Table
) -> None:
    """Raise unless the load has its source's key. With another, deleted rows would stay."""
    for source in sources:
        theirs = [] if source.are_files() else source_key([source], columns)
        ours, wanted = ({n.lower() for n in names} - set(table.values) for names in (key, theirs))
        if theirs and ours != wanted:
            raise EtlError(
                f"{family} has the primary_key ({', '.join(key)}), and its source tells changes "
                f"and deletions by ({', '.join(theirs)}), so old rows would stay in {table}. "
                "Declare the primary_key on the fetch alone. To require that other columns are "
                "unique too, use the check etl.unique()."
            )


def of_files(
    targets: Sequence[Any], columns: Declaration, spelling: tables.Spelling | None, scratch: Path
) -> NewRows:
    """The rows of these files. Staged files keep their types unless `columns` are declared."""
    read = [
        tables.read(target.path, scratch, tables.names(columns), spelling) for target in targets
    ]
    typed = [
        table if is_staged(target) and not columns else table.typed(columns, spelling)
        for target, table in zip(targets, read, strict=True)
    ]
    return NewRows(typed, list(dict.fromkeys(table.name for table in read)))


def of_batches(
    batches: Sequence[Batch], rules: Rules, scratch: Path, *, are_the_first: bool
) -> list[tables.FileRows]:
    """Each batch is typed as it would be by itself, so it does not matter which come together."""
    columns, spelling = rules.columns, rules.spelling
    # History goes on when a source with a key drops a column.
    columns_may_change = rules.keep_history and any(batch.key for batch in batches)
    optional = {name: replace(column, required=False) for name, column in declared(columns).items()}
    untyped: list[tables.FileRows] = []

    def typed(table: tables.FileRows) -> tables.FileRows:
        untyped.append(table)
        deletions = {tables.DELETED: "BOOLEAN"} if tables.DELETED in table.columns else {}
        # JSON leaves out what it has no value for, and a deletion has only its key.
        wanted = optional if table.is_json or deletions or columns_may_change else columns
        return table.typed({**wanted, **deletions}, spelling)

    paths = [batch.path for batch in batches]
    found = tables.read_each(paths, scratch, tables.names(columns), typed, spelling)
    if are_the_first and (filled := [table for table in untyped if table.count]):
        # A name that no batch has is more likely a typing mistake than a field that is always NULL.
        everything = {name: kind for table in filled for name, kind in table.columns.items()}
        for name, column in declared(columns).items():
            if column.required and not any(t.find(name, *column.aliases) for t in filled):
                replace(filled[0], columns=everything).require([name])
    return found or [tables.read([], scratch).typed(columns, spelling)]


def through_hook(
    batches: Sequence[Batch], rules: Rules, scratch: Path
) -> list[tables.FileRows] | None:
    """What the load's `read_batches()` gives, typed. None if it leaves the reading to etl."""
    rows = rules.read_batches(batches)
    if rows is None or isinstance(rows, list):
        return rows
    if not isinstance(rows, tables.FileRows):
        rows = _with_labels(as_rows(rows, scratch), batches, scratch)
    return [rows.typed(rules.columns, rules.spelling) if rules.columns else rows]


def _with_labels(rows: Rows, batches: Sequence[Batch], scratch: Path) -> tables.FileRows:
    """Rows whose `_file` is the path or the name of their batch, and `_row` their place in it."""
    names = duck.literal([batch.path.name for batch in batches])
    labels = duck.literal([tables.label(batch.path) for batch in batches])
    with duck.connect(scratch, shared=True) as db:
        has = db.sql(rows.sql).columns
        if "_file" not in has:
            raise EtlError("read_batches() must give each row's batch, in the column _file.")
        label = """
            coalesce(f.label, error('read_batches() gave a _file that is no batch: ' || r._file))"""
        known = f"SELECT unnest({names}::TEXT[]) AS name, unnest({labels}::TEXT[]) AS label"
        numbered = "" if "_row" in has else ", row_number() OVER () AS _row"
        placed = f"""
            SELECT r.* REPLACE ({label} AS _file) FROM (SELECT *{numbered} FROM {rows.subquery}) r
            LEFT JOIN ({known}) f ON f.name = parse_filename(r._file)"""
        check_names(has)
        return given.copied(db, Rows(placed), scratch)


def of_rows(
    rows: Rows, columns: Declaration, spelling: tables.Spelling | None, scratch: Path
) -> NewRows:
    """Rows that `build()` has handed over, to be checked."""
    if not isinstance(rows, tables.FileRows):
        with duck.connect(scratch, shared=True) as db:
            check_names([name for name in db.sql(rows.sql).columns if name not in OWN])
    numbered = tables.numbered(rows, scratch)
    typed = numbered.typed(columns, spelling) if columns else numbered
    return NewRows([typed], _file_names(numbered))


def _file_names(rows: tables.FileRows) -> list[str]:
    """In the order in which the files were read, so that a later file's row wins."""
    if rows.name == given.NEW_ROWS:
        return [rows.name]
    with duck.connect(rows.scratch, shared=True) as db:
        numbered = f"SELECT _file, row_number() OVER () AS n FROM ({rows.traced})"
        found = db.execute(f"SELECT _file FROM ({numbered}) GROUP BY _file ORDER BY min(n)")
        return [name for (name,) in found.fetchall()]
