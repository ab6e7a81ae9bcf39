"""Reads the warehouse for the pages, without letting a long load hold them up."""

import functools
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Generic, TypeVar

import pandas as pd
import pyarrow

from etl.core import run
from etl.core.errors import EtlError
from etl.warehouse.base import Warehouse

T = TypeVar("T")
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
class Snapshot(Generic[T]):
    value: T
    read_at: datetime
    # Why a newer value could not be read, if it could not.
    delay: str = ""


class Shared(Generic[T]):
    """Something slow to read. All browsers share one answer, and one reading at a time."""

    def __init__(self, compute: Callable[[], T]) -> None:
        self._compute = compute
        self._last: Snapshot[T] | None = None
        self._reading: Future[Snapshot[T]] | None = None
        self._lock = threading.Lock()

    def snapshot(self) -> Snapshot[T]:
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

    def _refresh(self) -> Future[Snapshot[T]]:
        with self._lock:
            if self._reading is None or self._reading.done():
                self._reading = in_background(self._read_now)
            return self._reading

    def _read_now(self) -> Snapshot[T]:
        self._last = Snapshot(self._compute(), datetime.now(UTC))
        return self._last


class Reader(Shared[Frames]):
    """A page's data. A choice that only filters these frames never waits for the warehouse."""

    def __init__(self, pipeline: str, read: Callable[..., Frames]) -> None:
        super().__init__(self._frames)
        self._pipeline = pipeline
        self._read = read
        # The loads that the last frames are of, and when the queries ran.
        self._queried: tuple[object, datetime] | None = None
        # The newest load into any table that was read.
        self.loaded_at: datetime | None = None

    def given(self, *values: Hashable) -> "Reader":
        """The reader of `read(tables, *values)`, for a query that depends on a choice."""
        return _given(self, values)

    def _frames(self) -> Frames:
        tables, now = Tables(self._pipeline), datetime.now(UTC)
        loads = tables.warehouse, {place: r.built_at for place, r in tables.receipts.items()}
        if self._last and self._queried:
            last_loads, queried_at = self._queried
            if loads == last_loads and abs(now - queried_at) < UNCHANGED_FOR:
                return self._last.value
        frames = self._read(tables)
        self._queried, self.loaded_at = (loads, now), tables.loaded_at()
        return frames


def in_background(compute: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def fulfil() -> None:
        try:
            with run.pinned():
                future.set_result(compute())
        except Exception as error:
            future.set_exception(error)

    # Not an executor's thread, which would keep Ctrl-C waiting for a load to end.
    threading.Thread(target=fulfil, daemon=True).start()
    return future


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
