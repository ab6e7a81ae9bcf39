"""One connection to PostgreSQL, with the SQL for locks, tables and native partitions."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psycopg2
from psycopg2 import errors, extensions

from etl.core.digests import digest
from etl.sources.databases.address import Address
from etl.sources.databases.postgres_connection import cause_of, connected, hang_up
from etl.sources.rows import Rows
from etl.warehouse import streaming
from etl.warehouse.base import Chunks
from etl.warehouse.dialect import is_report
from etl.warehouse.lock_wait import after
from etl.warehouse.portable import only
from etl.warehouse.postgres.catalog import MARK, OWN, marking
from etl.warehouse.postgres.dialect import PostgresDialect
from etl.warehouse.schema import DECIMAL, Schema, match_columns
from etl.warehouse.server_session import LOOK_SECONDS, ServerSession
from etl.warehouse.session import INDEX_PREFIX
from etl.warehouse.table_mark import TableMark

# Fewer rows go as text, since loading Arrow would take longer than it saves.
FEWEST_BINARY_ROWS = 200_000

# The ids of the types that etl creates. 1700, numeric, is apart.
_OWN_TYPES = {
    "BOOLEAN": 16,
    "SMALLINT": 21,
    "INTEGER": 23,
    "BIGINT": 20,
    "DOUBLE": 701,
    "VARCHAR": 25,
    "DATE": 1082,
    "TIMESTAMP": 1114,
}
_KINDS = {
    **{number: kind for kind, number in _OWN_TYPES.items()},
    700: "DOUBLE",
    1043: "VARCHAR",
    1184: "TIMESTAMP",
}
_OTHER = "OTHER"
# Other types stay as the server writes them. The driver would make 30 days of a month.
_AS_TEXT = extensions.new_type(
    tuple(extensions.string_types.keys() - {*_KINDS, 1700}), "AS_TEXT", lambda text, _: text
)
# Each lasts for one transaction, since behind a pooler the connection then serves someone else.
_SETTINGS = {
    "TimeZone": "UTC",
    "DateStyle": "ISO",
    "standard_conforming_strings": "on",
    "extra_float_digits": 3,
    "cursor_tuple_fraction": 1,
    "jit": "off",
    # The locks of a client whose host has gone are released within two minutes.
    "tcp_keepalives_idle": 60,
    "tcp_keepalives_interval": 10,
    "tcp_keepalives_count": 6,
}
# The longest that readers queue behind a load that wants a table to itself.
_ATTEMPT = "500ms"
_CONNECTIONS = """
    SELECT string_agg(DISTINCT format('process %s (%s)', pid,
        concat_ws(', ', usename, nullif(application_name, ''), host(client_addr))), ' and ')
    FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND pid IN ({})
