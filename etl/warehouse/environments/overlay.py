"""The warehouse as an environment sees it: its own tables, laid over those of production."""

import abc
import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from etl.core import environment
from etl.core.digests import digest
from etl.core.receipt import Receipt
from etl.engine.walk import cached_lookup, caching_lookups
from etl.sources.rows import Rows
from etl.storage import disk
from etl.storage.state import StateFile
from etl.warehouse.base import Chunks, parse_receipt
from etl.warehouse.database import Database
from etl.warehouse.environments.redirect import redirected
from etl.warehouse.prepared_load import partition_key
from etl.warehouse.receipt_table import ReceiptTable, StoredReceipt
from etl.warehouse.schema import Schema, widest
from etl.warehouse.session import Session
from etl.warehouse.table_mark import TableMark

FORMAT = 1
_NUMBERS = ("SMALLINT", "INTEGER", "BIGINT", "DOUBLE", "DECIMAL")


@dataclass(frozen=True)
class Split:
    """A table's partition keys, divided between the environment and production.

    An unpartitioned table has the single key "".
    """

    own: Sequence[str]
    # Production's partitions that the environment has no copy of.
    inherited: Sequence[str]

    @classmethod
    def of(cls, own: Sequence[str], production: Sequence[str]) -> "Split":
        # Partitions by different columns overlap, so they cannot make up one table.
        if own and production and _partition_columns(own[0]) != _partition_columns(production[0]):
            return cls(own, [])
        return cls(own, sorted(set(production).difference(own)))


