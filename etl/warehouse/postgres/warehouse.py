"""Opens sessions on a PostgreSQL server, and turns the driver's errors into messages."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import psycopg2
from psycopg2 import errors

from etl.core import connections
from etl.sources.databases.address import CONNECT_SECONDS, STALLED, Address
from etl.sources.databases.postgres_connection import cause_of, connected
from etl.warehouse.database import Database
from etl.warehouse.postgres.catalog import PostgresCatalog
from etl.warehouse.postgres.dialect import PostgresDialect
from etl.warehouse.postgres.session import REMEDIES, PostgresSession


class Postgres(Database):
    dialect = PostgresDialect()
    catalog = PostgresCatalog
    # An environment's schema, which is put first in the search path.
    schema = ""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._address = Address.parse(url)

    def __str__(self) -> str:
        return str(self._address)

    @contextlib.contextmanager
    def _session(
        self, scratch: Path | None = None, *, write: bool = False
    ) -> Iterator[PostgresSession]:
        address = self._address
        connect = functools.partial(connected, address, CONNECT_SECONDS)
        try:
            with connections.reused(self._url, connect) as connection:
                session = PostgresSession(connection, address, scratch, write=write)
                session.schema = self.schema
                try:
                    with session.reporting_waits():
                        yield session
                except errors.LockNotAvailable:
                    raise session.lock_timeout_error() from None
                session.roll_back()
        except psycopg2.Error as error:
            raise address.error(cause_of(error), REMEDIES) from None
        except TimeoutError:
            raise address.error(STALLED, {}) from None
