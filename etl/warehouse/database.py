"""How a load commits with its receipt, on any database that has transactions."""

import abc
import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from etl.core import duck
from etl.core.receipt import Receipt, digest
from etl.warehouse.base import Chunks, Load, Receipts, Warehouse, parse_receipt, partition_key
from etl.warehouse.mark import Mark
from etl.warehouse.rows import Portable, Rows, new_file
from etl.warehouse.schema import Schema, added_columns, spelled
from etl.warehouse.statement import Dialect

RECEIPTS = "_etl_loads"
KEYS = "_etl_keys"
COPY_PREFIX = "_etl_new_"
# Stands for a partition key in the lock that is held while a table's definition changes.
_DEFINITION = "definition"


class Session(abc.ABC):
    """One connection: what each database does in its own way, and the steps built on that."""

    dialect: ClassVar[Dialect]
    # Its names for the types of `Schema`, where they differ.
    types: ClassVar[Mapping[str, str]] = {}
    receipts_definition: ClassVar[str]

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

    @abc.abstractmethod
    def lock(self, table: str, part: str) -> contextlib.AbstractContextManager[None]:
        """Held by the server until it has finished with this client, even a killed one."""

    @abc.abstractmethod
    def comments(self) -> dict[str, str]:
        """The comment of every table and view, by name."""

    @abc.abstractmethod
    def columns(self, table: str) -> Schema: ...

    @abc.abstractmethod
    def create(self, table: str, schema: Schema, mark: Mark) -> None: ...

    @abc.abstractmethod
    def index(self, table: str, mark: Mark, key: Schema) -> None:
        """Make look-ups by these columns quick, unless they are."""

    @abc.abstractmethod
    def insert(self, table: str, rows: Portable, columns: Sequence[str]) -> int: ...

    @abc.abstractmethod
    def hold_keys(self, keys: Portable, columns: Sequence[str]) -> None:
        """Put `keys` in the temporary table KEYS."""

    def add_partition(self, mark: Mark, partition: Mapping[str, object]) -> None:  # noqa: B027
        """Make room for a partition, in a database that stores each apart."""

    def fill(
        self, mark: Mark, partition: Mapping[str, object], rows: Portable, schema: Schema
    ) -> int:
        """Insert a partition's rows into its table, whose columns are `schema`."""
        return self.insert(mark.table, rows, spelled(list(rows.schema), schema, mark.table))

    def keeps(self, table: str, schema: Schema) -> bool:
        """Whether to replace all rows within the table, not the table by a filled copy."""
        return False

    def swap(self, copy: str, table: str, exists: bool) -> None:
        if exists:
            self.run(f"DROP TABLE {self.dialect.name(table)}")
        self.run(f"ALTER TABLE {self.dialect.name(copy)} RENAME TO {self.dialect.name(table)}")

    def delete(self, mark: Mark, partition: Mapping[str, object], key: Schema) -> int:
        """Remove a partition's rows: all, or with a `key` those in KEYS."""
        using = f"USING {KEYS} k" if key else ""
        table = self.dialect.name(mark.table)
        return self.change(f"DELETE FROM {table} t {using} WHERE {self.same(partition, key)}")

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """After an error the connection is closed, which rolls back."""
        self.run("BEGIN")
        yield
        self.run("COMMIT")

    # Spelling

    def names(self, columns: Sequence[str] | Schema) -> str:
        return ", ".join(map(self.dialect.name, columns))

    def definitions(self, schema: Schema) -> list[str]:
        return [
            f"{self.dialect.name(c)} {self.types.get(kind, kind)}" for c, kind in schema.items()
        ]

    def same(self, partition: Mapping[str, object], key: Sequence[str] | Schema) -> str:
        tests = [f"t.{name} = k.{name}" for name in map(self.dialect.name, key)]
        return " AND ".join([self.dialect.within(partition), *tests])

    # Receipts

    def receipts(self) -> list[tuple[str, str, str]]:
        """The table, partition key and text of each receipt that is not void."""
        comments = self.comments()
        if RECEIPTS not in comments:
            return []
        marks = {mark.id for item in comments.items() if (mark := Mark.read(*item))}
        rows = self.run(f"SELECT table_id, table_name, partition_key, receipt FROM {RECEIPTS}")
        return [(table, key, text) for table_id, table, key, text in rows if table_id in marks]

    def forget(self, mark: Mark, partition: str) -> None:
        self.run(f"DELETE FROM {RECEIPTS} WHERE id = '{digest([mark.id, partition])}'")

    def _receipt(self, mark: Mark, partition: str) -> Receipt | None:
        rows = self.run(
            f"SELECT receipt FROM {RECEIPTS} WHERE id = '{digest([mark.id, partition])}'"
        )
        return parse_receipt(rows[0][0], mark.table) if rows else None

    def _record(self, mark: Mark, load: Load, rows_held: int) -> None:
        partition = partition_key(load.partition)
        self.forget(mark, partition)
        row = [digest([mark.id, partition]), mark.table, mark.id, partition]
        values = self.dialect.literal([*row, load.receipt_json(rows_held)])
        self.run(f"INSERT INTO {RECEIPTS} VALUES {values}")

    def drop_void_receipts(self, mark: Mark, partition: Mapping[str, object]) -> None:
        """Those of a dropped table's other partitions stay, to tell what is still missing."""
        void = f"table_name = '{mark.table}' AND table_id <> '{mark.id}'"
        for receipt_id, key in self.run(f"SELECT id, partition_key FROM {RECEIPTS} WHERE {void}"):
            # By id, so that MySQL locks no row of another table's load.
            if key == partition_key(partition) or {*json.loads(key or "{}")} != {*partition}:
                self.run(f"DELETE FROM {RECEIPTS} WHERE id = {self.dialect.literal(receipt_id)}")

    # Loading

    def load(self, load: Load, rows: Portable, gone: Portable | None) -> int:
        with self.lock(load.table, partition_key(load.partition)):
            with self.lock(RECEIPTS, _DEFINITION):
                if RECEIPTS not in (comments := self.comments()):
                    self.run(f"CREATE TABLE {RECEIPTS} {self.receipts_definition}")
            mark = Mark.claim(load.table, comments)
            keeps = mark and not mark.partitioned_by and self.keeps(load.table, rows.schema)
            if load.is_whole and not keeps:
                return self._rebuild(load, rows)
            # Committed apart: a lock taken to define the table would make loads run in turn.
            with self.lock(load.table, _DEFINITION), self.transaction():
                mark, schema = self._define(load, rows)
            with self.transaction():
                return self._change(load, mark, schema, rows, gone)

    def _rebuild(self, load: Load, rows: Portable) -> int:
        """The receipt names the copy's id, so it counts from the very moment of the swap."""
        copy, mark = COPY_PREFIX + load.table, Mark(load.table, [])
        with self.lock(load.table, _DEFINITION), self.transaction():
            self.create(copy, rows.schema, mark)
            written = self.insert(copy, rows, list(rows.schema))
            if load.key:
                self.index(copy, mark, rows.only(load.key).schema)
            self._record(mark, load, written)
            self.swap(copy, load.table, Mark.claim(load.table, self.comments()) is not None)
            self.drop_void_receipts(mark, {})
        return written

    def _define(self, load: Load, rows: Portable) -> tuple[Mark, Schema]:
        """Create or widen the table."""
        if mark := Mark.claim(load.table, self.comments()):
            mark.require_partitioning(load.partition)
            schema = self.columns(load.table)
            added = added_columns(load.table, schema, rows.schema)
            for definition in self.definitions(added):
                self.run(f"ALTER TABLE {self.dialect.name(load.table)} ADD COLUMN {definition}")
            schema = {**schema, **added}
        else:
            load.require_following(None)
            mark, schema = Mark(load.table, list(load.partition)), rows.schema
            self.create(load.table, schema, mark)
        self.add_partition(mark, load.partition)
        if load.key:
            self.index(load.table, mark, _part(schema, load.key, load.table))
        return mark, schema

    def _change(
        self, load: Load, mark: Mark, schema: Schema, rows: Portable, gone: Portable | None
    ) -> int:
        held = 0
        if load.mode == "replace":
            self.delete(mark, load.partition, {})
        else:
            previous = self._receipt(mark, partition_key(load.partition))
            load.require_following(previous)
            # Counting would cost as much as the table is long.
            held = previous.stored["rows"] if previous else self._count(load)
        if gone:
            key = _part(schema, load.key, load.table)
            added_columns(load.table, key, gone.schema)
            self.hold_keys(gone, list(key))
            held -= self.delete(mark, load.partition, key)
        written = self.fill(mark, load.partition, rows, schema)
        self._record(mark, load, held + written)
        self.drop_void_receipts(mark, load.partition)
        return written

    def _count(self, load: Load) -> int:
        table, within = self.dialect.name(load.table), self.dialect.within(load.partition)
        return int(self.run(f"SELECT count(*) FROM {table} t WHERE {within}")[0][0])

    def copy_out(self, select: str, schema: Schema, path: Path) -> None:
        """Write a query's rows as Parquet."""
        import pyarrow.parquet

        from etl.warehouse.results import arrow_schema

        types = arrow_schema(schema)
        with pyarrow.parquet.ParquetWriter(path, types) as writer:
            for chunk in self.select(select):
                writer.write_table(chunk.cast(types))


