"""What every warehouse can do."""

import abc
import functools
import importlib
import json
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from etl.core import duck
from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.core.settings import warehouse_url
from etl.core.walk import once_per_walk
from etl.warehouse.rows import Portable, Rows
from etl.warehouse.schema import Schema
from etl.warehouse.statement import Dialect

if TYPE_CHECKING:
    import pyarrow

Mode = Literal["replace", "append", "merge"]
# By table name and partition key.
Receipts = dict[tuple[str, str], Receipt]
Chunks = Generator["pyarrow.Table", None, None]

_BACK_ENDS = {
    "duckdb": "etl.warehouse.duckdb:DuckDB",
    "postgresql": "etl.warehouse.postgres:Postgres",
    "postgres": "etl.warehouse.postgres:Postgres",
    "mysql": "etl.warehouse.mysql:MySQL",
    "mariadb": "etl.warehouse.mysql:MySQL",
    "hive": "etl.warehouse.hive:Hive",
}

# Luigi asks each task whether it is complete, and each time all receipts are read.
parse_receipt = functools.lru_cache(maxsize=8192)(Receipt.from_json)


def partition_key(partition: Mapping[str, object]) -> str:
    return json.dumps(partition, sort_keys=True, default=str) if partition else ""


@dataclass(frozen=True)
class Load:
    """One change to a table, or to a partition of it, that commits with its receipt."""

    mode: Mode
    table: str
    rows: Rows
    receipt: Receipt
    scratch: Path
    partition: Mapping[str, object] = field(default_factory=dict)
    # The columns that identify a row. A merge needs them; a replace indexes them for later merges.
    key: Sequence[str] = ()
    # For a merge: the keys of rows to remove, before `rows` are put in.
    deletions: Rows | None = None
    # For an append or a merge: the receipt of the rows that it was worked out against.
    follows: Receipt | None = None

    @property
    def is_whole(self) -> bool:
        return self.mode == "replace" and not self.partition

    def prepared(self) -> tuple[Portable, Portable | None]:
        """The rows to put in, checked, and for a merge the keys to take out first."""
        if self.mode == "merge" and not self.key:
            raise EtlError(f"A merge into {self.table} needs a key.")
        with duck.connect(self.scratch, shared=True) as engine:
            rows = self.rows.portable(engine, self.partition)
            if self.key:
                rows = rows.keyed(engine, self.key, self.scratch)
            if self.mode != "merge":
                return rows, None
            gone: Rows = rows.only(self.key)
            if self.deletions:
                deleted = self.deletions.portable(engine, self.partition).only(self.key)
                gone = Rows(f"{gone.subquery} UNION {deleted.subquery}")
            return rows, gone.portable(engine)

    def receipt_json(self, rows_held: int) -> str:
        """The receipt, with the rows that the table or partition holds afterwards."""
        stored = {"rows": rows_held, "partition": json.loads(partition_key(self.partition) or "{}")}
        return replace(self.receipt, stored=stored).to_json()

    def require_following(self, previous: Receipt | None) -> None:
        if self.follows and self.follows != previous:
            raise EtlError(
                f"{self.table} was dropped or loaded by another run while this one worked out "
                "what to add. Nothing was loaded. Run again."
            )


class Warehouse(abc.ABC):
    """A database that holds tables and their receipts. It keeps no connection between calls."""

    modes: tuple[Mode, ...] = ("replace", "append", "merge")
    dialect: ClassVar[Dialect] = Dialect()

    def __init__(self, url: str) -> None:
        self._url = url

    @staticmethod
    def of(pipeline: str) -> "Warehouse":
        """The warehouse that the settings give a pipeline."""
        return Warehouse.at(warehouse_url(pipeline))

    @staticmethod
    def at(url: str) -> "Warehouse":
        scheme, separator, _ = url.partition("://")
        if not separator or scheme.lower() not in _BACK_ENDS:
            raise EtlError(
                "The warehouse setting should start with duckdb:///, postgresql://, mysql:// "
                "or hive://."
            )
        module, _, name = _BACK_ENDS[scheme.lower()].partition(":")
        warehouse: Warehouse = getattr(importlib.import_module(module), name)(url)
        return warehouse

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Warehouse) and self._url == other._url

    def __hash__(self) -> int:
        return hash(self._url)

    @abc.abstractmethod
    def __str__(self) -> str:
        """Where it is, without a password."""

    @abc.abstractmethod
    def load(self, load: Load) -> int:
        """Apply the change and its receipt in one step. Returns the number of rows written."""

    @abc.abstractmethod
    def settle(self, table: str, partition: Mapping[str, object]) -> None:
        """Wait until the server has finished with any load of a client that was killed."""

    @abc.abstractmethod
    def receipts(self) -> Receipts:
        """Every receipt whose table is still the one it was written for."""

    @abc.abstractmethod
    def forget(self, table: str, partition: Mapping[str, object]) -> None:
        """Void a receipt, so that the next run builds the table or partition again."""

    @abc.abstractmethod
    def tables(self) -> list[str]:
        """The names of all tables and views but etl's bookkeeping."""

    @abc.abstractmethod
    def columns(self, table: str) -> Schema:
        """A table's columns. Empty if there is no such table."""

    @abc.abstractmethod
    def matching(
        self, table: str, keys: Rows, scratch: Path, partition: Mapping[str, object] | None = None
    ) -> Rows:
        """A copy of the table's rows that equal a row of `keys` in all of its columns."""

    @abc.abstractmethod
    def _select(self, statement: str) -> Chunks:
        """Run a query in this warehouse's dialect, where it can change nothing."""

    def receipt(self, table: str, partition: Mapping[str, object]) -> Receipt | None:
        receipts = once_per_walk(("receipts", self), self.receipts)
        return receipts.get((table, partition_key(partition)))

    def dropped(self) -> list[tuple[str, Receipt]]:
        """The receipts of rows that went with a dropped table and are not back, with its name."""
        return []

    def give_up(self, table: str, partition: Mapping[str, object]) -> None:  # noqa: B027
        """Remove one of the receipts that `dropped()` lists."""

    def cannot(self, mode: Mode, table: str) -> EtlError:
        return EtlError(
            f"{table} needs {mode}, which {self} cannot do. "
            "Give its pipeline another warehouse in the settings."
        )

    def query(self, sql: str, values: Mapping[str, Any] | None = None) -> "pyarrow.Table":
        """Run one statement read-only, binding `$name` to `values`. Names quote as `"name"`."""
        import pyarrow

        first, *rest = self.stream(sql, values)
        return (
            pyarrow.concat_tables([first, *rest], promote_options="permissive") if rest else first
        )

    def stream(self, sql: str, values: Mapping[str, Any] | None = None) -> Chunks:
        """As `query`, in one or more chunks, for a result that may not fit in memory."""
        from etl.warehouse.results import uniform

        for chunk in self._select(self.dialect.read_only(sql, values or {})):
            yield uniform(chunk)

    def count(self, table: str, partition: Mapping[str, object]) -> int:
        """The rows that a table or partition holds now."""
        name, within = self.dialect.name(table), self.dialect.within(partition)
        [counted] = self._select(f"SELECT count(*) FROM {name} t WHERE {within}")
        return int(counted[0][0].as_py())
