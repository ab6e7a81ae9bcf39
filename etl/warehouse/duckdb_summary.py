"""A copy of a DuckDB file's table names and receipts, which is read without starting DuckDB.

It is an SQLite file, so that one receipt can be read or written however many there are. It counts
only while the database has the version that it records, and its loss costs only time.
"""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from etl.core import observation
from etl.warehouse.database import StoredReceipt
from etl.warehouse.mark import Mark

# The id of a receipt's table, its partition's key, and its text or None if it is gone.
SummaryRow = tuple[str, str, str | None]

_FORMAT = 2
_DEFINITION = """
    CREATE TABLE IF NOT EXISTS version (version TEXT);
    CREATE TABLE IF NOT EXISTS tables (name TEXT PRIMARY KEY, id TEXT);
    CREATE TABLE IF NOT EXISTS receipts (id TEXT, key TEXT, receipt TEXT, PRIMARY KEY (id, key));
"""


class Summary:
    def __init__(self, path: Path) -> None:
        self._path = path

    def tables(self, version: str) -> list[str] | None:
        """None if the summary is not of this version of the database."""
        rows = self._read(version, "SELECT name FROM tables")
        return None if rows is None else [name for (name,) in rows]

    def receipts(
        self, version: str, table: str | None, key: str | None
    ) -> list[StoredReceipt] | None:
        wanted = {name: v for name, v in (("name", table), ("key", key)) if v is not None}
        where = "".join(f" AND {name} = ?" for name in wanted)
        sql = f"SELECT name, key, receipt FROM tables JOIN receipts USING (id) WHERE 1{where}"
        return self._read(version, sql, *wanted.values())

    def invalidate(self, version: str) -> bool:
        """Call this before the database is written. False if all receipts have to be given anew."""
        with contextlib.suppress(sqlite3.Error), self._opened("rw") as db, db:
            if db.execute("DELETE FROM version WHERE version = ?", [_tag(version)]).rowcount:
                return True
        for path in (self._path, Path(f"{self._path}-journal")):
            path.unlink(missing_ok=True)
        return False

    def update(self, version: str, comments: Mapping[str, str], rows: Iterable[SummaryRow]) -> None:
        marks = {name: Mark.read(name, comment) for name, comment in comments.items()}
        ids = {name: mark.id if mark else None for name, mark in marks.items()}
        # The load has committed, and a full disk must not make it look as if it had not.
        with contextlib.suppress(sqlite3.Error), self._opened("rwc") as db, db:
            db.executescript(f"BEGIN; {_DEFINITION}")
            dropped = {id_ for (id_,) in db.execute("SELECT id FROM tables")} - {*ids.values()}
            db.execute("DELETE FROM tables")
            db.executemany("INSERT INTO tables VALUES (?, ?)", ids.items())
            db.executemany("DELETE FROM receipts WHERE id = ?", ([id_] for id_ in dropped))
            for table_id, key, text in rows:
                db.execute("DELETE FROM receipts WHERE id = ? AND key = ?", [table_id, key])
                if text:
                    db.execute("INSERT INTO receipts VALUES (?, ?, ?)", [table_id, key, text])
            db.execute("INSERT INTO version VALUES (?)", [_tag(version)])

    def _read(self, version: str, sql: str, *values: str) -> list[Any] | None:
        with contextlib.suppress(sqlite3.Error), self._opened("ro") as db:
            db.execute("BEGIN")
            if db.execute("SELECT version FROM version").fetchall() == [(_tag(version),)]:
                return db.execute(sql, values).fetchall()
        return None

    @contextlib.contextmanager
    def _opened(self, mode: str) -> Iterator[sqlite3.Connection]:
        with observation.untracked():
            db = sqlite3.connect(f"{self._path.as_uri()}?mode={mode}", uri=True)
        with contextlib.closing(db):
            db.execute("PRAGMA synchronous = OFF")
            yield db


def _tag(version: str) -> str:
    return f"{_FORMAT} {version}"
