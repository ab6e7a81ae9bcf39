"""One connection to PostgreSQL, with the SQL for locks, tables and native partitions."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psycopg2
from psycopg2 import errors, extensions

from etl.core.digests import digest
from etl.sources.databases.address import Address
from etl.sources.databases.postgres_connection import cause_of, connected, hang_up
from etl.sources.rows import Rows
from etl.warehouse.base import Chunks
from etl.warehouse.dialect import is_report
from etl.warehouse.portable import only
from etl.warehouse.postgres.bulk_copy import Copier
from etl.warehouse.postgres.catalog import MARK, OWN, marking
from etl.warehouse.postgres.dialect import PostgresDialect
from etl.warehouse.postgres.types import AS_TEXT, OTHER, kind_of
from etl.warehouse.schema import Schema, match_columns
from etl.warehouse.server_session import DIAGNOSIS_SECONDS, ServerSession
from etl.warehouse.session import INDEX_PREFIX
from etl.warehouse.table_mark import TableMark

# Set for each transaction, since a pooler then hands the connection to another client.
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
# The longest that readers queue behind a load that is waiting for an exclusive lock.
_LOCK_ATTEMPT = "500ms"
# Describes the connections whose process ids a subquery gives.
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
    """Every statement runs in a transaction, and no setting or lock outlasts that."""

    dialect = PostgresDialect()
    # An environment's schema, which is put first in the search path.
    schema = ""
    # Each partition takes several locks, and a default server has room for a few thousand.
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
        # The id of the server process that runs the open transaction, if there is one.
        self._process: int | None = None
        # The tables that this transaction has created.
        self._created: set[str] = set()

    @contextlib.contextmanager
    def _deadline(self) -> Iterator[None]:
        """Hang up if the block takes too long. libpq would wait for a frozen server for ever."""

        def give_up() -> None:
            self._has_stalled = True
            hang_up(self._connection)

        timer = threading.Timer(self._address.timeout, give_up)
        timer.start()
        try:
            yield
        except psycopg2.Error:
            if self._has_stalled:
                raise TimeoutError from None
            raise
        finally:
            timer.cancel()
            # No thread may be left running when Luigi forks.
            timer.join()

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
            # A load could not delete rows that a policy hides. With this setting it fails instead.
            settings |= {"row_security": "off", "lock_timeout": f"{self._address.lock_timeout}s"}
        local = "".join(f"SET LOCAL {name} = '{value}'; " for name, value in settings.items())
        if self.schema:
            # The cast fails if the schema is gone. Otherwise names would resolve to production's.
            first = f"{self.dialect.literal(self.dialect.name(self.schema))}::regnamespace::text"
            path = f"{first} || ', ' || current_setting('search_path')"
            local += f"SELECT set_config('search_path', {path}, true); "
        begin = f"BEGIN ISOLATION LEVEL READ COMMITTED; {local}SELECT pg_backend_pid()"
        [(self._process,)] = self._execute(begin)

    def commit(self) -> None:
        self._end("COMMIT")

    def roll_back(self) -> None:
        """End any open transaction. A pooler discards a connection that is left within one."""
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

        extensions.register_type(AS_TEXT, self._cursor)
        if not is_report(statement):
            self.run(f"DECLARE answer NO SCROLL CURSOR FOR {statement}")
        yield from arrow_results.fetched(fetch, self._cursor_columns)
        if not is_report(statement):
            self.run("CLOSE answer")

    def _cursor_columns(self) -> list[tuple[str, str]]:
        return [(column.name, kind_of(column)) for column in self._cursor.description]

    def lock(self, table: str, part: str) -> None:
        self._advisory_lock("pg_advisory_xact_lock", table, part)

    def lock_loads(self, table: str, *, shared: bool) -> None:
        function = "pg_advisory_xact_lock_shared" if shared else "pg_advisory_xact_lock"
        self._advisory_lock(function, table, "loads")

    def _advisory_lock(self, function: str, table: str, part: str) -> None:
        """Wait for another of etl's loads for up to `timeout`, and not just `lock_timeout`."""
        # Advisory locks span all schemas, and an environment must not block production.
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
                f"SAVEPOINT attempt; SET LOCAL lock_timeout = '{_LOCK_ATTEMPT}'; "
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
        address = dataclasses.replace(self._address, timeout=DIAGNOSIS_SECONDS)
        with (
            contextlib.suppress(psycopg2.Error, TimeoutError),
            connected(address, DIAGNOSIS_SECONDS) as connection,
        ):
            other = PostgresSession(connection, address, None, write=False)
            return other._execute(_CONNECTIONS.format(holders))[0][0] or ""
        return ""

    def is_empty(self, table: str, partition: Mapping[str, object]) -> bool:
        if self._write:
            return super().is_empty(table, partition)
        self.run("SAVEPOINT look; SET LOCAL lock_timeout = '100ms'; SET LOCAL row_security = off")
        is_empty = False
        # The table may be locked, unreadable for this user, or just dropped or altered.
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

    def _exists(self, name: str, condition: str = "TRUE") -> bool:
        """Whether there is such a table or index, whose row of pg_class meets the condition."""
        named = f"relname = {self.dialect.literal(name)}"
        return bool(self.run(f"SELECT 1 FROM pg_class WHERE {OWN} AND {named} AND {condition}"))

    def columns(self, table: str) -> Schema:
        if not self._exists(table):
            return {}
        return dict(self.result_columns(f"SELECT * FROM {self.dialect.name(table)}"))

    def result_columns(self, select: str) -> list[tuple[str, str]]:
        sql = f"SELECT * FROM ({select}\n) q WHERE false"
        try:
            self.run(sql)
        except psycopg2.ProgrammingError as error:
            line = sql[: int(error.diag.statement_position or 0)].count("\n") + 1
            cause = f"{cause_of(error)} (LINE {line})" if "\n" in select else cause_of(error)
            raise self._address.error(cause, REMEDIES) from None
        codes = [column.type_code for column in self._cursor.description]
        return [
            (name, self.run(f"SELECT format_type({code}, -1)")[0][0] if kind == OTHER else kind)
            for code, (name, kind) in zip(codes, self._cursor_columns(), strict=True)
        ]

    def create_as(self, table: str, select: str, schema: Schema, mark: TableMark) -> bool:
        """Create a model's table. It is unlogged, and so quicker, if it will only be copied from.

        It is copied and not renamed if the model's table exists or the database has a publication.
        Older snapshots and subscribers then see the rows under the table's own name.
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
        self.run(f"CREATE TABLE {name} ({columns}) {self._partition_clause(mark.partitioned_by)}")
        self.run(f"{marking(table, mark)}; ALTER TABLE {name} REPLICA IDENTITY FULL")
        self._created.add(table)

    def _partition_clause(self, columns: Sequence[str]) -> str:
        return f"PARTITION BY LIST ({self.dialect.name(columns[0])})" if columns else ""

    def add_partition(self, table: str, mark: TableMark, partition: Mapping[str, object]) -> None:
        """Create the partition, with one level for each of its columns.

        It uses ATTACH, which unlike PARTITION OF does not wait for loads or readers.
        """
        parent = self.dialect.name(table)
        values = [partition[column] for column in mark.partitioned_by]
        for depth, value in enumerate(values, 1):
            child = _partition_name(mark, values[:depth])
            if not self._exists(child):
                below = self._partition_clause(mark.partitioned_by[depth:])
                self.run(
                    f"CREATE TABLE {child} (LIKE {parent} INCLUDING CONSTRAINTS INCLUDING DEFAULTS "
                    f"INCLUDING GENERATED) {below}; ALTER TABLE {child} REPLICA IDENTITY FULL"
                )
                self._created.add(child)
                if not below:
                    self._set_defaults(child, partition)
                bound = self.dialect.literal(value)
                self.run(f"ALTER TABLE {parent} ATTACH PARTITION {child} FOR VALUES IN ({bound})")
            parent = child

    def _set_defaults(self, table: str, values: Mapping[str, object]) -> None:
        for column, value in values.items():
            name, default = self.dialect.name(column), self.dialect.literal(value)
            self.run(f"ALTER TABLE {table} ALTER {name} SET DEFAULT {default}")

    def fill(
        self,
        table: str,
        mark: TableMark,
        partition: Mapping[str, object],
        rows: Rows,
        schema: Schema,
    ) -> int:
        """Insert directly into the partition, whose defaults supply the partition's values.

        The server then need not parse those values and route each row by them.
        """
        if not partition:
            return super().fill(table, mark, partition, rows, schema)
        child = _partition_name(mark, [partition[column] for column in mark.partitioned_by])
        # Users' defaults and triggers may exist only on the parent table.
        if child not in self._created and (
            len(schema) > len(rows.columns) or self._exists(table, "relhastriggers")
        ):
            return super().fill(table, mark, partition, rows, schema)
        own = [column for column in rows.columns if column not in partition] or list(partition)
        return self.insert(child, only(rows, own), match_columns(own, schema, mark.table))

    def index(self, table: str, mark: TableMark, key: Schema) -> None:
        name = INDEX_PREFIX + digest([mark.id, sorted(key)])
        if not self._exists(name):
            self.lock_loads(mark.table, shared=False)
            target = f"{self.dialect.name(table)} ({self.names(key)})"
            self.run(f"CREATE INDEX {name} ON {target}")
            self.run(f"ANALYZE {target}")

    def send(self, table: str, rows: Rows, columns: Sequence[str]) -> int:
        return self._copier().from_rows(table, rows, columns, freeze=table in self._created)

    def copy_within(self, table: str, select: str, columns: Sequence[str]) -> int:
        if table in self._created:
            return self._copier().frozen_from_query(table, select, columns)
        return super().copy_within(table, select, columns)

    def _copier(self) -> Copier:
        if self._process is None:
            self._begin()
        return Copier(self._cursor, self._deadline, self._scratch)

    def create_temporary(self, name: str, schema: Schema, key: Schema) -> None:
        self.run(
            f"DROP TABLE IF EXISTS pg_temp.{name}; "
            f"CREATE TEMPORARY TABLE {name} ({', '.join(self.definitions(schema))}) ON COMMIT DROP"
        )

    def analyze(self, table: str) -> None:
        self.run(f"ANALYZE {table}")

    def keep_copy(self, table: str, name: str) -> None:
        """Copy the table. If it has row-level security, so does the copy, which has no policy.

        Otherwise default privileges could show the copy to users whom a policy restricts.
        """
        super().keep_copy(table, name)
        if self._exists(table, "relrowsecurity"):
            self.run(f"ALTER TABLE {self.dialect.name(name)} ENABLE ROW LEVEL SECURITY")


def _partition_name(mark: TableMark, values: list[object]) -> str:
    return f"_etl_{mark.table[:40]}_{digest([mark.id, values])[:16]}"
