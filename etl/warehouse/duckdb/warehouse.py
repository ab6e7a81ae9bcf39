"""A warehouse in one DuckDB file. Each load or query locks the file, and opens it briefly."""

import contextlib
import fcntl
import functools
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from etl.core import duck, observation
from etl.core.errors import EtlError
from etl.core.log import log
from etl.core.receipt import Receipt
from etl.sources.databases.address import DEFAULT_TIMEOUT, seconds
from etl.storage import disk
from etl.warehouse.database import Database
from etl.warehouse.duckdb.catalog import DuckDBCatalog
from etl.warehouse.duckdb.receipt_cache import ReceiptCache
from etl.warehouse.duckdb.session import DuckDBSession
from etl.warehouse.lock_wait import NOTICE_SECONDS, LockWait
from etl.warehouse.receipt_table import ReceiptTable, StoredReceipt
from etl.warehouse.schema import Schema
from etl.warehouse.session import Session

# How long to wait for a program that has opened the file without taking our lock.
OUTSIDER_SECONDS = 30.0
# The oldest format that loads as fast as the newest. Shells and drivers of DuckDB 1.4 read it.
STORAGE_VERSION = "v1.4.0"

_URL = re.compile(r"duckdb:///([^?]*[^/?])(?:\?timeout=(.*))?", re.IGNORECASE)


