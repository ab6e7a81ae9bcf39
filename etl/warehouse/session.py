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
    """What each database does in its own way. In conditions, `t` is the table that is loaded."""

    dialect: ClassVar[Dialect]
    # Its names for the types of `Schema`, where they differ.
    types: ClassVar[Mapping[str, str]] = {}
    receipts_definition: ClassVar[str]
    # If not, a CREATE, ALTER or RENAME commits the transaction that it is in.
    defines_in_transactions: ClassVar[bool] = True
    # How many partitions one transaction may create or drop.
    most_new_partitions: ClassVar[int] = sys.maxsize
    # Ends a SELECT that keeps other connections from changing or referring to its rows.
    for_update: ClassVar[str] = "FOR UPDATE"
    differs: ClassVar[str] = "{} IS DISTINCT FROM {}"

    def __init__(self) -> None:
        # The table and the partition's key of each receipt that it has written or removed.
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
        """For the rest of the session."""

    @abc.abstractmethod
    def select(self, statement: str) -> Chunks: ...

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
        """After an error the connection is closed, which rolls back."""
        yield
        self.commit()

    @abc.abstractmethod
    def lock(self, table: str, part: str) -> None:
        """Wait for whoever has locked this part of the table, and keep the next one waiting."""

    @abc.abstractmethod
    def lock_loads(self, table: str, *, shared: bool) -> None:
        """Loads of partitions share this lock. To change the whole table, a load has it alone."""

    def lock_readers(self, tables: Sequence[str]) -> None:  # noqa: B027
        """Have the tables to ourselves, in a database that can lock them within a transaction."""

    def alter(self, table: str, statement: str) -> None:
        """Execute a statement that needs the table to itself."""
        self.lock_readers([table])
        self.run(statement)

    def try_alter(self, table: str, statement: str) -> bool:
        """As `alter()`, but False unless the table is free at once."""
        self.run(statement)
        return True

    # Tables

    @abc.abstractmethod
    def marks(self, *tables: str) -> dict[str, str]:
        """For these tables and views if they exist, or for all: the text that holds any mark."""

    @abc.abstractmethod
    def columns(self, table: str) -> Schema: ...

    @abc.abstractmethod
    def create(self, table: str, schema: Schema, mark: TableMark) -> None: ...

    @abc.abstractmethod
    def result_columns(self, select: str) -> list[tuple[str, str]]:
        """The names in a query's result, with the types in which a table would hold them."""

    def create_as(self, table: str, select: str, schema: Schema, mark: TableMark) -> bool:
        """Make a table of a query's rows. True if it is fit to be renamed to `mark.table`."""
        self.create(table, schema, mark)
        self.copy_within(table, select, list(schema))
        return True

    def drop(self, table: str) -> None:
        self.run(f"DROP TABLE IF EXISTS {self.dialect.name(table)}")

    def readable_types(self, table: str, schema: Schema) -> Schema:
        """For `copy_out()`: a decimal in 38 digits where those hold its values, or else DOUBLE."""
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
        """Make look-ups by these columns quick, unless they are."""

    def add_partition(  # noqa: B027
        self, table: str, mark: TableMark, partition: Mapping[str, object]
    ) -> None:
        """Make room for a partition, in a database that stores each apart."""

    def add_columns(self, table: str, added: Schema, order: Sequence[str]) -> None:
        """`order` is where the columns belong, for a database that can put them there."""
        for definition in self.definitions(added):
            self.alter(table, f"ALTER TABLE {self.dialect.name(table)} ADD COLUMN {definition}")

    def swap(self, copy: str, table: str, exists: bool) -> None:
        if exists:
            self.run(f"DROP TABLE {self.dialect.name(table)}")
        self.run(f"ALTER TABLE {self.dialect.name(copy)} RENAME TO {self.dialect.name(table)}")

    def drop_abandoned_copies(self) -> None:  # noqa: B027
        """Those of loads that failed, in a database that cannot roll back a CREATE."""

    def keep_copy(self, table: str, name: str) -> None:
        copy, source = self.dialect.name(name), self.dialect.name(table)
        self.run(f"CREATE TABLE {copy} AS SELECT * FROM {source}")

    # Rows

    def insert(self, table: str, rows: Rows, columns: Sequence[str]) -> int:
        if not isinstance(rows, BuiltRows):
            return self.send(table, rows, columns)
        if (count := self.copy_within(table, rows.sql, columns)) != rows.contents.rows:
            raise EtlError("The new rows were altered before they were published. Run again.")
        return count

    @abc.abstractmethod
    def send(self, table: str, rows: Rows, columns: Sequence[str]) -> int:
        """Insert rows from files."""

    def copy_within(self, table: str, select: str, columns: Sequence[str]) -> int:
        """Insert the result of a query that this database runs."""
        return self.change(
            f"INSERT INTO {self.dialect.name(table)} ({self.names(columns)}) {select}"
        )

    @abc.abstractmethod
    def create_temporary(self, name: str, schema: Schema, key: Schema) -> None:
        """In place of any with this name. It lasts for the transaction, at least."""

    def analyze(self, table: str) -> None:  # noqa: B027
        """Tell the planner about a temporary table's new rows."""

    def hold_keys(self, keys: Rows, columns: Sequence[str], into: str = KEYS) -> None:
        """Put `keys` in a temporary table, under these names."""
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
        """With a `key`, the condition also names the table that it is `held_in`, as `k`."""
        using = f"USING {held_in} k" if key else ""
        return self.change(
            f"DELETE FROM {self.dialect.name(mark.table)} t {using} WHERE {condition}"
        )

    def update(self, table: str, source: str, columns: Sequence[str], condition: str) -> None:
        """Take these columns from the table `source`, which the condition names as `n`."""
        values = ", ".join(f"{name} = n.{name}" for name in map(self.dialect.name, columns))
        self.run(
            f"UPDATE {self.dialect.name(table)} t SET {values} FROM {source} n WHERE {condition}"
        )

    def has_row(self, table: str, condition: str) -> bool:
        name = self.dialect.name(table)
        return bool(self.run(f"SELECT 1 FROM {name} t WHERE {condition} LIMIT 1"))

    def is_empty(self, table: str, partition: Mapping[str, object]) -> bool:
        """A session that only reads says False of a table that it cannot read at once."""
        return not self.has_row(table, self.dialect.within(partition))

    # Spelling

    def names(self, columns: Sequence[str] | Schema) -> str:
        return ", ".join(map(self.dialect.name, columns))

    def definitions(self, schema: Schema) -> list[str]:
        return [
            f"{self.dialect.name(c)} {self.types.get(kind, kind)}" for c, kind in schema.items()
        ]

    def same(
        self, partition: Mapping[str, object], key: Sequence[str] | Schema, other: str = "k"
    ) -> str:
        """The condition that a row of `t` is in the partition, and has the key of `other`."""
        tests = [f"t.{name} = {other}.{name}" for name in map(self.dialect.name, key)]
        return " AND ".join([self.dialect.within(partition), *tests])
