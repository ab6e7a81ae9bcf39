"""The interface that every warehouse implements, and the choice of one by its URL."""

import abc
import functools
import importlib
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

from etl.core import environment, observation, run
from etl.core.digests import digest
from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.core.settings import warehouse_url
from etl.sources.rows import Rows
from etl.warehouse.dialect import Dialect
from etl.warehouse.prepared_load import Mode, PreparedLoad
from etl.warehouse.schema import Schema
from etl.warehouse.sql_tokens import TableName, tables_named

if TYPE_CHECKING:
    import pyarrow

# Receipts by table name and partition key.
Receipts = dict[tuple[str, str], Receipt]
Chunks = Generator["pyarrow.Table", None, None]

_BACK_ENDS = {
    "duckdb": "etl.warehouse.duckdb.warehouse:DuckDB",
    "postgresql": "etl.warehouse.postgres.warehouse:Postgres",
    "postgres": "etl.warehouse.postgres.warehouse:Postgres",
    "mysql": "etl.warehouse.mysql.warehouse:MySQL",
    "mariadb": "etl.warehouse.mysql.warehouse:MySQL",
    "hive": "etl.warehouse.hive.warehouse:Hive",
}

# For each back end, the module of the class that takes its place in an environment.
_OVERLAYS = {
    "DuckDB": "etl.warehouse.environments.duckdb",
    "Postgres": "etl.warehouse.environments.postgres",
    "MySQL": "etl.warehouse.environments.mysql",
}

# Cached, since a run reads the same receipt many times.
parse_receipt = functools.lru_cache(maxsize=8192)(Receipt.from_json)


