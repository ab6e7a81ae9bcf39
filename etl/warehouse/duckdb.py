"""DuckDB: one file, changed in place under a lock on a side file, through short connections."""

import contextlib
import fcntl
import functools
import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from etl.core import duck
from etl.core.errors import EtlError
from etl.core.log import log
from etl.core.receipt import Receipt
from etl.storage import disk
from etl.warehouse.base import Chunks
from etl.warehouse.database import KEYS, Database, Session
from etl.warehouse.duckdb_summary import Summary
from etl.warehouse.mark import Mark
from etl.warehouse.portable import Portable
from etl.warehouse.receipt_table import StoredReceipt
from etl.warehouse.schema import Schema
from etl.warehouse.timer import announced

# How long to wait for a program that has opened the file without taking our lock.
OUTSIDER_SECONDS = 30.0

_OWN = "database_name = current_database() AND schema_name = 'main'"


class DuckDB(Database):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        if not re.fullmatch(r"duckdb:///[^?]*[^/?]", url, re.IGNORECASE):
            raise EtlError(
                "Name a DuckDB warehouse as duckdb:///relative/file.duckdb, "
                "or with four slashes as duckdb:////absolute/file.duckdb."
            )
        self.path = Path(url[len("duckdb:///") :]).expanduser().resolve()
        self._summary = Summary(self._beside(".summary"))

    def __str__(self) -> str:
        return disk.shown(self.path)

    def _beside(self, suffix: str) -> Path:
        return self.path.with_name(self.path.name + suffix)

    # What `complete()` asks comes from a summary beside the file, without starting DuckDB.

    def _stored(self, table: str | None = None, key: str | None = None) -> list[StoredReceipt]:
        if not self.path.exists():
            return []
        found = self._summary.receipts(version := self._version(), table, key)
        if found is None:
            _, receipts = _read_from_database(f"duckdb:///{self.path}", version)
            return [row for row in receipts if table in (None, row[0]) and key in (None, row[1])]
        return found

    def _all_tables(self) -> list[str]:
        if not self.path.exists():
            return []
        found = self._summary.tables(version := self._version())
        return _read_from_database(f"duckdb:///{self.path}", version)[0] if found is None else found

    def tables(self) -> list[str]:
        return sorted(name for name in self._all_tables() if not name.startswith("_etl_"))

    def _version(self) -> str:
        """Changes with any write, also an outside program's."""
        marks: list[int] = []
        for path in (self.path, self._beside(".wal")):
            with contextlib.suppress(FileNotFoundError):
                stat = path.stat()
                marks += [stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        return str(marks)

    def settle(self, table: str, partition: Mapping[str, object]) -> None:
        """There is no server to outlive a killed client."""

    def dropped(self) -> list[tuple[str, Receipt]]:
        return super().dropped() if self.path.exists() else []

    def _columns(self, table: str) -> Schema:
        return super()._columns(table) if table in self._all_tables() else {}

    @contextlib.contextmanager
    def _session(self, scratch: Path | None = None, *, write: bool = False) -> Iterator["_Session"]:
        if not (write or self.path.exists()):
            raise EtlError(f"There is no {self} yet. Run a pipeline that loads a table first.")
        if not write:
            with self._locked(), tempfile.TemporaryDirectory() as spill:  # noqa: SIM117
                with self._opened(self.path, scratch or Path(spill), read_only=True) as session:
                    yield session
            return
        disk.make_folder(self.path.parent)
        with self._locked():
            self._create()
            is_current = self._summary.invalidate(self._version())
            with self._opened(self.path, scratch) as session:
                session.run("BEGIN")
                yield session
                session.run("COMMIT")
                tables = list(session.comments())
                changed = session.changed_receipts if is_current else set()
                receipts = (
                    _receipts_at(session, changed) if is_current else session.receipts.current()
                )
            self._summary.update(self._version(), tables, changed, receipts)

    def _create(self) -> None:
        """A file that was killed before its header was whole could never be opened again."""
        if not self.path.exists():
            draft = disk.draft_of(self.path)
            for leftover in (draft, self._beside(".wal")):
                leftover.unlink(missing_ok=True)
            with self._opened(draft):
                pass
            draft.replace(self.path)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Whoever holds the queue goes next, so a busy reader cannot keep a load out."""
        with contextlib.ExitStack() as held:
            others = f"another load or query that is using {self}"
            with announced(others), _flock(self._beside(".queue")):
                held.enter_context(_flock(self._beside(".lock")))
            yield

    @contextlib.contextmanager
    def _opened(
        self, path: Path, spill: Path | None = None, *, read_only: bool = False
    ) -> Iterator["_Session"]:
        import duckdb

        began, has_said = time.monotonic(), False
        with contextlib.ExitStack() as stack:
            while True:
                try:
                    connection = stack.enter_context(duck.connect(spill, path, read_only=read_only))
                    break
                except EtlError as error:
                    if "Could not set lock" not in str(error):
                        raise EtlError(f"Cannot open the warehouse {self}. {error}") from None
                    found = re.search(r"held in (.*?\(PID \d+\))", str(error))
                    holder = found[1] if found else "another program"
                if time.monotonic() - began > OUTSIDER_SECONDS:
                    raise EtlError(
                        f"{self} is open in {holder}, and DuckDB lets only one program use it. "
                        "Close it there and run again. `etl sql` can query it at any time."
                    )
                if not has_said:
                    log.info("waiting   for %s to close %s", holder, self)
                    has_said = True
                time.sleep(0.1)
            try:
                yield _Session(connection)
            except duckdb.Error as error:
                if re.search("No space left|File too large|quota exceeded", str(error)):
                    raise EtlError(
                        f"{self}: {error}. Free some disk space and run again."
                    ) from None
                raise


@contextlib.contextmanager
def _flock(path: Path) -> Iterator[None]:
    """Works in a read-only folder too, where no load can be under way without the file."""
    is_writable = os.access(path if path.exists() else path.parent, os.W_OK)
    if not (is_writable or path.exists()):
        yield
        return
    # NFS locks a file only if it is open for writing.
    with path.open("ab" if is_writable else "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@functools.lru_cache(maxsize=8)
def _read_from_database(url: str, version: str) -> tuple[list[str], list[StoredReceipt]]:
    """The tables and the receipts, once for each version of the file."""
    with DuckDB(url)._session() as session:
        return list(session.comments()), session.receipts.current()


def _receipts_at(session: Session, places: set[tuple[str, str]]) -> list[StoredReceipt]:
    """The receipts that count, of at least these tables and partitions."""
    found = []
    for table in {table for table, _ in places}:
        keys = [key for name, key in places if name == table]
        found += session.receipts.current(table, keys[0] if len(keys) == 1 else None)
    return found


class _Session(Session):
    """It has the file to itself, and all that it writes is one transaction."""

    dialect = DuckDB.dialect
    receipts_definition = (
        "(id VARCHAR, table_name VARCHAR, table_id VARCHAR, partition_key VARCHAR, receipt VARCHAR)"
    )

    def __init__(self, connection: duck.Connection) -> None:
        super().__init__()
        self._connection = connection

    def keeps(self, table: str, schema: Schema) -> bool:
        """Filling a new table is quicker than emptying the old one."""
        return False

    def run(self, sql: str) -> Sequence[Any]:
        return self._connection.execute(sql).fetchall()

    def change(self, sql: str) -> int:
        return int(self.run(sql)[0][0])

    def forbid_writes(self) -> None:
        # A read-only connection could still write other files, and attach other databases.
        self.run("SET enable_external_access = false; SET lock_configuration = true")

    def select(self, statement: str) -> Chunks:
        from etl.warehouse import results

        yield from results.streamed(self._connection, statement)

    def lock(self, table: str, part: str) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        yield

    def comments(self) -> dict[str, str]:
        tables = f"SELECT lower(table_name), comment FROM duckdb_tables() WHERE {_OWN}"
        views = f"SELECT lower(view_name), '' FROM duckdb_views() WHERE {_OWN}"
        return {name: comment or "" for name, comment in self.run(f"{tables} UNION ALL {views}")}

    def columns(self, table: str) -> Schema:
        return {row[0]: row[1] for row in self.run(f"DESCRIBE {duck.name(table)}")}

    def create(self, table: str, schema: Schema, mark: Mark) -> None:
        self.run(f"CREATE TABLE {duck.name(table)} ({', '.join(self.definitions(schema))})")
        self.run(f"COMMENT ON TABLE {duck.name(table)} IS {duck.literal(str(mark))}")

    def index(self, table: str, mark: Mark, key: Schema) -> None:
        """Scanning a key's columns is quicker than keeping an index of them."""

    def insert(self, table: str, rows: Portable, columns: Sequence[str]) -> int:
        return self.change(f"INSERT INTO {duck.name(table)} ({self.names(columns)}) {rows.sql}")

    def hold_keys(self, keys: Portable, columns: Sequence[str]) -> None:
        self.run(f"CREATE TEMPORARY TABLE {KEYS} ({self.names(columns)}) AS {keys.sql}")

    def copy_out(self, select: str, schema: Schema, path: Path) -> None:
        self.run(f"COPY ({select}) TO {duck.literal(str(path))}")
