"""Connections to MySQL and MariaDB."""

import ssl
from typing import Any

import pymysql

from etl.core.errors import EtlError
from etl.sources.databases import mysql_tls
from etl.sources.databases.address import CONNECT_SECONDS, STALLED, Address

OPTIONS = (*mysql_tls.OPTIONS, "unix_socket")


class _Connection(pymysql.Connection):
    def _create_ssl_ctx(self, given: Any) -> ssl.SSLContext:
        """Given no context, the driver verifies nothing, yet spends 30 ms on authorities."""
        if isinstance(given, ssl.SSLContext):
            return given
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


def connect(address: Address, *, write: bool) -> Any:
    connection = _Connection(
        host=address.host,
        port=address.port or 3306,
        unix_socket=address.options.get("unix_socket"),
        user=address.user,
        password=address.password.encode(),
        database=address.database,
        # A load is always in a transaction, also after an ALTER has ended the one before.
        autocommit=not write,
        connect_timeout=min(CONNECT_SECONDS, address.timeout),
        read_timeout=min(CONNECT_SECONDS, address.timeout),
        write_timeout=address.timeout,
        # With this on, a server can ask for any of the client's files.
        local_infile=address.switch("local_infile", default=True) and write,
        **mysql_tls.tls_arguments(address),
    )
    # The driver has one limit for both the login and statements, and no way to change it.
    connection._read_timeout = address.timeout  # type: ignore[attr-defined]
    return connection


def explained(address: Address, error: Exception, remedies: dict[str, str]) -> EtlError:
    if isinstance(error, OSError):
        return address.error(f"Cannot read a TLS file: {error}", {})
    cause = str(error.args[-1]) or "Lost connection"
    return address.error(STALLED if "timed out" in cause else cause, remedies)
