"""Reads the warehouse for the pages, without letting a long load hold them up."""

import functools
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any

import pandas as pd
import pyarrow

from etl.core import run
from etl.core.errors import EtlError
from etl.warehouse.base import Warehouse

Frames = dict[str, pd.DataFrame]

FRESH_FOR = timedelta(seconds=10)
# With no load since, only the clock or another program can have changed a reading.
UNCHANGED_FOR = timedelta(minutes=10)
# How long a page waits for new figures when it has older ones to show.
PATIENCE_SECONDS = 0.7


class Tables:
    """One look at a pipeline's warehouse."""

    def __init__(self, pipeline: str) -> None:
        self.warehouse = Warehouse.of(pipeline)
        self.receipts = self.warehouse.receipts()
        self._read: set[str] = set()

    def query(self, table: str, sql: str, **values: Any) -> pd.DataFrame:
        """Run SQL that every warehouse shares. Empty while `table` is not loaded."""
        if not any(name == table for name, _ in self.receipts):
            return pd.DataFrame()
        self._read.add(table)
        return _frame(self.warehouse.query(sql, values))

    def loaded_at(self) -> datetime | None:
        """The newest load into any table that was read."""
        times = (r.built_at for (table, _), r in self.receipts.items() if table in self._read)
        return max(times, default=None)


@dataclass(frozen=True)
class Snapshot:
    frames: Frames
    loaded_at: datetime | None
    read_at: datetime
    # Why newer figures could not be read, if they could not.
    delay: str = ""


class Reader:
    """A page's data. All browsers share one answer, and at most one reading is under way.

    A choice that only filters these frames never waits for the warehouse.
    """

    def __init__(self, pipeline: str, read: Callable[..., Frames]) -> None:
        self._pipeline = pipeline
        self._read = read
        self._last: Snapshot | None = None
        # The loads that the last frames are of, and when the queries ran.
        self._queried: tuple[object, datetime] | None = None
        self._reading: Future[Snapshot] | None = None
        self._lock = threading.Lock()

    def given(self, *values: Hashable) -> "Reader":
        """The reader of `read(tables, *values)`, for a query that depends on a choice."""
        return _given(self, values)

    def snapshot(self) -> Snapshot:
        last = self._last
        if last and abs(datetime.now(UTC) - last.read_at) < FRESH_FOR:
            return last
        earlier, reading = self._reading, self._refresh()
        if last is None:
            return reading.result()
        # A reading that an earlier view gave up on is not waited for again.
        if not wait([reading], 0 if reading is earlier else PATIENCE_SECONDS).done:
            return replace(last, delay="The warehouse is busy.")
        try:
            return reading.result()
        except EtlError as error:
            return replace(last, delay=str(error))

    def prepare(self) -> None:
        """Read ahead of need, so that the page has something to show during a load."""
        self._refresh()

    def _refresh(self) -> Future[Snapshot]:
        with self._lock:
            if self._reading is None or self._reading.done():
                self._reading = Future()
                # Not an executor's thread, which would keep Ctrl-C waiting for a load to end.
                threading.Thread(target=self._fulfil, args=[self._reading], daemon=True).start()
            return self._reading

    def _fulfil(self, reading: Future[Snapshot]) -> None:
        try:
            with run.pinned():
                self._last = self._new_snapshot(Tables(self._pipeline))
            reading.set_result(self._last)
        except Exception as error:
            reading.set_exception(error)

    def _new_snapshot(self, tables: Tables) -> Snapshot:
        loads = tables.warehouse, {place: r.built_at for place, r in tables.receipts.items()}
        now = datetime.now(UTC)
        if self._last and self._queried:
            last_loads, queried_at = self._queried
            if loads == last_loads and abs(now - queried_at) < UNCHANGED_FOR:
                return replace(self._last, read_at=now)
        snapshot = Snapshot(self._read(tables), tables.loaded_at(), datetime.now(UTC))
        self._queried = loads, now
        return snapshot


@functools.lru_cache(maxsize=32)
def _given(reader: Reader, values: tuple[Hashable, ...]) -> Reader:
    return Reader(reader._pipeline, lambda tables: reader._read(tables, *values))


def _frame(table: pyarrow.Table) -> pd.DataFrame:
    """With floats for decimals and times for dates, which is what charts take."""

    def plain(kind: pyarrow.DataType) -> pyarrow.DataType:
        if pyarrow.types.is_decimal(kind):
            return pyarrow.float64()
        return pyarrow.timestamp("us") if pyarrow.types.is_date(kind) else kind

    schema = pyarrow.schema([(column.name, plain(column.type)) for column in table.schema])
    frame: pd.DataFrame = table.cast(schema).to_pandas()
    return frame
