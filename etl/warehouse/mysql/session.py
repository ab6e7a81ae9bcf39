"""One connection to MySQL or MariaDB, with the SQL for locks, tables and LOAD DATA."""

import contextlib
import dataclasses
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pymysql
from pymysql.constants import ER

from etl.core import duck
from etl.core.digests import digest
from etl.core.errors import EtlError
from etl.sources.databases.address import STALLED, Address
from etl.sources.databases.mysql_connection import connect
from etl.sources.rows import Rows
from etl.warehouse import streaming
from etl.warehouse.base import Chunks
from etl.warehouse.built_rows import BuiltRows
from etl.warehouse.lock_wait import NOTICE_SECONDS
from etl.warehouse.mysql.catalog import (
    ROW_NUMBER,
    MySQLCatalog,
    adding_columns,
    indexes,
    marked_row_number,
    table_info,
)
from etl.warehouse.mysql.dialect import MySQLDialect
from etl.warehouse.mysql.values import (
    batches,
    declared_kind,
    literal_sql,
    result_columns,
    stored_kind,
)
from etl.warehouse.portable import only
from etl.warehouse.schema import Schema, match_columns
from etl.warehouse.server_session import DIAGNOSIS_SECONDS, ServerSession
from etl.warehouse.session import COPY_PREFIX, INDEX_PREFIX
from etl.warehouse.table_mark import TableMark

_OLD_PREFIX = "_etl_old_"
_SQL_MODE = (
    "STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION,ANSI_QUOTES,NO_BACKSLASH_ESCAPES,PIPES_AS_CONCAT"
)
# The code of a harmless warning, that a replica would give `_etl_row` other values.
_UNSAFE_FOR_STATEMENT_LOG = 1592


