"""PostgreSQL as a source: COPY, and each row's xmin to tell what was written since the last run."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import psycopg2

from etl.core.digests import digest
from etl.core.errors import EtlError
from etl.sources.databases.address import CONNECT_SECONDS, STALLED, Address
from etl.sources.databases.postgres_connection import cause_of, connected, hang_up
from etl.sources.databases.snapshot import Selection, Snapshot, SourceColumn, decimal

# By type OID: the DuckDB type, and the SQL for a value. Any other type but numeric is text.
_TYPES = {
    16: ("BOOLEAN", "{}"),
    21: ("SMALLINT", "{}"),
    23: ("INTEGER", "{}"),
    20: ("BIGINT", "{}"),
    700: ("DOUBLE", "{}::float8"),
    701: ("DOUBLE", "{}"),
    1082: ("DATE", "{}"),
    1114: ("TIMESTAMP", "{}"),
    1184: ("TIMESTAMP", "{} AT TIME ZONE 'UTC'"),
}
_NUMERIC = 1700
# These are set for one transaction only, since a pooler passes the connection on to others.
_SETTINGS = {
    "TimeZone": "UTC",
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
    "bytea_output": "hex",
    "extra_float_digits": 3,
    "jit": "off",
}
_REMEDIES = {
    "relation .* not exist": "Correct the name, with its letter case and any schema.",
    "column .* not exist": "Correct the name, with its letter case.",
    "permission denied": "Grant SELECT to the source's user, or leave out columns that it may not "
    "read, with source_columns.",
    "invalid dsn": "Correct the options after the ? of the source URL.",
    "PGRES_COPY_OUT": "The connection broke, and nothing was stored. Run again.",
    "statement timeout": "Raise statement_timeout for the source's user.",
    "conflict with recovery": "Run again, or turn on hot_standby_feedback on the replica.",
}
_ATTEMPTS = 3
# A row's xmin has 32 bits, and tells which of two transactions is older only if they are near.
_FARTHEST_TRANSACTION = 2**30

# After TRUNCATE or a rewriting ALTER, a table looks empty to a snapshot from before.
_REWRITTEN = """
    SELECT 1 FROM pg_locks l LEFT JOIN pg_class c ON c.oid = l.relation
    WHERE l.pid = pg_backend_pid() AND l.locktype = 'relation'
        AND (c.oid IS NULL OR c.relfilenode NOT IN (0, pg_relation_filenode(c.oid)))
"""
_KEY = """
    SELECT attname, relkind = 'p' OR NOT relhassubclass
    FROM pg_constraint k
    JOIN pg_class c ON c.oid = conrelid
    JOIN pg_attribute ON attrelid = conrelid AND attnum = ANY (conkey)
    WHERE conrelid = %(table)s::regclass AND contype = 'p'
    ORDER BY array_position(conkey, attnum)
"""
# The first column says whether xmin reveals every change. The next two are the snapshot's bounds.
# The rest cover what can change rows without a new xmin: a restore or failover, attached or
# rewritten tables, replaced columns, and renamed enum labels.
_POSITION = """
    WITH RECURSIVE family AS (
        SELECT %(table)s::regclass::oid AS oid
        UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = family.oid
    )
    SELECT
        bool_and(relkind IN ('r', 'p', 'm') AND NOT row_security_active(oid))
            AND coalesce((SELECT has_column_privilege(attrelid, attnum, 'SELECT') FROM pg_attribute
                          WHERE attrelid = %(table)s::regclass AND attname = 'xmin'), false),
        txid_snapshot_xmin(txid_current_snapshot()),
        txid_snapshot_xmax(txid_current_snapshot()),
        pg_postmaster_start_time()::text,
        array_agg((oid, relfilenode) ORDER BY oid)::text,
        (SELECT array_agg((attname, atttypid, atttypmod) ORDER BY attnum)::text
         FROM pg_attribute WHERE attrelid = %(table)s::regclass),
        (SELECT array_agg(enumlabel ORDER BY oid)::text FROM pg_enum)
    FROM family JOIN pg_class USING (oid)
