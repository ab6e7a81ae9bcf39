"""A cache of a DuckDB file's table names and receipts, which is read without starting DuckDB.

It is an SQLite file, so that one receipt can be read or written however many there are. It is valid
only while the database has the version that it records. Losing it costs only time.
"""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from etl.core import observation
from etl.warehouse.receipt_table import StoredReceipt

_FORMAT = 3
_DEFINITION = """
    CREATE TABLE IF NOT EXISTS version (version TEXT);
    CREATE TABLE IF NOT EXISTS tables (name TEXT PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS receipts (name TEXT, key TEXT, receipt TEXT, UNIQUE (name, key));
"""


class ReceiptCache:
    def __init__(self, path: Path) -> None:
        self._path = path

    def tables(self, version: str) -> list[str] | None:
        """The table names, or None if the cache is not for this version of the database."""
        rows = self._read(version, "SELECT name FROM tables")
        return None if rows is None else [name for (name,) in rows]

    def receipts(
        self, version: str, table: str | None, key: str | None
    ) -> list[StoredReceipt] | None:
        """The matching receipts, or None if the cache is not for this version of the database."""
        wanted = {name: v for name, v in (("name", table), ("key", key)) if v is not None}
        where = "".join(f" AND {name} = ?" for name in wanted)
        sql = f"SELECT name, key, receipt FROM receipts WHERE 1{where}"
        return self._read(version, sql, *wanted.values())

    def invalidate(self, version: str) -> bool:
        """Mark the cache as out of date, before the database is written.

        Returns whether it was current. If not, it is deleted, and `update()` needs all receipts.
        """
        with contextlib.suppress(sqlite3.Error), self._opened("rw") as db, db:
            if db.execute("DELETE FROM version WHERE version = ?", [_tag(version)]).rowcount:
                return True
        for path in (self._path, Path(f"{self._path}-journal")):
            path.unlink(missing_ok=True)
        return False

    def update(
        self,
        version: str,
        tables: Iterable[str],
        changed: Iterable[tuple[str, str]],
        receipts: Iterable[StoredReceipt],
    ) -> None:
        """Remove the receipts of the `changed` tables and partitions, and store `receipts`."""
        # The load has committed, and a full disk must not make it look as if it had not.
        with contextlib.suppress(sqlite3.Error), self._opened("rwc") as db, db:
            db.executescript(f"BEGIN; {_DEFINITION}")
            db.execute("DELETE FROM tables")
            db.executemany("INSERT INTO tables VALUES (?)", zip(tables))
            db.executemany("DELETE FROM receipts WHERE name = ? AND key = ?", changed)
            db.executemany("REPLACE INTO receipts VALUES (?, ?, ?)", receipts)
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
