"""One connection to a database that has transactions."""

import abc
import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from etl.core.errors import EtlError
from etl.sources.rows import Rows
from etl.warehouse.base import Chunks
from etl.warehouse.built_rows import BuiltRows
from etl.warehouse.dialect import Dialect
from etl.warehouse.schema import DECIMAL, Schema, is_unbounded, match_columns
from etl.warehouse.table_mark import TableMark

# A temporary table of keys to look up or to delete.
KEYS = "_etl_keys"
COPY_PREFIX = "_etl_new_"
INDEX_PREFIX = "_etl_key_"


class Session(abc.ABC):
    """The operations that each database does in its own way.

    In an SQL condition that a method takes or returns, the table being loaded has the alias `t`.
    """

    dialect: ClassVar[Dialect]
    # The database's names for the types of `Schema`, where they differ.
    types: ClassVar[Mapping[str, str]] = {}
    # What follows the name in the CREATE TABLE of the receipts.
    receipts_definition: ClassVar[str]
    # False if CREATE, ALTER and RENAME commit the transaction that they are in.
    defines_in_transactions: ClassVar[bool] = True
    # How many partitions one transaction may create or drop.
    most_new_partitions: ClassVar[int] = sys.maxsize
    # The clause that makes a SELECT lock its rows.
    for_update: ClassVar[str] = "FOR UPDATE"
    # The condition that two values differ, where NULL equals NULL.
    differs: ClassVar[str] = "{} IS DISTINCT FROM {}"

    def __init__(self) -> None:
        # The table name and partition key of each receipt that this session wrote or removed.
        self.changed_receipts: set[tuple[str, str]] = set()

    # Statements

    @abc.abstractmethod
    def run(self, sql: str) -> Sequence[Any]:
        """Execute a statement, and return its rows."""

    @abc.abstractmethod
    def change(self, sql: str) -> int:
        """Execute a statement, and return how many rows it changed."""

    @abc.abstractmethod
    def forbid_writes(self) -> None:
        """Make the rest of the session read-only."""

    @abc.abstractmethod
    def select(self, statement: str) -> Chunks:
        """Run a query, and yield its rows in chunks."""

    def copy_out(self, select: str, schema: Schema, path: Path) -> None:
        """Write a query's rows as Parquet."""
        import pyarrow.parquet

        from etl.warehouse.arrow_results import arrow_schema

        types = arrow_schema(schema)
        with pyarrow.parquet.ParquetWriter(path, types) as writer:
            for chunk in self.select(select):
                writer.write_table(chunk.cast(types))

    # Transactions and locks. The server keeps a lock until it has finished the transaction, even
    # that of a client that was killed.

    @abc.abstractmethod
    def commit(self) -> None:
        """Commit, and release all locks."""

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit at the end of the block. After an error, closing the connection rolls back."""
        yield
        self.commit()

    @abc.abstractmethod
    def lock(self, table: str, part: str) -> None:
        """Take an exclusive advisory lock on a named part of the table, such as a partition."""

    @abc.abstractmethod
    def lock_loads(self, table: str, *, shared: bool) -> None:
        """Take the table's advisory lock: shared to load a partition, else exclusive."""

    def lock_readers(self, tables: Sequence[str]) -> None:  # noqa: B027
        """Lock the tables against readers too, if the database can do so within a transaction."""

    def alter(self, table: str, statement: str) -> None:
        """Execute a statement that needs an exclusive lock on the table."""
        self.lock_readers([table])
        self.run(statement)

    def try_alter(self, table: str, statement: str) -> bool:
        """Like `alter()`, but returns False instead of waiting if the table is in use."""
        self.run(statement)
        return True

    # Tables

    @abc.abstractmethod
    def marks(self, *tables: str) -> dict[str, str]:
        """For each of these tables and views that exists, the text in which a mark would be.

        With no arguments, it lists all tables and views.
        """

    @abc.abstractmethod
    def columns(self, table: str) -> Schema:
        """A table's columns."""

    @abc.abstractmethod
    def create(self, table: str, schema: Schema, mark: TableMark) -> None:
        """Create an empty table with this mark."""

    @abc.abstractmethod
    def result_columns(self, select: str) -> list[tuple[str, str]]:
        """The names of a query's columns, each with the type that a table would store it as."""

    def create_as(self, table: str, select: str, schema: Schema, mark: TableMark) -> bool:
        """Create a table of a query's rows. Returns whether it may be renamed to `mark.table`."""
        self.create(table, schema, mark)
        self.copy_within(table, select, list(schema))
        return True

    def drop(self, table: str) -> None:
        self.run(f"DROP TABLE IF EXISTS {self.dialect.name(table)}")

    def readable_types(self, table: str, schema: Schema) -> Schema:
        """The types for `copy_out()`. A wide decimal gets 38 digits if it fits, else DOUBLE."""
        types = dict(schema)
        for column, kind in schema.items():
            if is_unbounded(kind):
                name, declared = self.dialect.name(column), DECIMAL.fullmatch(kind)
                places = declared[2] if declared else f"coalesce(max(scale({name})), 0)"
                [(scale, largest)] = self.run(
                    f"SELECT {places}, max(abs({name})) FROM {self.dialect.name(table)}"
                )
                fits = scale < 38 and (largest or 0) < 10 ** (38 - scale)
                types[column] = f"DECIMAL(38,{scale})" if fits else "DOUBLE"
        return types

    @abc.abstractmethod
    def index(self, table: str, mark: TableMark, key: Schema) -> None:
        """Create an index on the key, unless there is one."""

    def add_partition(  # noqa: B027
        self, table: str, mark: TableMark, partition: Mapping[str, object]
    ) -> None:
        """Create a partition, in a database that has native partitions."""

    def add_columns(self, table: str, added: Schema, order: Sequence[str]) -> None:
        """Add columns, at their positions in `order` if the database can place them."""
        for definition in self.definitions(added):
            self.alter(table, f"ALTER TABLE {self.dialect.name(table)} ADD COLUMN {definition}")

    def swap(self, copy: str, table: str, exists: bool) -> None:
        """Rename `copy` to `table`, and drop the old table if it `exists`."""
        if exists:
            self.run(f"DROP TABLE {self.dialect.name(table)}")
        self.run(f"ALTER TABLE {self.dialect.name(copy)} RENAME TO {self.dialect.name(table)}")

    def drop_abandoned_copies(self) -> None:  # noqa: B027
        """Drop the copies that failed loads left, in a database that cannot roll back a CREATE."""

    def keep_copy(self, table: str, name: str) -> None:
        copy, source = self.dialect.name(name), self.dialect.name(table)
        self.run(f"CREATE TABLE {copy} AS SELECT * FROM {source}")

    # Rows

    def insert(self, table: str, rows: Rows, columns: Sequence[str]) -> int:
        """Insert rows into these columns, and return how many there were."""
        if not isinstance(rows, BuiltRows):
            return self.send(table, rows, columns)
        count = self.copy_within(table, rows.sql, columns)
        if count != rows.contents.rows:
            raise EtlError("The new rows were altered before they were published. Run again.")
        return count

    @abc.abstractmethod
    def send(self, table: str, rows: Rows, columns: Sequence[str]) -> int:
        """Insert rows that are outside the database, and return how many there were."""

    def copy_within(self, table: str, select: str, columns: Sequence[str]) -> int:
        """Insert the result of a query that this database runs."""
        return self.change(
            f"INSERT INTO {self.dialect.name(table)} ({self.names(columns)}) {select}"
        )

    @abc.abstractmethod
    def create_temporary(self, name: str, schema: Schema, key: Schema) -> None:
        """Create or replace a temporary table, which lasts at least for the transaction."""

    def analyze(self, table: str) -> None:  # noqa: B027
        """Tell the planner about a temporary table's new rows."""

    def hold_keys(self, keys: Rows, columns: Sequence[str], into: str = KEYS) -> None:
        """Put `keys` in a temporary table, whose columns get these names."""
        schema = dict(zip(columns, keys.columns.values(), strict=True))
        self.create_temporary(into, schema, schema)
        self.insert(into, keys, columns)
        self.analyze(into)

    def fill(
        self,
        table: str,
        mark: TableMark,
        partition: Mapping[str, object],
        rows: Rows,
        schema: Schema,
    ) -> int:
        """Insert a partition's rows into a table whose columns are `schema`."""
        return self.insert(table, rows, match_columns(list(rows.columns), schema, mark.table))

    def delete(self, mark: TableMark, condition: str, key: Schema, held_in: str) -> int:
        """Delete the rows that meet the condition, and return how many there were.

        With a `key`, the condition may refer to the table of keys `held_in` as `k`.
        """
        using = f"USING {held_in} k" if key else ""
        return self.change(
            f"DELETE FROM {self.dialect.name(mark.table)} t {using} WHERE {condition}"
        )

    def update(self, table: str, source: str, columns: Sequence[str], condition: str) -> None:
        """Set these columns from the table `source`, which has the alias `n` in the condition."""
        values = ", ".join(f"{name} = n.{name}" for name in map(self.dialect.name, columns))
        self.run(
            f"UPDATE {self.dialect.name(table)} t SET {values} FROM {source} n WHERE {condition}"
        )

    def has_row(self, table: str, condition: str) -> bool:
        name = self.dialect.name(table)
        return bool(self.run(f"SELECT 1 FROM {name} t WHERE {condition} LIMIT 1"))

    def is_empty(self, table: str, partition: Mapping[str, object]) -> bool:
        """Whether a table or partition has no rows.

        A read-only session does not wait for a locked table, and returns False.
        """
        return not self.has_row(table, self.dialect.within(partition))

    # Pieces of SQL

    def names(self, columns: Sequence[str] | Schema) -> str:
        return ", ".join(map(self.dialect.name, columns))

    def definitions(self, schema: Schema) -> list[str]:
        return [
            f"{self.dialect.name(c)} {self.types.get(kind, kind)}" for c, kind in schema.items()
        ]

    def same(
        self, partition: Mapping[str, object], key: Sequence[str] | Schema, other: str = "k"
    ) -> str:
        """The condition that a row of `t` is in the partition, and has the same key as `other`."""
        tests = [f"t.{name} = {other}.{name}" for name in map(self.dialect.name, key)]
        return " AND ".join([self.dialect.within(partition), *tests])
