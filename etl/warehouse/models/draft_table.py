"""A draft table, which holds a model's new rows until they have passed their checks."""

import contextlib
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from etl.core import duck
from etl.core.digests import digest
from etl.core.errors import EtlError
from etl.sources.rows import Rows, new_file, scan
from etl.warehouse.built_rows import BuiltRows
from etl.warehouse.content_summary import ContentSummary
from etl.warehouse.database import Database
from etl.warehouse.schema import Schema, check_names, match_columns
from etl.warehouse.session import Session
from etl.warehouse.table import Table
from etl.warehouse.table_mark import TableMark

_PREFIX = "_etl_draft_"


class DraftTable:
    """Holds a model's new rows. Its methods take portable SQL, as `Warehouse.query()` does."""

    def __init__(self, session: Session, target: Table, scratch: Path) -> None:
        self._session, self._target, self._scratch = session, target, scratch
        self.dialect = session.dialect
        self.table = ""
        self.schema: Schema = {}
        self._mark: TableMark | None = None

    def fill(self, statement: str, types: Mapping[str, str]) -> None:
        """Create it from a statement in the warehouse's own dialect, with these columns cast."""
        found = self._session.result_columns(statement)
        check_names([name for name, _ in found])
        declared = match_columns(list(types), dict(found), "the query's result")
        self._replace(statement, dict(found) | dict(zip(declared, types.values(), strict=True)))

    def keep_only(self, select: str) -> None:
        """Replace its rows by these, which have its columns."""
        self._replace(self._translated(select), self.schema)

    def _replace(self, statement: str, schema: Schema) -> None:
        # A name of its own keeps a run from another data folder from publishing these rows.
        table = f"{_prefix(self._target)}{uuid.uuid4().hex[:12]}"
        mark = TableMark(table if self._target.values else self._target.name, [])
        is_final = self._session.create_as(table, statement, schema, mark)
        if self.table:
            self._session.drop(self.table)
        self.table, self.schema = table, self._session.columns(table)
        self._mark = mark if is_final and not self._target.values else None

    def row(self, select: str) -> list[Any]:
        return list(self._session.run(self._translated(select))[0])

    def column_types(self, table: str) -> Schema:
        return dict(self._session.result_columns(self._translated(f"SELECT * FROM {table}")))

    def copy_out(self, select: str, more: Schema) -> Rows:
        """A copy in a file of some of its rows, with `more` columns after their own."""
        types = self._session.readable_types(self.table, self.schema) | more
        self._session.copy_out(self._translated(select), types, path := new_file(self._scratch))
        return scan(path)

    def rows(self) -> BuiltRows:
        """Its rows, to be published. A partition's columns lead, as in a load."""
        constants = {
            name: f"{self.dialect.literal(value)} AS {duck.name(name)}"
            for name, value in self._target.values.items()
        }
        own = {name: kind for name, kind in self.schema.items() if name.lower() not in constants}
        picks = ", ".join([*constants.values(), *map(duck.name, own)])
        contents = ContentSummary.in_warehouse(self.row, self.dialect, self.table, own)
        schema = _partition_types(self._target) | own
        select = f"SELECT {picks} FROM {self.table}"
        return BuiltRows(
            select,
            columns=schema,
            is_stored=True,
            table=self.table,
            contents=contents,
            mark=self._mark,
        )

    def _translated(self, select: str) -> str:
        return self.dialect.read_only(select, {})


@contextlib.contextmanager
def opened(target: Table, scratch: Path) -> Iterator[DraftTable]:
    """A draft for the target. It stays after the block unless that fails; publishing drops it."""
    warehouse = target.warehouse
    assert isinstance(warehouse, Database)
    try:
        with warehouse.writing(scratch) as session:
            with session.transaction():
                _drop_all(session, target)
            with session.transaction():
                yield DraftTable(session, target, scratch)
    except EtlError:
        discard(target, scratch)
        raise


def discard(target: Table, scratch: Path) -> None:
    """Drop the target's drafts. If that cannot be done now, its next build does it."""
    if isinstance(warehouse := target.warehouse, Database):
        with (
            contextlib.suppress(EtlError),
            warehouse.writing(scratch) as session,
            session.transaction(),
        ):
            _drop_all(session, target)


def _partition_types(target: Table) -> Schema:
    types = {"datetime": "TIMESTAMP", "date": "DATE", "str": "VARCHAR", "bool": "BOOLEAN"}
    return {name: types.get(type(v).__name__, "BIGINT") for name, v in target.values.items()}


def _drop_all(session: Session, target: Table) -> None:
    for name in session.marks():
        if name.startswith(_prefix(target)):
            session.drop(name)


def _prefix(target: Table) -> str:
    return f"{_PREFIX}{digest(target.key)[:12]}_"
