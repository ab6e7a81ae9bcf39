"""How a load commits with its receipt, on any database that has transactions."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from etl.core import duck
from etl.core.digests import digest
from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.engine.walk import once_per_look
from etl.stage.rows import Rows, new_file, scan
from etl.warehouse.base import Chunks, Receipts, Warehouse, parse_receipt
from etl.warehouse.change import Load, PreparedLoad, partition_key
from etl.warehouse.mark import Mark
from etl.warehouse.portable import Portable, portable
from etl.warehouse.receipt_table import RECEIPTS, ReceiptTable, StoredReceipt
from etl.warehouse.schema import Schema, added_columns, spelled, union
from etl.warehouse.statement import Dialect

KEYS = "_etl_keys"
COPY_PREFIX = "_etl_new_"
# Stands for a partition key in the lock that is held while a table's definition changes.
_DEFINITION = "definition"
# After this many, one query for all the receipts is quicker than a query for each.
_MOST_SINGLE_LOOKUPS = 5


class Session(abc.ABC):
    """One connection: what each database does in its own way, and the steps built on that."""

    dialect: ClassVar[Dialect]
    # Its names for the types of `Schema`, where they differ.
    types: ClassVar[Mapping[str, str]] = {}
    receipts_definition: ClassVar[str]
    # If not, a CREATE or a RENAME commits the transaction that it is in.
    defines_in_transactions: ClassVar[bool] = True

    def __init__(self) -> None:
        self.receipts = ReceiptTable(self)
        # The table and the partition's key of each.
        self.changed_receipts: set[tuple[str, str]] = set()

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

    def add_partition(self, table: str, mark: Mark, partition: Mapping[str, object]) -> None:  # noqa: B027
        """Make room for a partition, in a database that stores each apart."""

    def fill(
        self, mark: Mark, partition: Mapping[str, object], rows: Portable, schema: Schema
    ) -> int:
        """Insert a partition's rows into its table, whose columns are `schema`."""
        return self.insert(mark.table, rows, spelled(list(rows.schema), schema, mark.table))

    def keeps(self, table: str, schema: Schema) -> bool:
        """Whether to replace all rows within the table, not the table by a filled copy."""
        # A new table would lose the grants, indexes and views that users have given this one.
        return list(self.columns(table).items()) == list(schema.items())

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

    def is_empty(self, table: str, partition: Mapping[str, object]) -> bool:
        name, within = self.dialect.name(table), self.dialect.within(partition)
        return not self.run(f"SELECT 1 FROM {name} t WHERE {within} LIMIT 1")

    def keep_copy(self, table: str, name: str) -> None:
        self.run(
            f"CREATE TABLE {self.dialect.name(name)} AS SELECT * FROM {self.dialect.name(table)}"
        )

    def _record(self, mark: Mark, prepared: PreparedLoad, rows_held: int) -> None:
        key = partition_key(prepared.load.partition)
        self.receipts.record(mark, key, prepared.receipt_json(rows_held))

    def rebuild(self, loads: Sequence[PreparedLoad]) -> int:
        first = loads[0].load
        table, copy = first.table, COPY_PREFIX + first.table
        schema = union(table, (each.rows.schema for each in loads))
        with self.lock(table, ""), self.lock(table, _DEFINITION), self.transaction():
            if RECEIPTS not in (comments := self.comments()):
                self.run(f"CREATE TABLE {RECEIPTS} {self.receipts_definition}")
            old, mark = Mark.claim(table, comments), Mark(table, list(first.partition))
            self.run(f"DROP TABLE IF EXISTS {copy}")
            self.create(copy, schema, mark)
            written = 0
            for each in loads:
                self.add_partition(copy, mark, each.load.partition)
                count = self.insert(copy, each.rows, spelled(list(each.rows.schema), schema, table))
                self._record(mark, each, count)
                written += count
            self.swap(copy, table, old is not None)
            if old:
                self.receipts.erase(old)
            self.receipts.erase_lost(mark, [each.load.partition for each in loads])
        return written

    # Loading

    def load(self, loads: Sequence[PreparedLoad]) -> int:
        places = sorted((each.load.table, partition_key(each.load.partition)) for each in loads)
        with contextlib.ExitStack() as locks:
            for place in places:
                locks.enter_context(self.lock(*place))
            return self._load_locked(loads)

    def _load_locked(self, loads: Sequence[PreparedLoad]) -> int:
        with self.lock(RECEIPTS, _DEFINITION):
            if RECEIPTS not in (comments := self.comments()):
                self.run(f"CREATE TABLE {RECEIPTS} {self.receipts_definition}")
        swaps, changes = [], []
        for prepared in sorted(loads, key=lambda prepared: prepared.load.table):
            load, rows = prepared.load, prepared.rows
            mark = Mark.claim(load.table, comments)
            keeps = mark and not mark.partitioned_by and self.keeps(load.table, rows.schema)
            if load.is_whole and not keeps:
                swaps.append(prepared)
                continue
            # Committed apart: a lock taken to define the table would make loads run in turn.
            with self.lock(load.table, _DEFINITION), self.transaction():
                changes.append((prepared, *self._define(load, rows)))
        with contextlib.ExitStack() as stack:
            for prepared in swaps:
                stack.enter_context(self.lock(prepared.load.table, _DEFINITION))
            if self.defines_in_transactions:
                stack.enter_context(self.transaction())
            copies = [self._fill_copy(prepared) for prepared in swaps]
            with contextlib.nullcontext() if self.defines_in_transactions else self.transaction():
                written = sum(self._change(*change) for change in changes)
            for mark, count in copies:
                old = Mark.claim(mark.table, self.comments())
                self.swap(COPY_PREFIX + mark.table, mark.table, old is not None)
                if old:
                    self.receipts.erase(old)
                self.receipts.erase_lost(mark, [{}])
                written += count
        return written

    def _fill_copy(self, prepared: PreparedLoad) -> tuple[Mark, int]:
        """The receipt names the copy's id, so it counts from the very moment of the swap."""
        load, rows = prepared.load, prepared.rows
        copy, mark = COPY_PREFIX + load.table, Mark(load.table, [])
        self.create(copy, rows.schema, mark)
        written = self.insert(copy, rows, list(rows.schema))
        if load.key:
            self.index(copy, mark, rows.only(load.key).schema)
        self._record(mark, prepared, written)
        return mark, written

    def _define(self, load: Load, rows: Portable) -> tuple[Mark, Schema]:
        """Create or widen the table."""
        if mark := Mark.claim(load.table, self.comments()):
            mark.require_partitioning(load.partition)
            self.receipts.note_if_emptied(mark)
            schema = self.columns(load.table)
            added = added_columns(load.table, schema, rows.schema)
            for definition in self.definitions(added):
                self.run(f"ALTER TABLE {self.dialect.name(load.table)} ADD COLUMN {definition}")
            schema = {**schema, **added}
        else:
            load.require_following(None)
            mark, schema = Mark(load.table, list(load.partition)), rows.schema
            self.create(load.table, schema, mark)
        self.add_partition(load.table, mark, load.partition)
        if load.key:
            self.index(load.table, mark, _part(schema, load.key, load.table))
        return mark, schema

    def _change(self, prepared: PreparedLoad, mark: Mark, schema: Schema) -> int:
        load, rows, gone, held = prepared.load, prepared.rows, prepared.gone, 0
        if load.mode == "replace":
            self.delete(mark, load.partition, {})
        else:
            previous = next(iter(self.receipts.of(mark, partition_key(load.partition))), None)
            load.require_following(previous)
            # Counting would cost as much as the table is long.
            held = previous.stored["rows"] if previous else self._count(load)
        if gone:
            key = _part(schema, load.key, load.table)
            added_columns(load.table, key, gone.schema)
            self.hold_keys(gone, list(key))
            held -= self.delete(mark, load.partition, key)
        written = self.fill(mark, load.partition, rows, schema)
        self._record(mark, prepared, held + written)
        self.receipts.erase_lost(mark, [load.partition])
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

    def _commit(self, loads: Sequence[PreparedLoad]) -> int:
        with self._session(loads[0].load.scratch, write=True) as session:
            return session.load(loads)

    def rebuild(self, loads: Sequence[PreparedLoad]) -> int:
        self.loads_committed += 1
        with self._session(loads[0].load.scratch, write=True) as session:
            return session.rebuild(loads)

    def keep_copy(self, table: str, name: str) -> None:
        with self._session(write=True) as session, session.transaction():
            if name in session.comments():
                raise EtlError(f"{self} has a table {name} already. Rename or drop it.")
            session.keep_copy(table, name)

    def settle(self, table: str, partition: Mapping[str, object]) -> None:
        with self._session() as session, session.lock(table, partition_key(partition)):
            pass

    def receipts(self, table: str | None = None) -> Receipts:
        parsed = {(name, key): parse_receipt(text, name) for name, key, text in self._stored(table)}
        return {place: receipt for place, receipt in parsed.items() if receipt}

    def receipt(self, table: str, partition: Mapping[str, object]) -> Receipt | None:
        finder = once_per_look((self, _ReceiptFinder), lambda: _ReceiptFinder(self._stored))
        text = finder.find(table, partition_key(partition))
        return parse_receipt(text, table) if text else None

    def last_receipt(self, table: str, partition: Mapping[str, object]) -> Receipt | None:
        if table not in self.tables():
            return None
        with self._session() as session:
            found = session.receipts.current(table, partition_key(partition), with_void=True)
        return parse_receipt(found[0][2], table) if found else None

    def count_partitions(self, table: str) -> int:
        return len(self._stored(table))

    def last_receipts(self, table: str) -> list[Receipt]:
        if table not in self.tables():
            return []
        with self._session() as session:
            rows = session.receipts.current(table, with_void=True)
        return [receipt for _, _, text in sorted(rows) if (receipt := parse_receipt(text, table))]

    def dropped(self) -> list[tuple[str, Receipt]]:
        with self._session() as session:
            lost = [(name, parse_receipt(text, name)) for name, _, text in session.receipts.lost()]
        return [(name, receipt) for name, receipt in lost if receipt]

    def give_up(self, table: str, partition: Mapping[str, object]) -> None:
        key = partition_key(partition)
        with self._session(write=True) as session, session.lock(table, key):
            mark = Mark.read(table, session.comments().get(table, ""))
            if mark:
                session.receipts.note_if_emptied(mark)
            session.receipts.erase_lost(mark or Mark(table, []), [partition])

    def _stored(self, table: str | None = None, key: str | None = None) -> list[StoredReceipt]:
        with self._session() as session:
            return session.receipts.current(table, key)

    def forget(self, table: str, partition: Mapping[str, object]) -> None:
        key = partition_key(partition)
        with self._session(write=True) as session, session.lock(table, key):
            comments = session.comments()
            if RECEIPTS in comments and (mark := Mark.read(table, comments.get(table, ""))):
                session.receipts.void(mark, key)

    def tables(self) -> list[str]:
        with self._session() as session:
            return sorted(name for name in session.comments() if not name.startswith("_etl_"))

    def _columns(self, table: str) -> Schema:
        with self._session() as session:
            return session.columns(table)

    def _matching(
        self, table: str, keys: Rows | None, scratch: Path, partition: Mapping[str, object]
    ) -> Rows:
        with duck.connect(scratch, shared=True) as engine:
            wanted = portable(keys, engine).distinct() if keys else None
        with self._session(scratch) as session:
            schema, key = session.columns(table), {}
            source = f"{self.dialect.name(table)} t"
            if wanted:
                key = _part(schema, list(wanted.schema), table)
                added_columns(table, key, wanted.schema)
                session.hold_keys(wanted, list(key))
                source += f", {KEYS} k"
            select = f"SELECT t.* FROM {source} WHERE {session.same(partition, key)}"
            session.copy_out(select, schema, path := new_file(scratch))
        return scan(path)


class _ReceiptFinder:
    """A build asks for a few receipts among thousands, and the first walk of a run for many."""

    def __init__(self, stored: Callable[[str | None, str | None], list[StoredReceipt]]) -> None:
        self._stored = stored
        self._texts: dict[tuple[str, str], str | None] = {}
        self._has_all = False
        self._error: EtlError | None = None

    def find(self, table: str, key: str) -> str | None:
        if self._error:
            # A server that is down would make each task wait for its timeout.
            raise self._error
        if not (self._has_all or (table, key) in self._texts):
            self._has_all = len(self._texts) >= _MOST_SINGLE_LOOKUPS
            try:
                found = self._stored(None, None) if self._has_all else self._stored(table, key)
            except EtlError as error:
                self._error = error
                raise
            self._texts |= {(table, key): None, **{(name, k): text for name, k, text in found}}
        return self._texts.get((table, key))


def index_name(mark: Mark, key: Schema) -> str:
    return f"_etl_key_{digest([mark.id, sorted(key)])}"


def _part(schema: Schema, columns: Sequence[str], table: str) -> Schema:
    return {column: schema[column] for column in spelled(columns, schema, table)}