class Overlay(Database):
    """Reads a table or partition from the environment if that has a receipt for it.

    Everything else is read from production. All writes go to the environment's own schema.
    """

    # Whether GROUP BY compares the whole of a long text, and not just its start.
    groups_long_text = True
    # False if the environment's tables are in its own folder.
    is_on_server = True
    production: Database

    def __init__(self, production: Database, name: str) -> None:
        super().__init__(f"{production._url}#{name}")
        self.production = production
        self.environment = name

    # What each database does in its own way

    @property
    @abc.abstractmethod
    def own(self) -> Database:
        """The environment's schema as a warehouse of its own, without production's tables."""

    @abc.abstractmethod
    def _exists(self) -> bool:
        """Whether the environment's schema has been created."""

    @abc.abstractmethod
    def _create(self) -> None: ...

    @abc.abstractmethod
    def drop(self) -> list[str]:
        """Drop what the environment created. Returns what others created there, which stays."""

    @property
    @abc.abstractmethod
    def own_schema(self) -> str:
        """The name of the environment's schema, as SQL."""

    @property
    @abc.abstractmethod
    def production_schema(self) -> str:
        """The name of production's schema, as SQL."""

    @abc.abstractmethod
    def _qualifiers(self) -> list[tuple[str, ...]]:
        """What a query may put before a table's name to mean production's schema."""

    @abc.abstractmethod
    def select_across(self, statement: str) -> Chunks:
        """Run a query unchanged, with both schemas in reach. Bare names are production's."""

    # Which tables and partitions are the environment's

    def __str__(self) -> str:
        return f"{self.production}, environment {self.environment}"

    def own_name(self, table: str) -> str:
        return f"{self.own_schema}.{self.dialect.name(table)}"

    def production_name(self, table: str) -> str:
        return f"{self.production_schema}.{self.dialect.name(table)}"

    def is_own_schema(self, qualifier: str) -> bool:
        return self.production.is_own_schema(qualifier)

    def own_tables(self) -> list[str]:
        return cached_lookup((self, "own"), lambda: self.own.tables() if self._exists() else [])

    def split(self, table: str) -> Split:
        def find() -> Split:
            own = self.own._stored(table) if table in self.own_tables() else []
            production = self.production._stored(table) if own else []
            return Split.of([key for _, key, _ in own], [key for _, key, _ in production])

        return cached_lookup((self, "split", table), find)

    def is_own(self, table: str, partition: Mapping[str, object]) -> bool:
        split = self.split(table)
        return bool(split.own) and partition_key(partition) not in split.inherited

    def _warehouse_of(self, table: str, partition: Mapping[str, object]) -> Database:
        return self.own if self.is_own(table, partition) else self.production

    def in_own_partitions(self, table: str) -> str:
        """The condition that a row of the table aliased `t` is in an environment's partition."""
        tests = (self.dialect.within(json.loads(key or "{}")) for key in self.split(table).own)
        return f"({' OR '.join(f'({test})' for test in tests)})"

    # Reading

    def relation(self, table: str) -> str:
        split = self.split(table)
        if not (split.own and split.inherited):
            return self.own_name(table) if split.own else self.production_name(table)
        columns = self._columns(table)
        own = self.select_list(self.own._columns(table), columns)
        inherited = self.select_list(self.production._columns(table), columns)
        return (
            f"(SELECT {own} FROM {self.own_name(table)} UNION ALL SELECT {inherited} "
            f"FROM {self.production_name(table)} t WHERE NOT {self.in_own_partitions(table)})"
        )

    def select_list(self, has: Schema, wanted: Schema) -> str:
        """The SELECT list that turns rows with the columns `has` into rows with those `wanted`."""
        kinds = {column.lower(): (self.dialect.name(column), kind) for column, kind in has.items()}
        picks = []
        for column, kind in wanted.items():
            value, own_kind = kinds.get(column.lower(), ("NULL", kind))
            # A UNION widens numbers and dates by itself.
            if kind == "VARCHAR" and own_kind != "VARCHAR":
                value = self.as_text(value)
            picks.append(f"{value} AS {self.dialect.name(column)}")
        return ", ".join(picks)

    def as_text(self, value: str) -> str:
        return f"CAST({value} AS {self.dialect.casts.get('VARCHAR', 'VARCHAR')})"

    def _own_source(self, qualifier: tuple[str, ...], table: str, spelled: str) -> str | None:
        """What to read instead of a named table, if the environment has rows of it."""
        is_own = self.split(table).own and (not qualifier or qualifier in self._qualifiers())
        return self.relation(table) if is_own else None

    def _production_source(
        self, qualifier: tuple[str, ...], table: str, spelled: str
    ) -> str | None:
        """The qualified name of a production table, for a session in the environment's schema."""
        tables = cached_lookup((self.production, "tables"), self.production.tables)
        is_there = not qualifier and table in map(str.lower, tables)
        return f"{self.production_schema}.{spelled}" if is_there else None

    def redirect_tables(self, statement: str) -> str:
        with caching_lookups():
            return redirected(
                statement, lambda *name: self._own_source(*name) or self._production_source(*name)
            )

    def _select(self, statement: str) -> Chunks:
        with caching_lookups():
            across = redirected(statement, self._own_source)
        if across == statement:
            return self.production._select(statement)
        return self.select_across(across)

    def _stored(self, table: str | None = None, key: str | None = None) -> list[StoredReceipt]:
        production = self.production._stored(table, key)
        tables = {name for name in self.own_tables() if table in (None, name)}
        if not tables:
            return production
        splits = {name: self.split(name) for name in tables}
        inherited = {name: set(split.inherited) for name, split in splits.items() if split.own}
        shown = [
            (name, partition, text)
            for name, partition, text in production
            if name not in inherited or partition in inherited[name]
        ]
        return [*self.own._stored(table, key), *shown]

    def last_receipt(self, table: str, partition: Mapping[str, object]) -> Receipt | None:
        return self._warehouse_of(table, partition).last_receipt(table, partition)

    def last_receipts(self, table: str) -> list[Receipt]:
        if not self.split(table).own:
            return self.production.last_receipts(table)
        parsed = (parse_receipt(text, table) for _, _, text in sorted(self._stored(table)))
        return list(filter(None, parsed))

    def tables(self) -> list[str]:
        return sorted({*self.production.tables(), *self.own_tables()})

    def _columns(self, table: str) -> Schema:
        split = self.split(table)
        if not (split.own and split.inherited):
            return (self.own if split.own else self.production)._columns(table)
        return common_columns(self.production._columns(table), self.own._columns(table))

    def environment_columns(self, table: str) -> Schema:
        return self.own._columns(table) if table in self.own_tables() else {}

    def loaded_columns(self, table: str, partition: Mapping[str, object]) -> Schema:
        return self._warehouse_of(table, partition).loaded_columns(table, partition)

    def _matching(
        self, table: str, keys: Rows | None, scratch: Path, partition: Mapping[str, object]
    ) -> Rows:
        split = self.split(table)
        rows = self._warehouse_of(table, partition)._matching(table, keys, scratch, partition)
        if not split.inherited or partition_key(partition) in (*split.own, *split.inherited):
            return rows
        inherited = self.production._matching(table, keys, scratch, partition)
        hidden = " OR ".join(f"({Database.dialect.within(json.loads(key))})" for key in split.own)
        others = f"FROM {inherited.subquery} t WHERE NOT ({hidden})"
        return Rows(f"{others} UNION ALL BY NAME FROM {rows.subquery}", is_stored=True)

    # Writing

    def _session(
        self, scratch: Path | None = None, *, write: bool = False
    ) -> contextlib.AbstractContextManager[Session]:
        if write:
            self._record_use()
            if not self._exists():
                self._create()
        return self.own._session(scratch, write=write)

    def _record_use(self) -> None:
        """Record that the environment uses this warehouse, so that `etl env drop` can find it."""
        place = str(self.production)
        note = StateFile(notes_folder(self.environment) / f"{digest(place)}.json", FORMAT, True)
        if not note.path.exists():
            with disk.lock(f"note of {place}"):
                note.write(pipeline=self.pipeline, warehouse=place, is_server=self.is_on_server)

    def wait_for_writes(self, table: str, partition: Mapping[str, object]) -> None:
        if self._exists():
            self.own.wait_for_writes(table, partition)

    def drop_own(self, table: str, partition: Mapping[str, object]) -> None:
        """Drop the environment's copy of a table or partition, so that production's is read."""
        key = partition_key(partition)
        with self._session(write=True) as session, session.transaction():
            session.lock_loads(table, shared=False)
            if not (mark := TableMark.claim(table, session.marks(table))):
                return
            receipts = ReceiptTable(session)
            others = [r.stored["partition"] for r in receipts.of(mark)]
            others = [other for other in others if partition_key(other) != key]
            if set(mark.partitioned_by) != set(partition) or not others:
                receipts.erase(mark, keeping=[])
                session.alter(table, f"DROP TABLE {self.dialect.name(table)}")
            else:
                receipts.erase(mark, keeping=others)
                session.delete(mark, self.dialect.within(partition), {}, "")


def notes_folder(name: str) -> Path:
    """The folder with a record of each warehouse that an environment uses, and its DuckDB files."""
    return environment.folder_of(name) / "warehouses"


def common_columns(first: Schema, second: Schema) -> Schema:
    """The columns of both, each in a type that holds the values of both."""
    found = {column.lower(): (column, kind) for column, kind in first.items()}
    for column, kind in second.items():
        name, known = found.get(column.lower(), (column, kind))
        are_numbers = all(each.startswith(_NUMBERS) for each in (known, kind))
        fallback = "DOUBLE" if are_numbers else "VARCHAR"
        found[column.lower()] = name, widest(known, kind) or fallback
    return dict(found.values())


def _partition_columns(key: str) -> set[str]:
    return set(json.loads(key or "{}"))
