"""One connection to HiveServer2, or to Spark's Thrift Server, which has the same protocol."""

import contextlib
import getpass
import logging
import re
import ssl
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from etl.core.errors import EtlError
from etl.sources.databases.address import STALLED, Address
from etl.warehouse.base import Chunks
from etl.warehouse.hive.dialect import HiveDialect
from etl.warehouse.schema import Schema
from etl.warehouse.table_mark import TableMark

# A running statement is polled, so even a long one never leaves the server silent for long.
_SILENT_SECONDS = 120
_SETTINGS = {
    # Given as a variable, which Spark also reads. Hive with authorisation refuses Spark's settings.
    "set:hivevar:spark.sql.session.timeZone": "UTC",
    # Statistics do not follow a change of location.
    "set:hiveconf:hive.compute.query.using.stats": "false",
    "set:hiveconf:hive.resultset.use.unique.column.names": "false",
    # Without it, Hive takes the numbers in GROUP BY 1, 2 for constants.
    "set:hiveconf:hive.groupby.position.alias": "true",
}
_KINDS = {"STRING": "VARCHAR", "INT": "INTEGER", "TINYINT": "SMALLINT", "FLOAT": "DOUBLE"}
# An error which says that a database, table or partition is missing, not that the metastore failed.
_NOT_FOUND = re.compile(r"(?!.*(Hive|Meta)Exception).*(Analysis|Semantic|NoSuch\w+)Exception")
_REMEDIES = {
    "SCHEMA_NOT_FOUND": "Run a pipeline that loads a table first.",
    "validating the login": "Check the user and the password in the warehouse setting.",
    "read 0 bytes": "Check that the server is up, and the URL's auth and ssl. Then run again.",
    # Thrift says no more than this of a certificate that it does not trust.
    "Could not connect to any": "Check that the server is running there. With TLS, check ssl_ca.",
    "None of the mechanisms": "auth=GSSAPI needs a package: pip install kerberos",
}


@dataclass(frozen=True)
class Description:
    columns: Schema
    location: str
    comment: str