class MySQLSession(ServerSession):
    dialect = MySQLDialect()
    defines_in_transactions = False
    differs = "NOT ({} <=> {})"
    types = {"VARCHAR": "LONGTEXT", "TIMESTAMP": "DATETIME(6)"}
    receipts_definition = (
        "(id VARCHAR(32) PRIMARY KEY, table_name TEXT, table_id TEXT, partition_key TEXT, "
        "receipt LONGTEXT) ENGINE InnoDB CHARSET utf8mb4"
    )

    def __init__(
        self, connection: Any, address: Address, scratch: Path | None, *, write: bool
    ) -> None:
        super().__init__(address, scratch, write=write)
        self._connection = connection
        self._cursor = connection.cursor()
        self._lock_seconds = address.lock_timeout if write else address.timeout
        # The only collations that tell apart both letter case and trailing spaces.
        is_mariadb = "MariaDB" in connection.get_server_info()
        collation = "utf8mb4_nopad_bin" if is_mariadb else "utf8mb4_0900_bin"
        self._storage = f"ENGINE InnoDB ROW_FORMAT DYNAMIC CHARSET utf8mb4 COLLATE {collation}"
        self.run(
            f"SET NAMES utf8mb4 COLLATE {collation}, sql_mode = '{_SQL_MODE}', "
            "time_zone = '+00:00', div_precision_increment = 16, "
            # Sorting and grouping would look at the first 1,024 bytes of a text only.
            "max_sort_length = 16384, sort_buffer_size = 16777216, "
            f"lock_wait_timeout = {self._lock_seconds}, "
            f"innodb_lock_wait_timeout = {self._lock_seconds}, "
            f"net_read_timeout = {address.timeout}, net_write_timeout = {address.timeout}"
        )
        # Gap locks would make parallel loads of partitions deadlock, and READ COMMITTED takes none.
        # A server that logs statements needs REPEATABLE READ, so there a table's loads take turns.
        logs_statements = "SELECT @@log_bin AND @@binlog_format = 'STATEMENT'"
        self._locks_gaps = bool(self.run(logs_statements)[0][0])
        level = "REPEATABLE READ" if self._locks_gaps else "READ COMMITTED"
        self.run(f"SET SESSION TRANSACTION ISOLATION LEVEL {level}")

    def run(self, sql: str) -> Sequence[Any]:
        self._cursor.execute(sql)
        return list(self._cursor.fetchall())

    def change(self, sql: str) -> int:
        return int(self._cursor.execute(sql))

    def forbid_writes(self) -> None:
        self.run("START TRANSACTION READ ONLY")

    def select(self, statement: str) -> Chunks:
        from etl.warehouse import arrow_results

        cursor = self._connection.cursor(pymysql.cursors.SSCursor)
        cursor.execute(statement)
        try:
            yield from arrow_results.fetched(cursor.fetchmany, lambda: result_columns(cursor))
        finally:
            # Otherwise the driver would read all remaining rows when the caller stops early.
            cursor._result.unbuffered_active = False

    def commit(self) -> None:
        self.run("COMMIT")
        self.run("DO RELEASE_ALL_LOCKS()")

    def _lock_name(self, table: str, part: str) -> str:
        return f"'etl:{digest([self._address.database, table, part])}'"

    def lock(self, table: str, part: str) -> None:
        name = self._lock_name(table, part)
        if not self.run(f"SELECT GET_LOCK({name}, {self._address.timeout})")[0][0]:
            raise self._address.error(STALLED, {})

    def lock_loads(self, table: str, *, shared: bool) -> None:
        """MySQL has no shared advisory lock, so this builds one from exclusive locks.

        Each sharer passes a gate, and holds a lock whose name ends in its connection's id. An
        exclusive holder keeps the gate, and waits until no such lock is left.
        """
        gate = self._lock_name(table, "loads")
        self.lock(table, "loads")
        if shared and not self._locks_gaps:
            self.run(f"DO GET_LOCK(concat({gate}, connection_id()), 0), RELEASE_LOCK({gate})")
            return
        began = time.monotonic()
        while self.run(
            "SELECT 1 FROM information_schema.processlist "
            f"WHERE id <> connection_id() AND IS_USED_LOCK(concat({gate}, id))"
        ):
            if time.monotonic() - began > self._address.timeout:
                raise self._address.error(STALLED, {})
            if time.monotonic() - began > NOTICE_SECONDS:
                self.waiting.note(f"another load of {table}")
            time.sleep(0.1)

    def alter(self, table: str, statement: str) -> None:
        self._retry_for_lock([table], lambda: self.try_alter(table, statement))

    def try_alter(self, table: str, statement: str) -> bool:
        try:
            with self._short_lock_timeout():
                self.run(statement)
        except pymysql.OperationalError as error:
            if error.args[0] not in (ER.LOCK_WAIT_TIMEOUT, ER.LOCK_DEADLOCK):
                raise
            return False
        return True

    @contextlib.contextmanager
    def _short_lock_timeout(self) -> Iterator[None]:
        """Wait for a table's lock for only one second, the least that MySQL allows."""
        self.run("SET lock_wait_timeout = 1")
        try:
            yield
        finally:
            if self._connection.open:
                self.run(f"SET lock_wait_timeout = {self._lock_seconds}")

    def _users_of(self, tables: Iterable[str]) -> str:
        return _open_transactions(self._cursor, self._connection.thread_id())

    def _blockers(self) -> str:
        address = dataclasses.replace(self._address, timeout=DIAGNOSIS_SECONDS)
        own = self._connection.thread_id()
        with (
            contextlib.suppress(pymysql.Error, OSError),
            connect(address, write=False) as connection,
        ):
            cursor = connection.cursor()
            if cursor.execute(
                "SELECT 1 FROM information_schema.processlist "
                f"WHERE id = {own} AND state LIKE '%lock'"
            ) or cursor.execute(
                "SELECT 1 FROM information_schema.innodb_trx "
                f"WHERE trx_mysql_thread_id = {own} AND trx_state = 'LOCK WAIT'"
            ):
                return _open_transactions(cursor, own)
        return ""

    def is_empty(self, table: str, partition: Mapping[str, object]) -> bool:
        if self._write:
            return super().is_empty(table, partition)
        try:
            with self._short_lock_timeout():
                return super().is_empty(table, partition)
        # The table may be locked, unreadable for this user, or just dropped or altered.
        except pymysql.DatabaseError:
            if not self._connection.open:
                raise
            return False

    def marks(self, *tables: str) -> dict[str, str]:
        own = "table_schema = database()"
        if tables:
            own += f" AND table_name IN {self.dialect.literal(tables)}"
        comments = self.run(
            f"SELECT table_name, table_comment FROM information_schema.tables WHERE {own}"
        )
        marks = self.run(
            "SELECT table_name, column_comment FROM information_schema.columns "
            f"WHERE {own} AND column_name = '_etl_row' AND column_comment <> ''"
        )
        return dict([*comments, *marks])

    def columns(self, table: str) -> Schema:
        rest = "AND column_name <> '_etl_row' ORDER BY ordinal_position"
        rows = table_info(self, table, "column_name, column_type, data_type", "columns", rest)
        return {column: declared_kind(full, kind) for column, full, kind in rows}

    def create(self, table: str, schema: Schema, mark: TableMark) -> None:
        """The primary key starts with the partition's columns, so a partition needs no index."""
        leading = {c: "VARCHAR(250)" for c in mark.partitioned_by if schema[c] == "VARCHAR"}
        if table.startswith(COPY_PREFIX):
            self.run(f"DROP TABLE IF EXISTS {table}, {_OLD_PREFIX}{mark.table}")
        self.run(
            f"CREATE TABLE {self.dialect.name(table)} "
            f"({', '.join(self.definitions({**schema, **leading}))}, "
            f"{marked_row_number(mark)}, "
            f"PRIMARY KEY ({self.names([*mark.partitioned_by, '_etl_row'])})) {self._storage}"
        )

    def result_columns(self, select: str) -> list[tuple[str, str]]:
        self.run(f"SELECT * FROM ({select}\n) q LIMIT 0")
        return [(name, stored_kind(kind)) for name, kind in result_columns(self._cursor)]

    def add_columns(self, table: str, added: Schema, order: Sequence[str]) -> None:
        clauses = adding_columns(self, added, order)
        self.alter(table, f"ALTER TABLE {self.dialect.name(table)} {', '.join(clauses)}")

    def _index_columns(self, key: Schema) -> str:
        """The key's columns for an index, with only a prefix of each text to fit 3,072 bytes."""
        length = min(191, 750 // len(key))
        name = self.dialect.name
        return ", ".join(
            f"{name(column)}({length})" if kind == "VARCHAR" else name(column)
            for column, kind in key.items()
        )

    def index(self, table: str, mark: TableMark, key: Schema) -> None:
        if not self._index_of(table, mark, key):
            schema = self.columns(table)
            whole = {**{column: schema[column] for column in mark.partitioned_by}, **key}
            index, name = INDEX_PREFIX + digest([mark.id, sorted(key)]), self.dialect.name(table)
            self.lock_loads(mark.table, shared=False)
            self.alter(table, f"CREATE INDEX {index} ON {name} ({self._index_columns(whole)})")

    def _index_of(self, table: str, mark: TableMark, key: Schema) -> str | None:
        """The name of etl's index on this key, if there is one."""
        for name, columns in indexes(self, table).items():
            if name.startswith(INDEX_PREFIX) and set(columns) == {*mark.partitioned_by, *key}:
                return name
        return None

    def delete(self, mark: TableMark, condition: str, key: Schema, held_in: str) -> int:
        # Any other plan might scan, and wait for, the rows of a partition that is being loaded.
        keys, index = "", "PRIMARY"
        if key:
            keys = f"{held_in} k STRAIGHT_JOIN"
            index = self._index_of(mark.table, mark, key) or index
        rows = f"{keys} {self.dialect.name(mark.table)} t FORCE INDEX ({index})"
        # The visible foreign keys have been checked. One hidden from this user must not cascade.
        self.run("SET foreign_key_checks = 0")
        deleted = self.change(f"DELETE t FROM {rows} WHERE {condition}")
        self.run("SET foreign_key_checks = 1")
        return deleted

    def update(self, table: str, source: str, columns: Sequence[str], condition: str) -> None:
        values = ", ".join(f"t.{name} = n.{name}" for name in map(self.dialect.name, columns))
        self.run(
            f"UPDATE {source} n JOIN {self.dialect.name(table)} t SET {values} WHERE {condition}"
        )

    def create_temporary(self, name: str, schema: Schema, key: Schema) -> None:
        parts = [*self.definitions(schema), ROW_NUMBER, "PRIMARY KEY (_etl_row)"]
        if key:
            parts.append(f"INDEX ({self._index_columns(key)})")
        self.run(f"DROP TEMPORARY TABLE IF EXISTS {name}")
        self.run(f"CREATE TEMPORARY TABLE {name} ({', '.join(parts)}) {self._storage}")

    def fill(
        self,
        table: str,
        mark: TableMark,
        partition: Mapping[str, object],
        rows: Rows,
        schema: Schema,
    ) -> int:
        """Send the partition's values once, so that the server need not parse them in each row."""
        others = [column for column in rows.columns if column not in partition]
        if isinstance(rows, BuiltRows) or not (others and self._can_load_data()):
            return super().fill(table, mark, partition, rows, schema)
        columns = match_columns(others, schema, mark.table)
        return self._load_data(table, only(rows, others), columns, partition)

    def send(self, table: str, rows: Rows, columns: Sequence[str]) -> int:
        if self._can_load_data():
            return self._load_data(table, rows, columns, {})
        return self._insert_in_batches(f"{self.dialect.name(table)} ({self.names(columns)})", rows)

    def _can_load_data(self) -> bool:
        is_allowed = self._write and self._address.switch("local_infile", default=True)
        return bool(is_allowed and self.run("SELECT @@local_infile")[0][0])

    def _load_data(
        self, table: str, rows: Rows, columns: Sequence[str], constants: Mapping[str, object]
    ) -> int:
        name, literal = self.dialect.name, self.dialect.literal
        values = ", ".join(f"{name(column)} = {literal(v)}" for column, v in constants.items())
        set_clause = f"SET {values}" if values else ""
        with streaming.piped(rows, self._scratch) as pipe:
            written = self.change(
                f"LOAD DATA LOCAL INFILE '/dev/fd/{pipe.fileno()}' INTO TABLE {name(table)} "
                "CHARACTER SET utf8mb4 FIELDS TERMINATED BY x'09' ESCAPED BY x'5c' "
                f"LINES TERMINATED BY x'0a' ({self.names(columns)}) {set_clause}"
            )
        self._refuse_warnings()
        return written

    def _insert_in_batches(self, target: str, rows: Rows) -> int:
        """For a server with local_infile off. DuckDB writes each row as SQL; Python joins them."""
        values = ", ".join(literal_sql(column, kind) for column, kind in rows.columns.items())
        written = 0
        with duck.connect(self._scratch, shared=True) as engine:
            engine.execute(f"SELECT concat_ws(',', {values}) FROM {rows.subquery}")
            for batch in batches(iter(lambda: engine.fetchmany(500), [])):
                written += self.change(f"INSERT INTO {target} VALUES ({'),('.join(batch)})")
                self._refuse_warnings()
        return written

    def _refuse_warnings(self) -> None:
        """Raise at a warning: LOAD DATA LOCAL alters or skips bad values, even in strict mode."""
        warnings = self.run("SHOW WARNINGS") if self._cursor.warning_count else []
        texts = [text for _, code, text in warnings if code != _UNSAFE_FOR_STATEMENT_LOG]
        if texts:
            raise EtlError(
                f"{self._address} would not store the rows as they are, so nothing was loaded: "
                f"{texts[0]}. If the table was altered, undo that or drop it."
            )

    def keep_copy(self, table: str, name: str) -> None:
        """Copy the table with its primary key, which some servers require, but not its mark."""
        generated = MySQLCatalog(self).generated_columns(table)
        columns = self.names([column for column in self.columns(table) if column not in generated])
        draft, source = COPY_PREFIX + table, self.dialect.name(table)
        self.lock_loads(table, shared=False)
        self.run(f"DROP TABLE IF EXISTS {draft}")
        self.run(f"CREATE TABLE {draft} LIKE {source}")
        self.run(f"ALTER TABLE {draft} MODIFY {ROW_NUMBER}, COMMENT ''")
        self.run(f"INSERT INTO {draft} ({columns}) SELECT {columns} FROM {source}")
        self.run(f"RENAME TABLE {draft} TO {self.dialect.name(name)}")

    def swap(self, copy: str, table: str, exists: bool) -> None:
        name, old = self.dialect.name(table), _OLD_PREFIX + table
        renames = f"{copy} TO {name}"
        if exists:
            # A snapshot taken while the copy was filled would find it empty. After FORCE has
            # rebuilt the copy, the server tells such a reader to start again.
            self.run(f"ALTER TABLE {copy} FORCE")
            renames = f"{name} TO {old}, {renames}"
        self.alter(table, f"RENAME TABLE {renames}")
        self._try_drop(old)

    def drop_abandoned_copies(self) -> None:
        for (copy,) in self.run("SHOW TABLES"):
            if copy.startswith((COPY_PREFIX, _OLD_PREFIX)):
                lock = self._lock_name(copy[len(COPY_PREFIX) :], "loads")
                if self.run(f"SELECT GET_LOCK({lock}, 0)")[0][0]:
                    self._try_drop(copy)

    def _try_drop(self, table: str) -> None:
        """Drop a leftover table. If it is in use or a foreign key refers to it, leave it."""
        with contextlib.suppress(pymysql.DatabaseError):
            self.try_alter(table, f"DROP TABLE IF EXISTS {self.dialect.name(table)}")


def _open_transactions(cursor: Any, own: int) -> str:
    """Describe the oldest open transactions. The server does not say which has locked a table."""
    try:
        cursor.execute(
            "SELECT id, user, host FROM information_schema.processlist "
            "JOIN information_schema.innodb_trx ON trx_mysql_thread_id = id "
            f"WHERE id <> {own} ORDER BY db <=> database() DESC, trx_started"
        )
    except pymysql.OperationalError:
        # Without the PROCESS right, a user sees no transactions, and only its own connections.
        return "another connection, which a user with the PROCESS right could name"
    found = [f"connection {id_} ({user}, {host})" for id_, user, host in cursor.fetchall()]
    return " or ".join(found[:3])