"""
REMEDIES = {
    "violates foreign key": "Nothing was changed. Correct those rows, or drop the foreign key.",
    "row-level security": "Nothing was changed. Give the warehouse's user BYPASSRLS, or turn off "
    "FORCE ROW LEVEL SECURITY.",
    "out of shared memory": "Raise the server's max_locks_per_transaction.",
    "invalid dsn": "Correct the options after the ? of the warehouse URL.",
    "no schema has been selected": "Create the schema that the search_path names.",
}


class PostgresSession(ServerSession):
    """Every statement is in a transaction, and nothing that it sets or locks outlasts that."""

    dialect = PostgresDialect()
    schema = ""
    # Each takes several locks, and by default the server has room for a few thousand.
    most_new_partitions = 200
    types = {"VARCHAR": 'text COLLATE "C"', "DOUBLE": "double precision"}
    receipts_definition = (
        "(id text PRIMARY KEY, table_name text, table_id text, partition_key text, receipt text)"
    )

    def __init__(
        self, connection: Any, address: Address, scratch: Path | None, *, write: bool
    ) -> None:
        super().__init__(address, scratch, write=write)
        self._connection = connection
        self._cursor = connection.cursor()
        self._has_stalled = False
        # The server's process that runs the present transaction, if one is under way.
        self._process: int | None = None
        # The tables that this transaction has created.
        self._created: set[str] = set()

    @contextlib.contextmanager
    def _deadline(self) -> Iterator[None]:
        """libpq has no timeout for a reply, and would wait for a frozen server for ever."""

        def give_up() -> None:
            self._has_stalled = True
            hang_up(self._connection)

        try:
            with after(self._address.timeout, give_up):
                yield
        except psycopg2.Error as error:
            raise TimeoutError if self._has_stalled else error from None

    def run(self, sql: str) -> Sequence[Any]:
        if self._process is None:
            self._begin()
        return self._execute(sql)

    def _execute(self, sql: str) -> Sequence[Any]:
        with self._deadline():
            self._cursor.execute(sql)
        return self._cursor.fetchall() if self._cursor.description else []

    def _begin(self) -> None:
        settings = dict(_SETTINGS)
        if self._write:
            # A policy that hid rows from a load would leave them in the table. This makes it fail.
            settings |= {"row_security": "off", "lock_timeout": f"{self._address.lock_timeout}s"}
        local = "".join(f"SET LOCAL {name} = '{value}'; " for name, value in settings.items())
        if self.schema:
            # The cast fails if the schema is gone, when the path would lead to production's.
            first = f"{self.dialect.literal(self.dialect.name(self.schema))}::regnamespace::text"
            path = f"{first} || ', ' || current_setting('search_path')"
            local += f"SELECT set_config('search_path', {path}, true); "
        begin = f"BEGIN ISOLATION LEVEL READ COMMITTED; {local}SELECT pg_backend_pid()"
        [(self._process,)] = self._execute(begin)

    def commit(self) -> None:
        self._end("COMMIT")

    def roll_back(self) -> None:
        """A pooler throws away a connection that its client leaves within a transaction."""
        self._end("ROLLBACK")

    def _end(self, statement: str) -> None:
        if self._process is not None:
            self._execute(statement)
        self._process, self._created = None, set()

    def change(self, sql: str) -> int:
        self.run(sql)
        return int(self._cursor.rowcount)

    def forbid_writes(self) -> None:
        self.run("SET TRANSACTION READ ONLY")

    def select(self, statement: str) -> Chunks:
        from etl.warehouse import arrow_results

        def fetch(count: int) -> Sequence[Any]:
            return self.run(statement if is_report(statement) else f"FETCH {count} FROM answer")

        extensions.register_type(_AS_TEXT, self._cursor)
        if not is_report(statement):
            self.run(f"DECLARE answer NO SCROLL CURSOR FOR {statement}")
        yield from arrow_results.fetched(fetch, self._described)
        if not is_report(statement):
            self.run("CLOSE answer")

    def _described(self) -> list[tuple[str, str]]:
        return [(column.name, _kind(column)) for column in self._cursor.description]

    def lock(self, table: str, part: str) -> None:
        self._advisory_lock("pg_advisory_xact_lock", table, part)

    def lock_loads(self, table: str, *, shared: bool) -> None:
        self._advisory_lock("pg_advisory_xact_lock" + "_shared" * shared, table, "loads")

    def _advisory_lock(self, function: str, table: str, part: str) -> None:
        """Another load is waited for as long as it may take."""
        # The locks are the database's, and an environment's load must not hold up production's.
        locked = [self.schema, table, part] if self.schema else [table, part]
        number, address = int(digest(locked)[:15], 16), self._address
        self.run(
            f"SET LOCAL lock_timeout = '{address.timeout}s'; SELECT {function}({number}); "
            f"SET LOCAL lock_timeout = '{address.lock_timeout}s'"
        )

    def lock_readers(self, tables: Sequence[str]) -> None:
        if tables:
            # No reader waits behind this lock, and it makes autovacuum give way.
            self.run(f"LOCK TABLE {self.names(tables)} IN SHARE UPDATE EXCLUSIVE MODE")
            self._retry_for_lock(tables, lambda: self._try_lock(tables))

    def try_alter(self, table: str, statement: str) -> bool:
        return self._try_lock([table]) and super().try_alter(table, statement)

    def _try_lock(self, tables: Sequence[str]) -> bool:
        try:
            self.run(
                f"SAVEPOINT attempt; SET LOCAL lock_timeout = '{_ATTEMPT}'; "
                f"LOCK TABLE {self.names(tables)}; RELEASE attempt; "
                f"SET LOCAL lock_timeout = '{self._address.lock_timeout}s'"
            )
        except (errors.LockNotAvailable, errors.DeadlockDetected):
            self.run("ROLLBACK TO attempt; RELEASE attempt")
            return False
        return True

    def _users_of(self, tables: Iterable[str]) -> str:
        names = self.dialect.literal(list(tables))
        holders = (
            "SELECT pid FROM pg_locks JOIN pg_class c "
            "ON c.oid = coalesce(pg_partition_root(relation), relation) "
            f"WHERE granted AND {OWN} AND relname IN {names}"
        )
        [(found,)] = self.run(f"SELECT pg_stat_clear_snapshot(); {_CONNECTIONS.format(holders)}")
        return found or ""

    def _blockers(self) -> str:
        holders = f"SELECT unnest(pg_blocking_pids({self._process or 0}))"
        address = dataclasses.replace(self._address, timeout=LOOK_SECONDS)
        with (
            contextlib.suppress(psycopg2.Error, TimeoutError),
            connected(address, LOOK_SECONDS) as connection,
        ):
            other = PostgresSession(connection, address, None, write=False)
            return other._execute(_CONNECTIONS.format(holders))[0][0] or ""
        return ""

    def is_empty(self, table: str, partition: Mapping[str, object]) -> bool:
        if self._write:
            return super().is_empty(table, partition)
        self.run("SAVEPOINT look; SET LOCAL lock_timeout = '100ms'; SET LOCAL row_security = off")
        is_empty = False
        # Locked, not ours to read, or dropped or changed a moment ago.
        with contextlib.suppress(
            errors.LockNotAvailable, psycopg2.ProgrammingError, psycopg2.DataError
        ):
            is_empty = super().is_empty(table, partition)
        self.run("ROLLBACK TO look; RELEASE look")
        return is_empty

    def marks(self, *tables: str) -> dict[str, str]:
        named = f"AND relname IN {self.dialect.literal(tables)}" if tables else ""
        return dict(
            self.run(
                "SELECT relname, coalesce(obj_description(k.oid, 'pg_constraint'), "
                "obj_description(c.oid, 'pg_class'), '') FROM pg_class c "
                f"LEFT JOIN pg_constraint k ON conrelid = c.oid AND conname = '{MARK}' "
                f"WHERE {OWN} AND relkind IN ('r', 'p', 'v', 'm', 'f') "
                f"AND NOT relispartition {named}"
            )
        )

    def _exists(self, name: str) -> bool:
        text = self.dialect.literal(name)
        return bool(self.run(f"SELECT 1 FROM pg_class WHERE {OWN} AND relname = {text}"))

    def columns(self, table: str) -> Schema:
        if not self._exists(table):
            return {}
        return dict(self.result_columns(f"SELECT * FROM {self.dialect.name(table)}"))

    def result_columns(self, select: str) -> list[tuple[str, str]]:
        try:
            self.run(sql := f"SELECT * FROM ({select}\n) q WHERE false")
        except psycopg2.ProgrammingError as error:
            line = sql[: int(error.diag.statement_position or 0)].count("\n") + 1
            cause = f"{cause_of(error)} (LINE {line})" if "\n" in select else cause_of(error)
            raise self._address.error(cause, REMEDIES) from None
        codes = [column.type_code for column in self._cursor.description]
        return [
            (name, self.run(f"SELECT format_type({code}, -1)")[0][0] if kind == _OTHER else kind)
            for code, (name, kind) in zip(codes, self._described(), strict=True)
        ]

    def create_as(self, table: str, select: str, schema: Schema, mark: TableMark) -> bool:
        """Unlogged, which is quicker and is not replicated, if its rows will be copied anyway.

        They are, so that older snapshots and subscribers see them under the table's own name.
        """
        is_final = mark.table != table and not (
            self._exists(mark.table) or self.run("SELECT 1 FROM pg_publication")
        )
        casts = ", ".join(
            f"{name}::{self.types.get(kind, kind)} AS {name}"
            for name, kind in zip(map(self.dialect.name, schema), schema.values(), strict=True)
        )
        logging = "" if is_final else "UNLOGGED"
        self.run(f"CREATE {logging} TABLE {table} AS SELECT {casts} FROM ({select}\n) q")
        self.run(f"{marking(table, mark)}; ALTER TABLE {table} REPLICA IDENTITY FULL")
        return is_final

    def create(self, table: str, schema: Schema, mark: TableMark) -> None:
        name, columns = self.dialect.name(table), ", ".join(self.definitions(schema))
        self.run(f"CREATE TABLE {name} ({columns}) {self._divided_by(mark.partitioned_by)}")
        self.run(f"{marking(table, mark)}; ALTER TABLE {name} REPLICA IDENTITY FULL")
        self._created.add(table)

    def _divided_by(self, columns: Sequence[str]) -> str:
        return f"PARTITION BY LIST ({self.dialect.name(columns[0])})" if columns else ""

    def add_partition(self, table: str, mark: TableMark, partition: Mapping[str, object]) -> None:
        """One level for each column. ATTACH, unlike PARTITION OF, waits for no load or reader."""
        parent = self.dialect.name(table)
        values = [partition[column] for column in mark.partitioned_by]
        for depth, value in enumerate(values, 1):
            child = _child(mark, values[:depth])
            if not self._exists(child):
                below = self._divided_by(mark.partitioned_by[depth:])
                self.run(
                    f"CREATE TABLE {child} (LIKE {parent} INCLUDING CONSTRAINTS INCLUDING DEFAULTS "
                    f"INCLUDING GENERATED) {below}; ALTER TABLE {child} REPLICA IDENTITY FULL"
                )
                self._created.add(child)
                for column, constant in partition.items() if not below else ():
                    name, default = self.dialect.name(column), self.dialect.literal(constant)
                    self.run(f"ALTER TABLE {child} ALTER {name} SET DEFAULT {default}")
                bound = self.dialect.literal(value)
                self.run(f"ALTER TABLE {parent} ATTACH PARTITION {child} FOR VALUES IN ({bound})")
            parent = child

    def fill(
        self,
        table: str,
        mark: TableMark,
        partition: Mapping[str, object],
        rows: Rows,
        schema: Schema,
    ) -> int:
        """Straight into the partition, whose defaults spare parsing and routing each row by it."""
        if not partition:
            return super().fill(table, mark, partition, rows, schema)
        child = _child(mark, [partition[column] for column in mark.partitioned_by])
        # Only the table itself knows all the defaults of users' columns, and all their triggers.
        if child not in self._created and (
            len(schema) > len(rows.columns) or self._has_triggers(table)
        ):
            return super().fill(table, mark, partition, rows, schema)
        own = [column for column in rows.columns if column not in partition] or list(partition)
        return self.insert(child, only(rows, own), match_columns(own, schema, mark.table))

    def _has_triggers(self, table: str) -> bool:
        text = self.dialect.literal(table)
        return bool(
            self.run(f"SELECT 1 FROM pg_class WHERE {OWN} AND relname = {text} AND relhastriggers")
        )

    def index(self, table: str, mark: TableMark, key: Schema) -> None:
        if not self._exists(name := INDEX_PREFIX + digest([mark.id, sorted(key)])):
            self.lock_loads(mark.table, shared=False)
            target = f"{self.dialect.name(table)} ({self.names(key)})"
            self.run(f"CREATE INDEX {name} ON {target}")
            self.run(f"ANALYZE {target}")

    def send(self, table: str, rows: Rows, columns: Sequence[str]) -> int:
        name, names = self.dialect.name(table), self.names(columns)
        form = "text"
        encode: streaming.Encoder = streaming.write_tab_separated
        if (rows.count or 0) >= FEWEST_BINARY_ROWS and self._has_types(name, names, rows.columns):
            from etl.warehouse.postgres import binary

            form, encode = "binary", binary.write
        # Frozen rows are seen from an older snapshot too, which would else find a new table empty.
        copy = f"COPY {name} ({names}) FROM STDIN (FORMAT {form}, FREEZE {table in self._created})"
        with streaming.piped(rows, self._scratch, encode) as pipe, self._deadline():
            self._cursor.copy_expert(copy, pipe, size=1 << 16)
        return int(self._cursor.rowcount)

    def _has_types(self, table: str, columns: str, schema: Schema) -> bool:
        """Binary values are not converted. The query's lock keeps the types as they are."""
        self.run(f"SELECT {columns} FROM {table} WHERE false")
        held = [column.type_code for column in self._cursor.description]
        return held == list(map(_binary_type, schema.values()))

    def copy_within(self, table: str, select: str, columns: Sequence[str]) -> int:
        if table not in self._created:
            return super().copy_within(table, select, columns)
        # Only COPY can freeze rows.
        with tempfile.TemporaryFile(dir=self._scratch) as file, self._deadline():
            self._cursor.copy_expert(f"COPY ({select}) TO STDOUT", file)
            file.seek(0)
            into = f"{self.dialect.name(table)} ({self.names(columns)})"
            self._cursor.copy_expert(f"COPY {into} FROM STDIN (FREEZE)", file, size=1 << 16)
        return int(self._cursor.rowcount)

    def create_temporary(self, name: str, schema: Schema, key: Schema) -> None:
        self.run(
            f"DROP TABLE IF EXISTS pg_temp.{name}; "
            f"CREATE TEMPORARY TABLE {name} ({', '.join(self.definitions(schema))}) ON COMMIT DROP"
        )

    def analyze(self, table: str) -> None:
        self.run(f"ANALYZE {table}")

    def keep_copy(self, table: str, name: str) -> None:
        """Default privileges must not open the copy to those whom a policy restricts."""
        super().keep_copy(table, name)
        text = self.dialect.literal(table)
        if self.run(f"SELECT 1 FROM pg_class WHERE {OWN} AND relname = {text} AND relrowsecurity"):
            self.run(f"ALTER TABLE {self.dialect.name(name)} ENABLE ROW LEVEL SECURITY")


def _child(mark: TableMark, values: list[object]) -> str:
    return f"_etl_{mark.table[:40]}_{digest([mark.id, values])[:16]}"


def _binary_type(kind: str) -> int | None:
    """The id of the type that `binary` writes such values as, if it can."""
    if decimal := DECIMAL.fullmatch(kind):
        return 1700 if int(decimal[1]) <= 18 else None
    return _OWN_TYPES.get(kind)


def _kind(column: Any) -> str:
    if column.type_code != 1700:
        return _KINDS.get(column.type_code, _OTHER)
    is_declared = column.precision is not None and column.precision <= 38
    return f"DECIMAL({column.precision},{column.scale})" if is_declared else "DECIMAL"