class Database(Warehouse):
    """A warehouse that keeps its receipts in the table `_etl_loads`."""

    @abc.abstractmethod
    def _session(
        self, scratch: Path | None = None, *, write: bool = False
    ) -> contextlib.AbstractContextManager[Session]:
        """A new connection, whose errors are EtlErrors. Rows that it reads spill to `scratch`."""

    def _select(self, statement: str) -> Chunks:
        with self._session() as session:
            session.forbid_writes()
            yield from session.select(statement)

    def load(self, load: Load) -> int:
        rows, gone = load.prepared()
        with self._session(load.scratch, write=True) as session:
            return session.load(load, rows, gone)

    def settle(self, table: str, partition: Mapping[str, object]) -> None:
        with self._session() as session, session.lock(table, partition_key(partition)):
            pass

    def receipts(self) -> Receipts:
        parsed = {(table, key): parse_receipt(text, table) for table, key, text in self._stored()}
        return {place: receipt for place, receipt in parsed.items() if receipt}

    def dropped(self) -> list[tuple[str, Receipt]]:
        with self._session() as session:
            if RECEIPTS not in session.comments():
                return []
            held = {(name, key) for name, key, _ in session.receipts()}
            rows = session.run(f"SELECT table_name, partition_key, receipt FROM {RECEIPTS}")
        lost = {(name, key): text for name, key, text in rows if (name, key) not in held}
        orphans = [(name, parse_receipt(lost[name, key], name)) for name, key in sorted(lost)]
        return [(name, receipt) for name, receipt in orphans if receipt]

    def give_up(self, table: str, partition: Mapping[str, object]) -> None:
        key = partition_key(partition)
        with self._session(write=True) as session, session.lock(table, key):
            mark = Mark.read(table, session.comments().get(table, ""))
            session.drop_void_receipts(mark or Mark(table, []), partition)

    def _stored(self) -> Sequence[Sequence[str]]:
        with self._session() as session:
            return session.receipts()

    def forget(self, table: str, partition: Mapping[str, object]) -> None:
        key = partition_key(partition)
        with self._session(write=True) as session, session.lock(table, key):
            comments = session.comments()
            if RECEIPTS in comments and (mark := Mark.read(table, comments.get(table, ""))):
                session.forget(mark, key)

    def tables(self) -> list[str]:
        with self._session() as session:
            return sorted(name for name in session.comments() if not name.startswith("_etl_"))

    def columns(self, table: str) -> Schema:
        with self._session() as session:
            return session.columns(table)

    def matching(
        self, table: str, keys: Rows, scratch: Path, partition: Mapping[str, object] | None = None
    ) -> Rows:
        with duck.connect(scratch, shared=True) as engine:
            wanted = keys.portable(engine).distinct()
        with self._session(scratch) as session:
            schema = session.columns(table)
            key = _part(schema, list(wanted.schema), table)
            added_columns(table, key, wanted.schema)
            session.hold_keys(wanted, list(key))
            joined = f"{self.dialect.name(table)} t JOIN {KEYS} k"
            select = f"SELECT t.* FROM {joined} ON {session.same(partition or {}, key)}"
            session.copy_out(select, schema, path := new_file(scratch))
        return Rows.parquet(path)


def index_name(mark: Mark, key: Schema) -> str:
    return f"_etl_key_{digest([mark.id, sorted(key)])}"


def _part(schema: Schema, columns: Sequence[str], table: str) -> Schema:
    return {column: schema[column] for column in spelled(columns, schema, table)}
