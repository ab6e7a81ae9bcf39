"""PostgreSQL: a streamed COPY, into a native partition where the table has partitions."""

import contextlib
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psycopg2
from psycopg2 import extensions

from etl.core.digests import digest
from etl.warehouse.address import CONNECT_SECONDS, STALLED, Address
from etl.warehouse.base import Chunks
from etl.warehouse.database import KEYS, Database, Session, index_name
from etl.warehouse.mark import Mark
from etl.warehouse.portable import Portable
from etl.warehouse.schema import Schema, spelled
from etl.warehouse.statement import Dialect, is_report
from etl.warehouse.timer import after, announced

# By type id. 1700, numeric, is apart.
_KINDS = {
    16: "BOOLEAN",
    21: "SMALLINT",
    23: "INTEGER",
    20: "BIGINT",
    700: "DOUBLE",
    701: "DOUBLE",
    25: "VARCHAR",
    1043: "VARCHAR",
    1082: "DATE",
    1114: "TIMESTAMP",
    1184: "TIMESTAMP",
}
# Other types stay as the server writes them. The driver would make 30 days of a month.
_AS_TEXT = extensions.new_type(
    tuple(extensions.string_types.keys() - {*_KINDS, 1700}), "AS_TEXT", lambda text, _: text
)
_SETTINGS = """
    SET TimeZone = 'UTC'; SET DateStyle = 'ISO'; SET standard_conforming_strings = on;
    SET extra_float_digits = 3; SET default_transaction_isolation = 'read committed';
    SET cursor_tuple_fraction = 1; SET jit = off;
    -- The locks of a client whose host has gone are released within two minutes.
    SET tcp_keepalives_idle = 60; SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 6
"""
_OWN = "relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema())"
_REMEDIES = {
    "other objects depend": "The table's columns have changed. Drop those views, run, and create "
    "them again.",
    "invalid dsn": "Correct the options after the ? of the warehouse URL.",
    "no schema has been selected": "Create the schema that the search_path names.",
}


class _Dialect(Dialect):
    casts = {"DOUBLE": "DOUBLE PRECISION"}

    def row_hash(self, columns: Sequence[str]) -> str:
        return f"hashtextextended(ROW({', '.join(columns)})::text, 0)"


class Postgres(Database):
    dialect = _Dialect()

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._address = Address.parse(url)

    def __str__(self) -> str:
        return str(self._address)

    @contextlib.contextmanager
    def _session(self, scratch: Path | None = None, *, write: bool = False) -> Iterator["_Session"]:
        address = self._address
        options: dict[str, Any] = {
            "host": address.host or None,
            "port": address.port,
            "user": address.user or None,
            "password": address.password or None,
            "dbname": address.database,
            "application_name": "etl",
            "connect_timeout": min(CONNECT_SECONDS, address.timeout),
            "keepalives_idle": 60,
            "keepalives_interval": 10,
        }
        try:
            # As one text, so that only libpq's options are taken, and none of the driver's.
            dsn = extensions.make_dsn(**options | address.options | {"client_encoding": "UTF8"})
            with contextlib.closing(psycopg2.connect(dsn)) as connection:
                connection.autocommit = True
                session = _Session(connection, scratch, address.timeout)
                session.run(_SETTINGS)
                yield session
        except psycopg2.Error as error:
            cause = filter(None, [error.diag.message_primary, error.diag.message_detail])
            raise address.error(": ".join(cause) or error, _REMEDIES) from None
        except TimeoutError:
            raise address.error(STALLED, {}) from None


