"""What every warehouse can do."""

import abc
import importlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.core.settings import warehouse_url
from etl.warehouse.rows import Rows, Schema

if TYPE_CHECKING:
    import pyarrow

Mode = Literal["replace", "append", "merge"]
# By table name and partition key.
Receipts = dict[tuple[str, str], Receipt]

_BACK_ENDS = {
    "duckdb": "etl.warehouse.duckdb:DuckDB",
    "postgresql": "etl.warehouse.postgres:Postgres",
    "postgres": "etl.warehouse.postgres:Postgres",
    "mysql": "etl.warehouse.mysql:MySQL",
    "mariadb": "etl.warehouse.mysql:MySQL",
    "hive": "etl.warehouse.hive:Hive",
}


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

    def receipt_json(self, rows_held: int) -> str:
        """The receipt, with the rows that the table or partition holds afterwards."""
        stored = {"rows": rows_held, "partition": json.loads(partition_key(self.partition) or "{}")}
        return replace(self.receipt, stored=stored).to_json()


class Warehouse(abc.ABC):
    """A database that holds tables and their receipts. It keeps no connection between calls."""

    modes: tuple[Mode, ...] = ("replace", "append", "merge")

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

    @abc.abstractmethod
    def __str__(self) -> str:
        """Where it is, without a password."""

    @abc.abstractmethod
    def load(self, load: Load) -> int:
        """Apply the change and its receipt in one step. Returns the number of rows written."""

    @abc.abstractmethod
    def receipts(self) -> Receipts:
        """Every receipt whose table is still the one it was written for, read with one query."""

    @abc.abstractmethod
    def forget(self, table: str, partition: str) -> None:
        """Void a receipt, so that the next run builds the table or partition again."""

    @abc.abstractmethod
    def columns(self, table: str) -> Schema:
        """A table's columns. Empty if there is no such table."""

    @abc.abstractmethod
    def query(self, sql: str, values: Mapping[str, Any] | None = None) -> "pyarrow.Table":
        """Run one statement read-only, binding `$name` to `values`. Names quote as `"name"`."""

    @abc.abstractmethod
    def matching(self, table: str, keys: Rows, scratch: Path) -> Rows:
        """A copy of the table's rows that equal a row of `keys` in all of its columns."""