class HiveSession:
    dialect = HiveDialect()

    def __init__(self, cursor: Any, database: str) -> None:
        self._cursor = cursor
        self._database = self.dialect.name(database)

    def run(self, sql: str) -> None:
        self._cursor.execute(sql)

    def rows(self, sql: str) -> list[Any]:
        self.run(sql)
        return list(self._cursor.fetchall())

    def select(self, statement: str) -> Chunks:
        from etl.warehouse import arrow_results

        self.run(f"USE {self._database}")
        self.run(statement)
        columns = [
            (name, f"DECIMAL({digits},{scale})" if kind == "DECIMAL" else _KINDS.get(kind, kind))
            for name, kind, _, _, digits, scale, _ in self._cursor.description
        ]
        yield from arrow_results.fetched(self._cursor.fetchmany, lambda: columns)

    # Reading the metastore

    def _rows_if_exists(self, sql: str) -> list[Any]:
        from impala.error import Error

        try:
            return self.rows(sql)
        except Error as error:
            if _NOT_FOUND.match(str(error)):
                return []
            raise

    def tables(self) -> list[str]:
        # Spark puts the database first, and Hive has the name alone.
        return [row[:2][-1] for row in self._rows_if_exists(f"SHOW TABLES IN {self._database}")]

    def partitions(self, table: str) -> list[dict[str, str]]:
        return [
            {unquote(k): unquote(v) for k, _, v in (p.partition("=") for p in path.split("/"))}
            for (path,) in self.rows(f"SHOW PARTITIONS {self.qualified(table)}")
        ]

    def describe(self, table: str, partition: Mapping[str, object]) -> Description | None:
        """The columns, location and comment of a table or partition. None if it is missing."""
        found = self._rows_if_exists(f"DESCRIBE FORMATTED {self.qualified(table, partition)}")
        rows = [[(cell or "").strip() for cell in row] for row in found]
        if not rows:
            return None
        end = next(n for n, row in enumerate(rows) if row[0].startswith("# Detailed"))
        columns = {
            name: _KINDS.get(kind.upper(), kind.upper())
            for name, kind, _ in rows[:end]
            if kind not in ("", "data_type")
        }
        details = rows[end:]
        # A partition's location comes before its table's.
        location = next((row[1] for row in details if row[0].rstrip(":") == "Location"), "")
        comment = next((cell for row in details for cell in row if cell.startswith("etl:")), "")
        return Description(columns, location, comment.replace('\\"', '"'))

    # Changing tables

    def create_database(self) -> None:
        # Check first, since even IF NOT EXISTS needs the right to create a database.
        if not self._rows_if_exists(f"DESCRIBE DATABASE {self._database}"):
            self.run(f"CREATE DATABASE IF NOT EXISTS {self._database}")

    def create(self, table: str, mark: TableMark, schema: Schema, location: str) -> None:
        partitioning = {column: schema[column] for column in mark.partitioned_by}
        stored = {column: kind for column, kind in schema.items() if column not in partitioning}
        partitioned = f"PARTITIONED BY {self._definitions(partitioning)}" if partitioning else ""
        self.run(
            f"CREATE EXTERNAL TABLE {self.qualified(table)} {self._definitions(stored)} "
            f"COMMENT {self.dialect.text(str(mark))} {partitioned} "
            f"STORED AS PARQUET LOCATION {self.dialect.text(location)}"
        )

    def drop(self, table: str) -> None:
        """The table is external, so its files stay."""
        self.run(f"DROP TABLE IF EXISTS {self.qualified(table)}")

    def rename(self, table: str, name: str) -> None:
        self.run(f"ALTER TABLE {self.qualified(table)} RENAME TO {self.qualified(name)}")

    def copy(self, table: str, name: str) -> None:
        """The copy is a managed table, whose files are the server's."""
        rows = f"SELECT * FROM {self.qualified(table)}"
        self.run(f"CREATE TABLE {self.qualified(name)} STORED AS PARQUET AS {rows}")

    def add_columns(self, mark: TableMark, columns: Schema) -> None:
        from impala.error import Error

        if not columns:
            return
        statement = (
            f"ALTER TABLE {self.qualified(mark.table)} ADD COLUMNS {self._definitions(columns)}"
        )
        # Hive keeps a list of columns for each partition, and shows NULL in any that it lacks.
        try:
            self.run(f"{statement} CASCADE" if mark.partitioned_by else statement)
        except Error as error:
            # Spark uses only the table's list, and does not know CASCADE.
            if "ParseException" not in str(error):
                raise
            self.run(statement)

    def switch(self, table: str, partition: Mapping[str, object], location: str) -> None:
        """Point a table or partition at a folder. A missing partition is added."""
        # Hive 2.3 finds the partition only by a name without the database.
        self.run(f"USE {self._database}")
        alter = f"ALTER TABLE {self.dialect.name(table)}"
        spec, where = self._spec(partition), f"LOCATION {self.dialect.text(location)}"
        if partition:
            self.run(f"{alter} ADD IF NOT EXISTS {spec} {where}")
        self.run(f"{alter} {spec} SET {where}")

    # Pieces of SQL

    def qualified(self, table: str, partition: Mapping[str, object] | None = None) -> str:
        """The table's name with its database, followed by the PARTITION clause if any."""
        return f"{self._database}.{self.dialect.name(table)} {self._spec(partition or {})}".strip()

    def _spec(self, partition: Mapping[str, object]) -> str:
        name, text = self.dialect.name, self.dialect.text
        values = ", ".join(f"{name(column)} = {text(str(v))}" for column, v in partition.items())
        return f"PARTITION ({values})" if values else ""

    def _definitions(self, schema: Schema) -> str:
        types = {"VARCHAR": "STRING", "INTEGER": "INT"}
        columns = (f"{self.dialect.name(c)} {types.get(kind, kind)}" for c, kind in schema.items())
        return f"({', '.join(columns)})"


@contextlib.contextmanager
def connect(address: Address) -> Iterator[HiveSession]:
    """Open a session in UTC that raises EtlError."""
    from impala import dbapi
    from impala.error import Error
    from thrift.Thrift import TException

    # These would log a traceback for each error that is reported below anyway.
    for library in ("impala", "thrift"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    user, options = address.user or getpass.getuser(), address.options
    if "ssl_ca" in options:
        try:
            ssl.create_default_context(cafile=options["ssl_ca"])
        except OSError as error:
            raise EtlError(f"Cannot use the warehouse URL's ssl_ca: {error.strerror}.") from None
    try:
        connection = dbapi.connect(
            address.host,
            address.port or 10000,
            timeout=min(address.timeout, _SILENT_SECONDS),
            auth_mechanism=options.get("auth", "PLAIN"),
            user=user,
            # A server that checks no passwords still wants one.
            password=address.password or "none",
            kerberos_service_name="hive",
            use_ssl=address.switch("ssl", default="ssl_ca" in options),
            ca_cert=options.get("ssl_ca"),
            verify_cert=True,
            retries=1,
        )
        with contextlib.closing(connection):
            cursor = connection.cursor(user, _SETTINGS)
            try:
                yield HiveSession(cursor, address.database)
            finally:
                with contextlib.suppress(Error, TException, OSError):
                    cursor.close()
    except (Error, TException, ConnectionError, TimeoutError) as error:
        raise address.error(_cause(error), _REMEDIES) from None


def _cause(error: Exception) -> str:
    """The server's own words, without the Java classes and the stack around them."""
    words = re.split(r"\n\tat |\n'?[A-Z]\w+ \[|\n== SQL", str(error))[0]
    words = re.sub(r"(?s)^.*(Exception|running query): ", "", words)
    return STALLED if re.search("timed out|read timeout", words) else words
