"""MySQL and MariaDB: a streamed LOAD DATA, rolled back at any warning."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pymysql
from pymysql.constants import FIELD_TYPE

from etl.core import duck
from etl.core.digests import digest
from etl.core.errors import EtlError
from etl.warehouse.address import CONNECT_SECONDS, STALLED, Address
from etl.warehouse.base import Chunks
from etl.warehouse.change import PreparedLoad
from etl.warehouse.database import COPY_PREFIX, KEYS, Database, Session, index_name
from etl.warehouse.mark import Mark
from etl.warehouse.portable import Portable
from etl.warehouse.schema import Schema
from etl.warehouse.statement import Dialect
from etl.warehouse.timer import announced

_OLD_PREFIX = "_etl_old_"
_OPTIONS = (
    *("ssl_ca", "ssl_cert", "ssl_key", "ssl_key_password", "ssl_disabled"),
    *("ssl_verify_cert", "ssl_verify_identity", "local_infile", "unix_socket"),
)
_SQL_MODE = (
    "STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION,ANSI_QUOTES,NO_BACKSLASH_ESCAPES,PIPES_AS_CONCAT"
)
# Not AUTO_INCREMENT, whose table lock would make loads run in turn.
_ROW_NUMBER = "_etl_row BIGINT UNSIGNED NOT NULL DEFAULT (uuid_short()) INVISIBLE"
_KINDS = {
    FIELD_TYPE.TINY: "SMALLINT",
    FIELD_TYPE.SHORT: "SMALLINT",
    FIELD_TYPE.YEAR: "SMALLINT",
    FIELD_TYPE.INT24: "INTEGER",
    FIELD_TYPE.LONG: "INTEGER",
    FIELD_TYPE.LONGLONG: "BIGINT",
    FIELD_TYPE.FLOAT: "DOUBLE",
    FIELD_TYPE.DOUBLE: "DOUBLE",
    FIELD_TYPE.DATE: "DATE",
    FIELD_TYPE.DATETIME: "TIMESTAMP",
    FIELD_TYPE.TIMESTAMP: "TIMESTAMP",
}
_REMEDIES = {"unknown collation": "etl needs MySQL 8.0.23 or MariaDB 10.5, or later."}


class _Dialect(Dialect):
    casts = {
        "INTEGER": "SIGNED",
        "BIGINT": "SIGNED",
        "VARCHAR": "CHAR",
        "TIMESTAMP": "DATETIME(6)",
    }
    refused = ("#",)

    def row_hash(self, columns: Sequence[str]) -> str:
        values = ", ".join(f"coalesce(md5({column}), '')" for column in columns)
        return f"CAST(conv(left(md5(concat_ws(',', {values})), 15), 16, 10) AS UNSIGNED)"


class MySQL(Database):
    dialect = _Dialect()

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._address = Address.parse(url, _OPTIONS)

    def __str__(self) -> str:
        return str(self._address)

    def _options(self, write: bool) -> dict[str, Any]:
        address = self._address
        # The driver would take a certificate authority and then not check against it.
        verifies = address.switch("ssl_verify_cert", default="ssl_ca" in address.options)
        return {
            **address.options,
            "ssl_verify_cert": verifies,
            "ssl_verify_identity": address.switch("ssl_verify_identity", default=verifies),
            "ssl_disabled": address.switch("ssl_disabled", default=False),
            # With this on, a server can ask for any of the client's files.
            "local_infile": address.switch("local_infile", default=True) and write,
        }

    @contextlib.contextmanager
    def _session(self, scratch: Path | None = None, *, write: bool = False) -> Iterator["_Session"]:
        address, options = self._address, self._options(write)
        try:
            connection = pymysql.connect(
                host=address.host,
                port=address.port or 3306,
                user=address.user,
                password=address.password.encode(),
                database=address.database,
                autocommit=True,
                connect_timeout=min(CONNECT_SECONDS, address.timeout),
                read_timeout=min(CONNECT_SECONDS, address.timeout),
                write_timeout=address.timeout,
                **options,
            )
        except (pymysql.Error, OSError) as error:
            raise self._explained(error) from None
        # The driver has one limit for both the login and statements, and no way to change it.
        connection._read_timeout = address.timeout  # type: ignore[attr-defined]
        try:
            with contextlib.closing(connection):
                yield _Session(connection, scratch, address, options["local_infile"])
        except pymysql.Error as error:
            raise self._explained(error) from None
        except AttributeError as error:
            # When the connection breaks during LOAD DATA, the driver writes to its closed socket.
            if isinstance(error.__context__, pymysql.Error):
                raise self._explained(error.__context__) from None
            raise

    def _explained(self, error: Exception) -> EtlError:
        if isinstance(error, OSError):
            return self._address.error(f"Cannot read a TLS file: {error}", {})
        cause = str(error.args[-1]) or "Lost connection"
        return self._address.error(STALLED if "timed out" in cause else cause, _REMEDIES)


class _Session(Session):
    dialect = MySQL.dialect
    defines_in_transactions = False
    types = {"VARCHAR": "LONGTEXT", "TIMESTAMP": "DATETIME(6)"}
    receipts_definition = (
        "(id VARCHAR(32) PRIMARY KEY, table_name TEXT, table_id TEXT, partition_key TEXT, "
        "receipt LONGTEXT) ENGINE InnoDB CHARSET utf8mb4"
    )

    def __init__(
        self, connection: Any, scratch: Path | None, address: Address, may_send_files: bool
    ) -> None:
        super().__init__()
        self._connection = connection
        self._cursor = connection.cursor()
        self._scratch = scratch
        self._address = address
        self._may_send_files = may_send_files
        # The only collations that tell apart both letter case and trailing spaces.
        is_mariadb = "MariaDB" in connection.get_server_info()
        collation = "utf8mb4_nopad_bin" if is_mariadb else "utf8mb4_0900_bin"
        self._storage = f"ENGINE InnoDB ROW_FORMAT DYNAMIC CHARSET utf8mb4 COLLATE {collation}"
        waits = ("lock_wait", "innodb_lock_wait", "net_read", "net_write")
        self.run(
            f"SET NAMES utf8mb4 COLLATE {collation}, sql_mode = '{_SQL_MODE}', "
            "time_zone = '+00:00', div_precision_increment = 16, "
            # Sorting and grouping would look at the first 1,024 bytes of a text only.
            "max_sort_length = 16384, sort_buffer_size = 16777216, "
            + ", ".join(f"{wait}_timeout = {address.timeout}" for wait in waits)
        )
        # No locks on the gaps between rows, which would make the loads of partitions deadlock.
        self.run("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")

    def run(self, sql: str) -> Sequence[Any]:
        self._cursor.execute(sql)
        return list(self._cursor.fetchall())

    def change(self, sql: str) -> int:
        return int(self._cursor.execute(sql))

    def forbid_writes(self) -> None:
        self.run("START TRANSACTION READ ONLY")

    def select(self, statement: str) -> Chunks:
        from etl.warehouse import results

        cursor = self._connection.cursor(pymysql.cursors.SSCursor)
        cursor.execute(statement)
        try:
            yield from results.fetched(cursor.fetchmany, lambda: _described(cursor))
        finally:
            # Else the driver reads all the rows that are left, when the caller stops early.
            cursor._result.unbuffered_active = False

    def _lock_name(self, table: str, part: str) -> str:
        return f"'etl:{digest([self._address.database, table, part])}'"

    @contextlib.contextmanager
    def lock(self, table: str, part: str) -> Iterator[None]:
        name = self._lock_name(table, part)
        with announced(f"the server to finish another change to {table}"):
            if not self.run(f"SELECT GET_LOCK({name}, {self._address.timeout})")[0][0]:
                raise self._address.error(STALLED, {})
        yield
        self.run(f"DO RELEASE_LOCK({name})")

    def comments(self) -> dict[str, str]:
        return dict(
            self.run(
                "SELECT table_name, table_comment FROM information_schema.tables "
                "WHERE table_schema = database()"
            )
        )

    def columns(self, table: str) -> Schema:
        rows = self.run(
            "SELECT column_name, column_type, data_type FROM information_schema.columns "
            f"WHERE table_schema = database() AND table_name = {self.dialect.literal(table)} "
            "AND column_name <> '_etl_row' ORDER BY ordinal_position"
        )
        return {column: _declared_kind(full, kind) for column, full, kind in rows}

    def create(self, table: str, schema: Schema, mark: Mark) -> None:
        """Rows are stored in the order of their partitions, so each is a range with no index."""
        leading = {c: "VARCHAR(250)" for c in mark.partitioned_by if schema[c] == "VARCHAR"}
        self.run(
            f"CREATE TABLE {self.dialect.name(table)} "
            f"({', '.join(self.definitions({**schema, **leading}))}, "
            f"{_ROW_NUMBER}, PRIMARY KEY ({self.names([*mark.partitioned_by, '_etl_row'])})) "
            f"{self._storage} COMMENT {self.dialect.literal(str(mark))}"
        )

    def _indexed(self, key: Schema) -> str:
        """An index holds 3,072 bytes, so it has the start of each text. Rows settle any tie."""
        length = min(191, 750 // len(key))
        return ", ".join(
            self.dialect.name(column) + f"({length})" * (kind == "VARCHAR")
            for column, kind in key.items()
        )

    def index(self, table: str, mark: Mark, key: Schema) -> None:
        index, name = index_name(mark, key), self.dialect.name(table)
        if not self.run(f"SHOW INDEX FROM {name} WHERE key_name = '{index}'"):
            schema = self.columns(table)
            whole = {**{column: schema[column] for column in mark.partitioned_by}, **key}
            self.run(f"CREATE INDEX {index} ON {name} ({self._indexed(whole)})")

    def delete(self, mark: Mark, partition: Mapping[str, object], key: Schema) -> int:
        # Any other plan might scan, and wait for, the rows of a partition that is being loaded.
        keys, index = (f"{KEYS} k STRAIGHT_JOIN", index_name(mark, key)) if key else ("", "PRIMARY")
        return self.change(
            f"DELETE t FROM {keys} {self.dialect.name(mark.table)} t FORCE INDEX ({index}) "
            f"WHERE {self.same(partition, key)}"
        )

    def hold_keys(self, keys: Portable, columns: Sequence[str]) -> None:
        schema = dict(zip(columns, keys.schema.values(), strict=True))
        self.run(
            f"CREATE TEMPORARY TABLE {KEYS} ({', '.join(self.definitions(schema))}, {_ROW_NUMBER}, "
            f"PRIMARY KEY (_etl_row), INDEX ({self._indexed(schema)})) {self._storage}"
        )
        self.insert(KEYS, keys, columns)

    def insert(self, table: str, rows: Portable, columns: Sequence[str]) -> int:
        name = self.dialect.name(table)
        if not (self._may_send_files and self.run("SELECT @@local_infile")[0][0]):
            return self._insert_in_batches(f"{name} ({self.names(columns)})", rows)
        with rows.tab_separated(self._scratch) as pipe:
            written = self.change(
                f"LOAD DATA LOCAL INFILE '/dev/fd/{pipe.fileno()}' INTO TABLE {name} "
                "CHARACTER SET utf8mb4 FIELDS TERMINATED BY x'09' ESCAPED BY x'5c' "
                f"LINES TERMINATED BY x'0a' ({self.names(columns)})"
            )
        self._refuse_warnings()
        return written

    def _insert_in_batches(self, target: str, rows: Portable) -> int:
        """For a server with local_infile off. DuckDB spells the rows, and Python joins them."""
        values = ", ".join(_spelling(column, kind) for column, kind in rows.schema.items())
        written = 0
        with duck.connect(self._scratch, shared=True) as engine:
            engine.execute(f"SELECT concat_ws(',', {values}) FROM {rows.subquery}")
            for batch in _batches(iter(lambda: engine.fetchmany(500), [])):
                written += self.change(f"INSERT INTO {target} VALUES ({'),('.join(batch)})")
                self._refuse_warnings()
        return written

    def _refuse_warnings(self) -> None:
        """LOAD DATA LOCAL cuts, zeroes or skips what does not fit, even in strict mode."""
        if self._cursor.warning_count:
            raise EtlError(
                f"{self._address} would not store the rows as they are, so nothing was loaded: "
                f"{self.run('SHOW WARNINGS LIMIT 1')[0][2]}. If the table was altered, undo that "
                "or drop it."
            )

    def keep_copy(self, table: str, name: str) -> None:
        """With a primary key, which some servers require. The comment stays behind."""
        columns, copy = self.names(self.columns(table)), self.dialect.name(name)
        draft, source = COPY_PREFIX + table, self.dialect.name(table)
        with self.lock(table, ""):
            self.run(f"DROP TABLE IF EXISTS {draft}")
            self.run(f"CREATE TABLE {draft} LIKE {source}")
            self.run(f"ALTER TABLE {draft} COMMENT ''")
            self.run(f"INSERT INTO {draft} ({columns}) SELECT {columns} FROM {source}")
            self.run(f"RENAME TABLE {draft} TO {copy}")

    def swap(self, copy: str, table: str, exists: bool) -> None:
        name, old = self.dialect.name(table), _OLD_PREFIX + table
        self.run(f"RENAME TABLE {f'{name} TO {old}, ' * exists}{copy} TO {name}")
        self.run(f"DROP TABLE IF EXISTS {old}")

    def _load_locked(self, loads: Sequence[PreparedLoad]) -> int:
        self._drop_abandoned_copies()
        return super()._load_locked(loads)

    def _drop_abandoned_copies(self) -> None:
        """MySQL cannot roll back a CREATE, so a load that failed or was killed leaves its copy."""
        for copy in self.comments():
            if copy.startswith((COPY_PREFIX, _OLD_PREFIX)):
                lock = self._lock_name(copy[len(COPY_PREFIX) :], "")
                if self.run(f"SELECT GET_LOCK({lock}, 0)")[0][0]:
                    self.run(f"DROP TABLE IF EXISTS {self.dialect.name(copy)}")
                    self.run(f"DO RELEASE_LOCK({lock})")


def _described(cursor: Any) -> list[tuple[str, str]]:
    return [(column[0], _kind(column[1], column[3], column[5])) for column in cursor.description]


def _kind(code: int, length: int, scale: int) -> str:
    if code == FIELD_TYPE.NEWDECIMAL:
        return f"DECIMAL(38,{scale})"
    return "BOOLEAN" if (code, length) == (FIELD_TYPE.TINY, 1) else _KINDS.get(code, "VARCHAR")


def _declared_kind(full: str, kind: str) -> str:
    if kind == "decimal":
        return full.upper()
    known = {"longtext": "VARCHAR", "datetime": "TIMESTAMP", "int": "INTEGER"}
    return "BOOLEAN" if full == "tinyint(1)" else known.get(kind, kind.upper())


def _spelling(column: str, kind: str) -> str:
    text = f"CAST({duck.name(column)} AS VARCHAR)"
    if kind != "BOOLEAN":
        text = f"'''' || replace({text}, '''', '''''') || ''''"
    return f"coalesce({text}, 'NULL')"


def _batches(pages: Iterator[list[tuple[str]]]) -> Iterator[list[str]]:
    """About a million characters at a time, well within any max_allowed_packet."""
    batch: list[str] = []
    size = 0
    for page in pages:
        for (row,) in page:
            batch.append(row)
            if (size := size + len(row)) > 1_000_000:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch
