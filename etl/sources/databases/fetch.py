"""The task that copies a table or a query from PostgreSQL, MySQL, MariaDB or SQLite."""

import contextlib
import importlib
from collections.abc import Sequence
from datetime import datetime, timedelta
from types import ModuleType
from typing import Any, ClassVar, cast

from etl.core import duck, run
from etl.core.digests import digest
from etl.core.errors import EtlError
from etl.core.words import plural
from etl.sources.databases.change_capture import ChangeCapture
from etl.sources.databases.cursor import Cursor
from etl.sources.databases.snapshot import Selection, Snapshot
from etl.sources.source import Source

# The module for each scheme. Each has an `address()` and a `snapshot()`.
_MODULES = {
    "postgresql": "postgres",
    "postgres": "postgres",
    "mysql": "mysql",
    "mariadb": "mysql",
    "sqlite": "sqlite",
}


class DatabaseFetch(Source):
    """Stores what has changed in `source_table` or `source_query`, deletions included.

    `address()` is a postgresql://, mysql:// or sqlite:/// URL. The `primary_key` is by default the
    table's own. With none, the rows are stored whole whenever any has changed.
    """

    # A table or a view, as `name` or `schema.name`.
    source_table: ClassVar[str | None] = None
    # Or one SELECT, in the source's own SQL.
    source_query: ClassVar[str | None] = None
    # Only these columns leave the source. By default all do.
    source_columns: ClassVar[str | Sequence[str]] = ()
    # A column that grows whenever a row is written. Most runs then read only its recent rows.
    cursor: ClassVar[str | None] = None
    # How far behind the cursor a run starts, for late commits. By default 15 minutes, or 1,000.
    overlap: ClassVar[timedelta | int | None] = None
    # How often all rows are read and compared, for the changes that the cursor does not show.
    compare_every: ClassVar[timedelta] = timedelta(days=1)

    def source_id(self) -> object:
        return str(self._module().address(self._address()))

    def request(self) -> object:
        return [self.source_id(), vars(self._selection()), self._declared_key(), self.cursor]

    def probe(self) -> str:
        with self._snapshot() as snapshot:
            key = self._source_key(snapshot)
            method = "reading all rows"
            if cursor := self._cursor(snapshot, key):
                method = f"the cursor {cursor.column.name}"
            elif key and snapshot.position():
                method = "xmin"
        columns = plural(len(snapshot.columns), "column")
        has_key = f"the key ({', '.join(key)})" if key else "no key"
        return (
            f"{snapshot.selection} in {self.source_id()} has {columns} and "
            f"{has_key}; changes are found by {method}"
        )

    def fetch(self) -> None:
        before = self._last_progress()
        with duck.connect(self.scratch, shared=True) as db, self._snapshot() as snapshot:
            key = self._source_key(snapshot)
            cursor = self._cursor(snapshot, key)
            progress: dict[str, Any] = {"request": digest(self.request())}
            progress["position"] = snapshot.position()
            capture = ChangeCapture(db, snapshot, self.output(), key, self.scratch)
            read = capture.read(self._condition(snapshot, cursor, before), retype=self.is_forced)
            if cursor:
                reached = cursor.reached(db, read.sql, capture.names[cursor.column.name])
                progress |= {"reached": reached, "compared_at": run.started().isoformat()}
                if not read.is_complete:
                    progress["compared_at"] = before["compared_at"]
                    progress["reached"] = before["reached"] if reached is None else reached
            capture.store(read, progress)
        self.record(progress=progress, rows_fetched=read.count)

    def _last_progress(self) -> dict[str, Any]:
        """Return how far the last run got. Empty if it is forced, or the request has changed."""
        batches = self.output()
        if self.is_forced or not (last := batches.last()):
            return {}
        # A run that finds no change adds no batch, so only its receipt has moved on.
        progress: dict[str, Any] = batches.facts.get("progress", last.cursor)
        return progress if progress.get("request") == digest(self.request()) else {}

    def _condition(
        self, snapshot: Snapshot, cursor: Cursor | None, before: dict[str, Any]
    ) -> str | None:
        """Return a SQL condition for the rows that may have changed, or None for all rows."""
        if not cursor:
            return snapshot.written_since(before["position"]) if before.get("position") else None
        if before.get("reached") is None:
            return None
        age = run.started() - datetime.fromisoformat(before["compared_at"])
        if not timedelta(0) <= age < self.compare_every:
            return None
        return snapshot.at_least(cursor.column, cursor.start(before["reached"]))

    def _module(self) -> ModuleType:
        scheme = str(self._address()).strip().partition("://")[0].lower()
        if scheme not in _MODULES:
            raise EtlError(
                f"The address of {self.task_family} has to start with postgresql://, mysql:// or "
                "sqlite:///. It may hold a secret, so it is not shown."
            )
        return importlib.import_module(f"etl.sources.databases.{_MODULES[scheme]}")

    def _snapshot(self) -> contextlib.AbstractContextManager[Snapshot]:
        opened = self._module().snapshot(self._address(), self._selection())
        return cast("contextlib.AbstractContextManager[Snapshot]", opened)

    def _selection(self) -> Selection:
        if bool(self.source_table) == bool(self.source_query):
            raise EtlError(f"{self.task_family} needs either a source_table or a source_query.")
        chosen = self.source_columns
        columns = [chosen] if isinstance(chosen, str) else list(chosen)
        return Selection(self.source_table, self.source_query, columns)

    def _source_key(self, snapshot: Snapshot) -> list[str]:
        names = snapshot.key if self.primary_key is None else self._declared_key()
        remedy = "Read it too, or declare another primary_key, or primary_key = () for none."
        return [snapshot.column(name, "key", remedy).name for name in names]

    def _cursor(self, snapshot: Snapshot, key: Sequence[str]) -> Cursor | None:
        if not self.cursor:
            return None
        if not key:
            raise EtlError(f"{self.task_family} has a cursor, and so needs a primary_key.")
        column = snapshot.column(self.cursor, "cursor", "Read it too, or choose another.")
        return Cursor.of(column, self.overlap, times_are_text=snapshot.times_are_text)