class DuckDB(Database):
    catalog = DuckDBCatalog

    def __init__(self, url: str) -> None:
        super().__init__(url)
        if not (match := _URL.fullmatch(url)):
            raise EtlError(
                "Name a DuckDB warehouse as duckdb:///relative/file.duckdb, "
                "or with four slashes as duckdb:////absolute/file.duckdb."
            )
        self.path = Path(match[1]).expanduser().resolve()
        self._timeout = DEFAULT_TIMEOUT if match[2] is None else seconds("timeout", match[2])
        self._cache = ReceiptCache(self._beside(".summary"))

    def __str__(self) -> str:
        return disk.shown(self.path)

    @property
    def database_name(self) -> str:
        """The name that DuckDB gives the file in SQL, in lower case."""
        name = self.path.name.lstrip(".").partition(".")[0].lower()
        return f"{name}_db" if name in ("main", "temp", "system") else name

    def _beside(self, suffix: str) -> Path:
        return self.path.with_name(self.path.name + suffix)

    # Receipts and table names come from the cache, so that an idle run does not start DuckDB.

    def _stored(self, table: str | None = None, key: str | None = None) -> list[StoredReceipt]:
        if not self.path.exists():
            return []
        version = self._version()
        found = self._cache.receipts(version, table, key)
        if found is None:
            _, receipts = _read_from_database(self, version)
            return [row for row in receipts if table in (None, row[0]) and key in (None, row[1])]
        return found

    def _all_tables(self) -> list[str]:
        if not self.path.exists():
            return []
        version = self._version()
        found = self._cache.tables(version)
        return _read_from_database(self, version)[0] if found is None else found

    def tables(self) -> list[str]:
        return sorted(name for name in self._all_tables() if not name.startswith("_etl_"))

    def _version(self) -> str:
        """A text that changes with any write to the file, even by another program."""
        facts: list[int] = []
        for path in (self.path, self._beside(".wal")):
            with contextlib.suppress(FileNotFoundError):
                stat = path.stat()
                facts += [stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        return str(facts)

    def wait_for_writes(self, table: str, partition: Mapping[str, object]) -> None:
        """Nothing to wait for: there is no server that could outlive a killed client."""

    def is_own_schema(self, qualifier: str) -> bool:
        return qualifier in ("main", self.database_name, f"{self.database_name}.main")

    def lost_receipts(self) -> list[tuple[str, Receipt]]:
        return super().lost_receipts() if self.path.exists() else []

    def _columns(self, table: str) -> Schema:
        return super()._columns(table) if table in self._all_tables() else {}

    @contextlib.contextmanager
    def _session(
        self, scratch: Path | None = None, *, write: bool = False
    ) -> Iterator[DuckDBSession]:
        if not (write or self.path.exists()):
            raise EtlError(f"There is no {self} yet. Run a pipeline that loads a table first.")
        if not write:
            with self._locked("a query"), tempfile.TemporaryDirectory() as spill:  # noqa: SIM117
                with self._opened(self.path, scratch or Path(spill), read_only=True) as session:
                    yield session
            return
        disk.make_folder(self.path.parent)
        with self._locked("a load"):
            self._create()
            is_current = self._cache.invalidate(self._version())
            with self._opened(self.path, scratch) as session:
                session.run("BEGIN")
                yield session
                session.run("COMMIT")
                tables = list(session.marks())
                if is_current:
                    changed = session.changed_receipts
                    receipts = _receipts_at(session, changed)
                else:
                    changed, receipts = set(), ReceiptTable(session).current()
            self._cache.update(self._version(), tables, changed, receipts)

    def _create(self) -> None:
        """Create the file if it is missing, by way of a draft.

        A file whose header was cut short by a kill could never be opened again.
        """
        if not self.path.exists():
            draft = disk.draft_of(self.path)
            for leftover in (draft, self._beside(".wal")):
                leftover.unlink(missing_ok=True)
            with duck.connect(self.path.parent, shared=True) as engine:
                options = f"STORAGE_VERSION '{STORAGE_VERSION}'"
                engine.execute(f"ATTACH {duck.literal(str(draft))} AS w ({options}); DETACH w")
            draft.replace(self.path)

    @contextlib.contextmanager
    def _locked(self, purpose: str) -> Iterator[None]:
        """Hold the `.lock` file. `purpose` is shown to those who wait for it.

        A process first takes the `.queue` file, and so goes next. Without that, a busy reader could
        keep a load out for ever.
        """
        lock, began, waiting = self._beside(".lock"), time.monotonic(), LockWait()

        def wait() -> None:
            waited = time.monotonic() - began
            if waited > min(NOTICE_SECONDS, self._timeout):
                with observation.untracked():
                    holder = lock.read_text(errors="replace") if lock.exists() else ""
                waiting.note(f"{holder or 'another load or query'} that is using {self}")
            if waited > self._timeout:
                raise EtlError(
                    f"Gave up waiting for {waiting.holder}. End it and run again, or add "
                    "?timeout=SECONDS to the warehouse URL to wait longer."
                )
            time.sleep(min(0.002 + waited / 20, 0.1))

        with contextlib.ExitStack() as held:
            with _flock(self._beside(".queue"), wait):
                me = f"{purpose} of {Path(sys.argv[0]).name} (PID {os.getpid()})"
                held.enter_context(_flock(lock, wait, me))
            yield

    @contextlib.contextmanager
    def _opened(
        self, path: Path, spill: Path | None = None, *, read_only: bool = False
    ) -> Iterator[DuckDBSession]:
        """Open the file. If another program has it open, wait a while for it to be closed."""
        import duckdb

        began, has_logged = time.monotonic(), False
        with contextlib.ExitStack() as stack:
            while True:
                try:
                    connection = stack.enter_context(
                        duck.connect(spill, path, read_only=read_only, shared=True)
                    )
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
                if not has_logged:
                    log.info("waiting   for %s to close %s", holder, self)
                    has_logged = True
                time.sleep(0.1)
            try:
                yield DuckDBSession(connection)
            except duckdb.Error as error:
                if re.search("No space left|File too large|quota exceeded", str(error)):
                    raise EtlError(
                        f"{self}: {error}. Free some disk space and run again."
                    ) from None
                raise


@contextlib.contextmanager
def _flock(path: Path, wait: Callable[[], None], holder: str = "") -> Iterator[None]:
    """Lock a file and write `holder` into it. Calls `wait` between attempts.

    In a read-only folder a missing lock file is not needed, since no load can run there.
    """
    is_writable = os.access(path if path.exists() else path.parent, os.W_OK)
    if not (is_writable or path.exists()):
        yield
        return
    # NFS locks a file only if it is open for writing.
    with path.open("ab" if is_writable else "rb", buffering=0) as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                wait()
        # A query must still work on a full disk.
        with contextlib.suppress(OSError):
            file.truncate(0)
            file.write(holder.encode(errors="replace"))
        yield


@functools.lru_cache(maxsize=8)
def _read_from_database(warehouse: DuckDB, version: str) -> tuple[list[str], list[StoredReceipt]]:
    """The tables and the valid receipts, cached for each version of the file."""
    with warehouse._session() as session:
        return list(session.marks()), ReceiptTable(session).current()


def _receipts_at(session: Session, places: set[tuple[str, str]]) -> list[StoredReceipt]:
    """The valid receipts of these tables and partitions, and perhaps of others."""
    found = []
    for table in {table for table, _ in places}:
        keys = [key for name, key in places if name == table]
        found += ReceiptTable(session).current(table, keys[0] if len(keys) == 1 else None)
    return found