"""


def address(url: str) -> Address:
    return Address.parse(url, role="source")


@contextlib.contextmanager
def snapshot(url: str, selection: Selection) -> Iterator[Snapshot]:
    server = address(url)
    try:
        with connected(server, CONNECT_SECONDS) as connection:
            taken = _Snapshot(connection, server, selection)
            yield taken
            taken.end()
    except psycopg2.Error as error:
        raise server.error(cause_of(error), _REMEDIES) from None


class _Snapshot(Snapshot):
    def __init__(self, connection: Any, server: Address, selection: Selection) -> None:
        super().__init__(selection)
        self._connection, self._server, self._cursor = connection, server, connection.cursor()
        self.columns = list(map(self._column, self._begin()))
        if selection.table:
            key = self.run(_KEY, table=self.table)
            self.key = [name for name, _ in key]
            self.is_key_enforced = all(spans_children for _, spans_children in key)

    def _begin(self) -> Sequence[Any]:
        """Take the snapshot and the tables' locks, and describe the columns."""
        settings = "".join(f"; SET LOCAL {name} = '{value}'" for name, value in _SETTINGS.items())
        for _ in range(_ATTEMPTS):
            self.run(f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY{settings}")
            self.run(f"{self.select} LIMIT 0")
            described: Sequence[Any] = self._cursor.description
            if not self.run(_REWRITTEN):
                return described
            self.run("ROLLBACK")
        raise EtlError(
            f"{self._server}: {self.selection} was emptied or rewritten each time that it was "
            "about to be read. Run again when that is over."
        )

    def _column(self, described: Any) -> SourceColumn:
        kind, value = _TYPES.get(described.type_code, ("VARCHAR", "{}"))
        if described.type_code == _NUMERIC and described.precision:
            kind = decimal(described.precision, described.scale)
        return SourceColumn(described.name, kind, value.format(f"q.{self.quoted(described.name)}"))

    def run(self, sql: str, **values: object) -> Sequence[Any]:
        with self._stall_timeout():
            self._cursor.execute(sql, values or None)
        return self._cursor.fetchall() if self._cursor.description else []

    def export(self, columns: Sequence[SourceColumn], condition: str, to: BinaryIO) -> int:
        values = ", ".join(column.sql for column in columns)
        with self._stall_timeout(to):
            self._cursor.copy_expert(
                f"COPY (SELECT '', {values} FROM {self.relation} WHERE {condition}) TO STDOUT", to
            )
        return int(self._cursor.rowcount)

    def end(self) -> None:
        # A pooler throws away a connection that its client leaves within a transaction.
        if not self._connection.closed:
            self.run("ROLLBACK")
            self._connection.close()

    def position(self) -> dict[str, Any] | None:
        return self._position

    @functools.cached_property
    def _position(self) -> dict[str, Any] | None:
        if not self.selection.table:
            return None
        [(has_xmin, oldest, following, *layout)] = self.run(_POSITION, table=self.table)
        return {"xmin": oldest, "xmax": following, "layout": digest(layout)} if has_xmin else None

    def written_since(self, position: dict[str, Any]) -> str | None:
        """A row that the last snapshot could not see has that snapshot's xmin, or a later one."""
        now = self._position
        if not now or now["layout"] != position["layout"] or now["xmax"] < position["xmax"]:
            return None
        if now["xmax"] - position["xmin"] > _FARTHEST_TRANSACTION:
            return None
        return f"age(q.xmin) <= age('{position['xmin'] % 2**32}'::xid)"

    @contextlib.contextmanager
    def _stall_timeout(self, output: BinaryIO | None = None) -> Iterator[None]:
        """Close the connection if the server sends nothing for as long as the timeout."""
        has_ended, has_stalled = threading.Event(), threading.Event()

        def watch() -> None:
            received = 0
            while not has_ended.wait(self._server.timeout):
                before, received = received, output.tell() if output else 0
                if received == before:
                    has_stalled.set()
                    hang_up(self._connection)
                    return

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield
        except psycopg2.Error:
            if has_stalled.is_set():
                raise self._server.error(STALLED, {}) from None
            raise
        finally:
            has_ended.set()
            watcher.join()
