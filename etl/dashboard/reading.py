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
# How long a result is kept if no load has happened. The clock or another program may change it.
UNCHANGED_FOR = timedelta(minutes=10)
# How long a page waits for new figures when it has older ones to show.
PATIENCE_SECONDS = 0.7


class Tables:
    """Queries a pipeline's warehouse, for a page's `read` function."""

    def __init__(self, pipeline: str) -> None:
        self.warehouse = Warehouse.of(pipeline)
        self.receipts = self.warehouse.receipts()
        self._read: set[str] = set()

    def query(self, table: str, sql: str, **values: Any) -> pd.DataFrame:
        """Run a query in SQL that every warehouse accepts. Empty if `table` is not loaded yet."""
        if not any(name == table for name, _ in self.receipts):
            return pd.DataFrame()
        self._read.add(table)
        return _frame(self.warehouse.query(sql, values))

    def loaded_at(self) -> datetime | None:
        """Return the time of the newest load into any table that was queried."""
        times = (r.built_at for (table, _), r in self.receipts.items() if table in self._read)
        return max(times, default=None)


@dataclass(frozen=True)
class Snapshot(Generic[T]):
    value: T
    read_at: datetime
    # Why a newer value could not be read, if it could not.
    delay: str = ""


class Shared(Generic[T]):
    """A cache of a value that is slow to read. All browsers share it, and one reads at a time."""

    def __init__(self, compute: Callable[[], T]) -> None:
        self._compute = compute
        self._last: Snapshot[T] | None = None
        self._reading: Future[Snapshot[T]] | None = None
        self._lock = threading.Lock()

    def snapshot(self) -> Snapshot[T]:
        """Return a fresh value if one can be read soon, and otherwise the last one."""
        last = self._last
        if last and abs(datetime.now(UTC) - last.read_at) < FRESH_FOR:
            return last
        earlier, reading = self._reading, self._refresh()
        if last is None:
            return reading.result()
        # Do not wait again for a read that an earlier view has given up on.
        if not wait([reading], 0 if reading is earlier else PATIENCE_SECONDS).done:
            return replace(last, delay="The warehouse is busy.")
        try:
            return reading.result()
        except EtlError as error:
            return replace(last, delay=str(error))

    def prepare(self) -> None:
        """Start reading now, so that the page has something to show if a load begins."""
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
        # The warehouse's loads at the time of the last queries, and that time.
        self._queried: tuple[object, datetime] | None = None
        # The newest load into any table that was read.
        self.loaded_at: datetime | None = None

    def given(self, *values: Hashable) -> "Reader":
        """Return a reader of `read(tables, *values)`, for a query that depends on a choice."""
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
    """Call a function in a daemon thread, and return its future."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            with run.pinned():
                future.set_result(compute())
        except Exception as error:
            future.set_exception(error)

    # An executor's thread would keep Ctrl-C waiting until a load has ended.
    threading.Thread(target=work, daemon=True).start()
    return future


@functools.lru_cache(maxsize=32)
def _given(reader: Reader, values: tuple[Hashable, ...]) -> Reader:
    return Reader(reader._pipeline, lambda tables: reader._read(tables, *values))


def _frame(table: pyarrow.Table) -> pd.DataFrame:
    """Convert to pandas, with floats for decimals and timestamps for dates, as charts need."""

    def plain(kind: pyarrow.DataType) -> pyarrow.DataType:
        if pyarrow.types.is_decimal(kind):
            return pyarrow.float64()
        return pyarrow.timestamp("us") if pyarrow.types.is_date(kind) else kind

    schema = pyarrow.schema([(column.name, plain(column.type)) for column in table.schema])
    frame: pd.DataFrame = table.cast(schema).to_pandas()
    for place, column in enumerate(table.columns):
        values = frame.iloc[:, place]
        became_float = values.dtype == float and not pyarrow.types.is_floating(column.type)
        # A float would change the last digits of a number this long, such as a 64-bit id.
        if became_float and values.abs().max() >= 2**53:
            frame.isetitem(place, pd.arrays.ArrowExtensionArray(column))
    return frame