class _Session(Session):
    dialect = Postgres.dialect
    types = {"VARCHAR": 'text COLLATE "C"', "DOUBLE": "double precision"}
    receipts_definition = (
        "(id text PRIMARY KEY, table_name text, table_id text, partition_key text, receipt text)"
    )

    def __init__(self, connection: Any, scratch: Path | None, timeout: int) -> None:
        super().__init__()
        self._connection = connection
        self._cursor = connection.cursor()
        self._scratch = scratch
        self._timeout = timeout
        self._has_stalled = False

    @contextlib.contextmanager
    def _deadline(self) -> Iterator[None]:
        """libpq has no timeout for a reply, and would wait for a frozen server for ever."""

        def hang_up() -> None:
            self._has_stalled = True
            with socket.socket(fileno=os.dup(self._connection.fileno())) as wire:
                wire.shutdown(socket.SHUT_RDWR)

        try:
            with after(self._timeout, hang_up):
                yield
        except psycopg2.Error as error:
            raise TimeoutError if self._has_stalled else error from None

    def run(self, sql: str) -> Sequence[Any]:
        with self._deadline():
            self._cursor.execute(sql)
        return self._cursor.fetchall() if self._cursor.description else []

    def change(self, sql: str) -> int:
        self.run(sql)
        return int(self._cursor.rowcount)

    def forbid_writes(self) -> None:
        self.run("SET default_transaction_read_only = on")

    def select(self, statement: str) -> Chunks:
        from etl.warehouse import results

        def fetch(count: int) -> Sequence[Any]:
            return self.run(statement if is_report(statement) else f"FETCH {count} FROM answer")

        extensions.register_type(_AS_TEXT, self._cursor)
        self.run("BEGIN")
        if not is_report(statement):
            self.run(f"DECLARE answer NO SCROLL CURSOR FOR {statement}")
        yield from results.fetched(fetch, self._described)

    def _described(self) -> list[tuple[str, str]]:
        return [(column.name, _kind(column)) for column in self._cursor.description]

    @contextlib.contextmanager
    def lock(self, table: str, part: str) -> Iterator[None]:
        number = int(digest([table, part])[:15], 16)
        with announced(f"the server to finish another change to {table}"):
            self.run(f"SELECT pg_advisory_lock({number})")
        yield
        self.run(f"SELECT pg_advisory_unlock({number})")

    def comments(self) -> dict[str, str]:
        return dict(
            self.run(
                "SELECT relname, coalesce(obj_description(oid, 'pg_class'), '') FROM pg_class "
                f"WHERE {_OWN} AND relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT relispartition"
            )
        )

    def _exists(self, name: str) -> bool:
        text = self.dialect.literal(name)
        return bool(self.run(f"SELECT 1 FROM pg_class WHERE {_OWN} AND relname = {text}"))

    def columns(self, table: str) -> Schema:
        if not self._exists(table):
            return {}
        self.run(f"SELECT * FROM {self.dialect.name(table)} WHERE false")
        return dict(self._described())

    def create(self, table: str, schema: Schema, mark: Mark) -> None:
        name, columns = self.dialect.name(table), ", ".join(self.definitions(schema))
        self.run(f"CREATE TABLE {name} ({columns}) {self._divided_by(mark.partitioned_by)}")
        self.run(f"COMMENT ON TABLE {name} IS {self.dialect.literal(str(mark))}")

    def _divided_by(self, columns: Sequence[str]) -> str:
        return f"PARTITION BY LIST ({self.dialect.name(columns[0])})" if columns else ""

    def add_partition(self, table: str, mark: Mark, partition: Mapping[str, object]) -> None:
        """One level for each column. ATTACH, unlike PARTITION OF, waits for no load or reader."""
        parent = self.dialect.name(table)
        values = [partition[column] for column in mark.partitioned_by]
        for depth, value in enumerate(values, 1):
            child = _child(mark, values[:depth])
            if not self._exists(child):
                below = self._divided_by(mark.partitioned_by[depth:])
                self.run(f"CREATE TABLE {child} (LIKE {parent}) {below}")
                for column, constant in partition.items() if not below else ():
                    name, default = self.dialect.name(column), self.dialect.literal(constant)
                    self.run(f"ALTER TABLE {child} ALTER {name} SET DEFAULT {default}")
                bound = self.dialect.literal(value)
                self.run(f"ALTER TABLE {parent} ATTACH PARTITION {child} FOR VALUES IN ({bound})")
            parent = child

    def fill(
        self, mark: Mark, partition: Mapping[str, object], rows: Portable, schema: Schema
    ) -> int:
        """Straight into the partition, whose defaults spare parsing and routing each row by it."""
        own = [column for column in rows.schema if column not in partition]
        if not (partition and own):
            return super().fill(mark, partition, rows, schema)
        child = _child(mark, [partition[column] for column in mark.partitioned_by])
        return self.insert(child, rows.only(own), spelled(own, schema, mark.table))

    def index(self, table: str, mark: Mark, key: Schema) -> None:
        if not self._exists(index_name(mark, key)):
            target = f"{self.dialect.name(table)} ({self.names(key)})"
            self.run(f"CREATE INDEX {index_name(mark, key)} ON {target}")
            self.run(f"ANALYZE {target}")

    def insert(self, table: str, rows: Portable, columns: Sequence[str]) -> int:
        copy = f"COPY {self.dialect.name(table)} ({self.names(columns)}) FROM STDIN"
        with rows.tab_separated(self._scratch) as pipe, self._deadline():
            self._cursor.copy_expert(copy, pipe, size=1 << 16)
        return int(self._cursor.rowcount)

    def hold_keys(self, keys: Portable, columns: Sequence[str]) -> None:
        schema = dict(zip(columns, keys.schema.values(), strict=True))
        self.run(f"CREATE TEMPORARY TABLE {KEYS} ({', '.join(self.definitions(schema))})")
        self.insert(KEYS, keys, columns)
        self.run(f"ANALYZE {KEYS}")


def _child(mark: Mark, values: list[object]) -> str:
    return f"_etl_{mark.table[:40]}_{digest([mark.id, values])[:16]}"


def _kind(column: Any) -> str:
    if column.type_code != 1700:
        return _KINDS.get(column.type_code, "OTHER")
    is_declared = column.precision is not None and column.precision <= 38
    return f"DECIMAL({column.precision},{column.scale})" if is_declared else "DECIMAL"