class Warehouse(abc.ABC):
    """A database that holds tables and their receipts. It keeps no connection between calls."""

    modes: tuple[Mode, ...] = ("replace", "append", "merge")
    dialect: ClassVar[Dialect] = Dialect()

    def __init__(self, url: str) -> None:
        self._url = url
        # The pipeline whose setting names this warehouse. Receipts store it instead of the URL.
        self.pipeline: str | None = None
        # Part of the key of cached look-ups, so that each load invalidates them.
        self.loads_committed = 0
        # In an environment, this is replaced by the production warehouse.
        self.production = self

    @staticmethod
    def of(pipeline: str) -> "Warehouse":
        """The warehouse that the settings give a pipeline."""

        def make() -> Warehouse:
            warehouse = Warehouse.at(warehouse_url(pipeline))
            warehouse.pipeline = warehouse.production.pipeline = pipeline
            return warehouse

        return run.current().once((Warehouse, pipeline), make)

    @staticmethod
    def at(url: str) -> "Warehouse":
        """The warehouse at a URL, such as `postgresql://user@host/database`."""
        scheme, separator, _ = url.partition("://")
        if not separator or scheme.lower() not in _BACK_ENDS:
            raise EtlError(
                "The warehouse setting should start with duckdb:///, postgresql://, mysql:// "
                "or hive://."
            )
        module, _, name = _BACK_ENDS[scheme.lower()].partition(":")
        warehouse: Warehouse = getattr(importlib.import_module(module), name)(url)
        if not environment.name():
            return warehouse
        if name not in _OVERLAYS:
            raise EtlError(
                f"{warehouse} cannot hold an environment: only DuckDB, PostgreSQL and MySQL can. "
                "To try a change, use a copy of the data folder and another warehouse."
            )
        overlay = getattr(importlib.import_module(_OVERLAYS[name]), f"{name}Overlay")
        return cast(Warehouse, overlay(warehouse, environment.name()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Warehouse) and self._url == other._url

    def __hash__(self) -> int:
        return hash(self._url)

    @abc.abstractmethod
    def __str__(self) -> str:
        """The warehouse's location for messages, without its password."""

    @abc.abstractmethod
    def _commit(self, loads: Sequence[PreparedLoad]) -> int: ...

    @abc.abstractmethod
    def _rebuild(self, loads: Sequence[PreparedLoad]) -> int: ...

    @abc.abstractmethod
    def wait_for_writes(self, table: str, partition: Mapping[str, object]) -> None:
        """Wait until the server has committed or rolled back any load of a killed client."""

    @abc.abstractmethod
    def receipts(self, table: str | None = None) -> Receipts:
        """The valid receipts of all tables, or of one. Dropping a table invalidates them."""

    @abc.abstractmethod
    def receipt(self, table: str, partition: Mapping[str, object]) -> Receipt | None:
        """The valid receipt of a table or partition, if it has one."""

    @abc.abstractmethod
    def void_receipt(self, table: str, partition: Mapping[str, object]) -> None:
        """Mark a receipt as invalid, so that the next run builds its rows again."""

    @abc.abstractmethod
    def tables(self) -> list[str]:
        """The names of all tables and views, except etl's internal ones."""

    @abc.abstractmethod
    def _columns(self, table: str) -> Schema: ...

    @abc.abstractmethod
    def _matching(
        self, table: str, keys: Rows | None, scratch: Path, partition: Mapping[str, object]
    ) -> Rows: ...

    @abc.abstractmethod
    def _select(self, statement: str) -> Chunks:
        """Run a query that is already in this warehouse's dialect, read-only."""

    def commit(self, loads: Sequence[PreparedLoad]) -> int:
        """Commit the loads with their receipts. Returns the number of rows written.

        They commit in one transaction where the warehouse allows it.
        """
        self.loads_committed += 1
        return self._commit(loads)

    def rebuild(self, loads: Sequence[PreparedLoad]) -> int:
        """Replace a whole table with these partitions, in one step. Returns the rows written.

        The table gets the columns of the new rows, and keeps what users have added to it.
        """
        self.loads_committed += 1
        return self._rebuild(loads)

    @abc.abstractmethod
    def keep_copy(self, table: str, name: str) -> None:
        """Copy a table's rows to a new table called `name`, which etl does not manage."""

    def last_receipt(self, table: str, partition: Mapping[str, object]) -> Receipt | None:
        """The receipt of the rows that a partition holds now, even if it was voided."""
        return self.receipt(table, partition)

    def count_partitions(self, table: str) -> int:
        """How many of the table's partitions have a valid receipt."""
        return len(self.receipts(table))

    @abc.abstractmethod
    def last_receipts(self, table: str) -> list[Receipt]:
        """The receipt of each partition that the table holds, including voided ones."""

    def columns(self, table: str) -> Schema:
        """A table's columns. Empty if there is no such table."""
        self.note_read(TableName.of(table))
        return self._columns(table)

    def loaded_columns(self, table: str, partition: Mapping[str, object]) -> Schema:
        """A table's columns without those that users have added."""
        return self.columns(table)

    def matching(
        self,
        table: str,
        keys: Rows | None,
        scratch: Path,
        partition: Mapping[str, object] | None = None,
    ) -> Rows:
        """Copy to `scratch` the table's rows that match a row of `keys`, or all if it is None."""
        self.note_read(TableName.of(table))
        return self._matching(table, keys, scratch, partition or {})

    def relation(self, table: str) -> str:
        """The SQL that reads a table: its name, or in an environment perhaps a subquery.

        A subquery needs an alias.
        """
        return self.dialect.name(table)

    def redirect_tables(self, statement: str) -> str:
        """The statement with each table's name replaced by its `relation()`."""
        return statement

    def environment_columns(self, table: str) -> Schema:
        """The columns of the environment's copy of a table. Empty if there is no such copy."""
        return {}

    def is_own(self, table: str, partition: Mapping[str, object]) -> bool:
        """False if this is an environment that reads the table or partition from production."""
        return True

    def drop_own(self, table: str, partition: Mapping[str, object]) -> None:
        """Drop the environment's copy of a table or partition, so that production's is read."""
        raise EtlError(f"{table} belongs to production, so it was not dropped.")

    def lost_receipts(self) -> list[tuple[str, Receipt]]:
        """The table name and receipt of all rows lost when a table was dropped or emptied."""
        return []

    def remove_lost_receipt(self, table: str, partition: Mapping[str, object]) -> None:  # noqa: B027
        """Remove one of the receipts that `lost_receipts()` lists."""

    def cannot(self, mode: Mode, table: str) -> EtlError:
        """The error for a load whose mode this warehouse does not support."""
        return EtlError(
            f"{table} needs {mode}, which {self} cannot do. "
            "Give its pipeline another warehouse in the settings."
        )

    def query(self, sql: str, values: Mapping[str, Any] | None = None) -> "pyarrow.Table":
        """Run one statement read-only, binding `$name` to `values`. Names quote as `"name"`."""
        import pyarrow

        first, *rest = self.stream(sql, values)
        if not rest:
            return first
        return pyarrow.concat_tables([first, *rest], promote_options="permissive")

    def stream(self, sql: str, values: Mapping[str, Any] | None = None) -> Chunks:
        """Like `query()`, but yields chunks, for a result that may not fit in memory."""
        from etl.warehouse.arrow_results import uniform

        statement = self.dialect.read_only(sql, values or {})
        for table in tables_named(sql):
            self.note_read(table)
        for chunk in self._select(statement):
            yield uniform(chunk)

    def select(self, statement: str) -> Chunks:
        """Run a query in this warehouse's own dialect, and leave the result's types as they are."""
        return self._select(statement)

    def is_own_schema(self, qualifier: str) -> bool:
        """Whether `qualifier`, written before a table's name, is the schema of etl's tables."""
        sql = f"SELECT {self.dialect.own_schema} AS own"
        own = run.current().once((self, "own schema"), lambda: self.row(sql)[0])
        return bool(qualifier.rpartition(".")[2] == own)

    def row(self, sql: str, values: Mapping[str, Any] | None = None) -> list[Any]:
        """The values of a query's single row."""
        return [column[0].as_py() for column in self.query(sql, values).columns]

    def count(self, table: str, partition: Mapping[str, object]) -> int:
        """The number of rows that a table or partition holds now."""
        self.note_read(TableName.of(table))
        name, within = self.dialect.name(table), self.dialect.within(partition)
        [counted] = self._select(f"SELECT count(*) FROM {name} t WHERE {within}")
        return int(counted[0][0].as_py())

    def checksum(self, table_sql: str) -> str:
        """A digest of all rows of any table or view. `table_sql` is its name as in a query."""
        source = self.dialect.read_only(f"FROM {table_sql}", {})
        [empty] = self._select(f"SELECT * {source} LIMIT 0")
        row = self.dialect.row_hash(list(map(self.dialect.name, empty.column_names)))
        [totals] = self._select(f"SELECT count(*) AS n, sum({row}) AS total {source}")
        return digest([empty.column_names, totals.to_pylist()])

    def note_read(self, table: TableName) -> None:
        """Record that the running build depends on this table."""
        name = f"{self.pipeline}:{table.name}"
        observation.note("table", name, lambda: observation.class_of("table").at(self, table))
