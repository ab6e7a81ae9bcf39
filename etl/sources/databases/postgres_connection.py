"""Connections to PostgreSQL."""

import contextlib
import os
import socket
from collections.abc import Iterator
from typing import Any

import psycopg2
from psycopg2 import extensions

from etl.sources.databases.address import Address


@contextlib.contextmanager
def connected(address: Address, seconds: int) -> Iterator[Any]:
    options: dict[str, Any] = {
        "host": address.host or None,
        "port": address.port,
        "user": address.user or None,
        "password": address.password or None,
        "dbname": address.database,
        "application_name": "etl",
        "connect_timeout": min(seconds, address.timeout),
        "keepalives_idle": 60,
        "keepalives_interval": 10,
    }
    # As one text, so that only libpq's options are taken, and none of the driver's.
    dsn = extensions.make_dsn(**options | address.options | {"client_encoding": "UTF8"})
    with contextlib.closing(psycopg2.connect(dsn)) as connection:
        connection.autocommit = True
        yield connection


def hang_up(connection: Any) -> None:
    """Break a connection from another thread. libpq has no timeout for a reply."""
    with socket.socket(fileno=os.dup(connection.fileno())) as wire:
        wire.shutdown(socket.SHUT_RDWR)


def cause_of(error: psycopg2.Error) -> str:
    parts = filter(None, [error.diag.message_primary, error.diag.message_detail])
    return ": ".join(parts) or str(error)
