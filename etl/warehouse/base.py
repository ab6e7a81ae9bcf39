"""What every warehouse can do."""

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

# By table name and partition key.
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

# What stands for each in an environment.
_OVERLAYS = {
    "DuckDB": "etl.warehouse.environments.duckdb",
    "Postgres": "etl.warehouse.environments.postgres",
    "MySQL": "etl.warehouse.environments.mysql",
}

# A receipt is read many times in a run.
parse_receipt = functools.lru_cache(maxsize=8192)(Receipt.from_json)


class Warehouse(abc.ABC):
    """A database that holds tables and their receipts. It keeps no connection between calls."""

    modes: tuple[Mode, ...] = ("replace", "append", "merge")
    dialect: ClassVar[Dialect] = Dialect()

    def __init__(self, url: str) -> None:
        self._url = url
        # The pipeline whose setting names it. A receipt holds that in place of the URL.
        self.pipeline: str | None = None
        self.loads_committed = 0
        # In an environment, the warehouse below its own tables.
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
        """Where it is, without a password."""

    @abc.abstractmethod
    def _commit(self, loads: Sequence[PreparedLoad]) -> int: ...

    @abc.abstractmethod
    def wait_for_writes(self, table: str, partition: Mapping[str, object]) -> None:
        """Wait until the server has finished with any load of a client that was killed."""

    @abc.abstractmethod
    def receipts(self, table: str | None = None) -> Receipts:
        """Every receipt, or one table's, whose table is still the one it was written for."""

    @abc.abstractmethod
    def receipt(self, table: str, partition: Mapping[str, object]) -> Receipt | None: ...

    @abc.abstractmethod
    def void_receipt(self, table: str, partition: Mapping[str, object]) -> None:
        """Void a receipt, so that the next run builds the table or partition again."""

    @abc.abstractmethod
    def tables(self) -> list[str]:
        """The names of all tables and views but etl's bookkeeping."""

    @abc.abstractmethod
    def _columns(self, table: str) -> Schema: ...

    @abc.abstractmethod
    def _matching(
        self, table: str, keys: Rows | None, scratch: Path, partition: Mapping[str, object]
    ) -> Rows: ...

    @abc.abstractmethod
    def _select(self, statement: str) -> Chunks:
        """Run a query in this warehouse's dialect, where it can change nothing."""

    def commit(self, loads: Sequence[PreparedLoad]) -> int:
        """Commit the changes with their receipts, together if it can. Returns the rows written."""
        self.loads_committed += 1
        return self._commit(loads)

    def rebuild(self, loads: Sequence[PreparedLoad]) -> int:
        """Make these partitions all that their table holds, in one step. Returns the rows written.

        The table gets their columns in place of those that it had, and keeps what users added.
        """
        raise EtlError(
            f"The columns of {loads[0].load.table} have changed, and {self} cannot rebuild a table "
            "in one step. Drop the table, and fill it again with `etl verify --repair`."
        )

    def keep_copy(self, table: str, name: str) -> None:
        """Copy a table's rows to a new table, which etl does not own."""
        raise EtlError(f"{self} cannot keep a copy of {table}. Copy it yourself, and drop it.")

    def last_receipt(self, table: str, partition: Mapping[str, object]) -> Receipt | None:
        """Of the rows that a partition holds, even if it was voided."""
        return self.receipt(table, partition)

    def count_partitions(self, table: str) -> int:
        """Those that have a receipt."""
        return len(self.receipts(table))

    def last_receipts(self, table: str) -> list[Receipt]:
        """The last receipt of each partition that the table holds, even one that was voided."""
        return list(self.receipts(table).values())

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
        """A copy of the table's rows that equal a row of `keys` in all its columns, or of all."""
        self.note_read(TableName.of(table))
        return self._matching(table, keys, scratch, partition or {})

    def relation(self, table: str) -> str:
        """What to read a table from in this run: its name, or a subquery that needs an alias."""
        return self.dialect.name(table)

    def redirect_tables(self, statement: str) -> str:
        """A statement for `writing()`, with each table's `relation()` in the place of its name."""
        return statement

    def environment_columns(self, table: str) -> Schema:
        """In an environment, those of its own table, which may hold only some partitions."""
        return {}

    def is_own(self, table: str, partition: Mapping[str, object]) -> bool:
        """False if an environment reads these rows from production."""
        return True

    def drop_own(self, table: str, partition: Mapping[str, object]) -> None:
        raise EtlError(f"{table} is production's.")

    def lost_receipts(self) -> list[tuple[str, Receipt]]:
        """The receipts of rows that went with a dropped or emptied table, with its name."""
        return []

    def remove_lost_receipt(self, table: str, partition: Mapping[str, object]) -> None:  # noqa: B027
        """Remove one of the receipts that `lost_receipts()` lists."""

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
        from etl.warehouse.arrow_results import uniform

        statement = self.dialect.read_only(sql, values or {})
        for table in tables_named(sql):
            self.note_read(table)
        for chunk in self._select(statement):
            yield uniform(chunk)

    def select(self, statement: str) -> Chunks:
        """The rows of a statement that is spelled for this warehouse, in their own types."""
        return self._select(statement)

    def is_own_schema(self, qualifier: str) -> bool:
        """Whether this, written before a table's name, is where etl's tables are."""
        asking = f"SELECT {self.dialect.own_schema} AS own"
        own = run.current().once((self, "own schema"), lambda: self.row(asking)[0])
        return bool(qualifier.rpartition(".")[2] == own)

    def row(self, sql: str, values: Mapping[str, Any] | None = None) -> list[Any]:
        """The values of the one row that a query gives."""
        return [column[0].as_py() for column in self.query(sql, values).columns]

    def count(self, table: str, partition: Mapping[str, object]) -> int:
        """The rows that a table or partition holds now."""
        self.note_read(TableName.of(table))
        name, within = self.dialect.name(table), self.dialect.within(partition)
        [counted] = self._select(f"SELECT count(*) FROM {name} t WHERE {within}")
        return int(counted[0][0].as_py())

    def checksum(self, spelled: str) -> str:
        """A digest of the rows of any table or view, named as in a query. It reads them all."""
        source = self.dialect.read_only(f"FROM {spelled}", {})
        [empty] = self._select(f"SELECT * {source} LIMIT 0")
        row = self.dialect.row_hash(list(map(self.dialect.name, empty.column_names)))
        [totals] = self._select(f"SELECT count(*) AS n, sum({row}) AS total {source}")
        return digest([empty.column_names, totals.to_pylist()])

    def note_read(self, table: TableName) -> None:
        name = f"{self.pipeline}:{table.name}"
        observation.note("table", name, lambda: observation.class_of("table").at(self, table))
