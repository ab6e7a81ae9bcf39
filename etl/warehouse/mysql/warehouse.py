"""Opens sessions on MySQL or MariaDB, and turns the driver's errors into messages."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import pymysql
from pymysql.constants import ER

from etl.sources.databases import mysql_connection
from etl.sources.databases.address import Address
from etl.sources.databases.mysql_connection import connect, explained
from etl.warehouse.database import Database
from etl.warehouse.mysql.catalog import (
    MySQLCatalog,
)
from etl.warehouse.mysql.dialect import MySQLDialect
from etl.warehouse.mysql.session import MySQLSession

_OPTIONS = (*mysql_connection.OPTIONS, "local_infile")
_REMEDIES = {"unknown collation": "etl needs MySQL 8.0.23 or MariaDB 10.5, or later."}


class MySQL(Database):
    dialect = MySQLDialect()
    catalog = MySQLCatalog

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._address = Address.parse(url, _OPTIONS)

    def __str__(self) -> str:
        return str(self._address)

    @contextlib.contextmanager
    def _session(
        self, scratch: Path | None = None, *, write: bool = False
    ) -> Iterator[MySQLSession]:
        try:
            connection = connect(self._address, write=write)
        except (pymysql.Error, OSError) as error:
            raise explained(self._address, error, _REMEDIES) from None
        try:
            with contextlib.closing(connection):
                session = MySQLSession(connection, self._address, scratch, write=write)
                try:
                    with session.reporting_waits():
                        yield session
                except pymysql.OperationalError as error:
                    if write and error.args[0] == ER.LOCK_WAIT_TIMEOUT:
                        raise session.lock_timeout_error() from None
                    raise
        except pymysql.Error as error:
            raise explained(self._address, error, _REMEDIES) from None
        except AttributeError as error:
            # When the connection breaks during LOAD DATA, the driver writes to its closed socket.
            if isinstance(error.__context__, pymysql.Error):
                raise explained(self._address, error.__context__, _REMEDIES) from None
            raise
