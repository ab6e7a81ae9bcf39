"""Connections to MySQL and MariaDB."""

import ssl
from typing import Any

import pymysql

from etl.core.errors import EtlError
from etl.sources.databases.address import CONNECT_SECONDS, STALLED, Address

OPTIONS = (
    "ssl-mode",
    "ssl_ca",
    "ssl_cert",
    "ssl_key",
    "ssl_key_password",
    "ssl_disabled",
    "ssl_verify_cert",
    "ssl_verify_identity",
    "unix_socket",
)
_MODES = ("DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY")


class _Connection(pymysql.Connection):
    def _create_ssl_ctx(self, given: Any) -> ssl.SSLContext:
        """Skip the 30 ms that the driver spends loading authorities when it verifies nothing."""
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
        **_tls_arguments(address),
    )
    # The driver has one limit for both the login and statements, and no way to change it.
    connection._read_timeout = address.timeout  # type: ignore[attr-defined]
    return connection


def explained(address: Address, error: Exception, remedies: dict[str, str]) -> EtlError:
    if isinstance(error, OSError):
        return address.error(f"Cannot read a TLS file: {error}", {})
    cause = str(error.args[-1]) or "Lost connection"
    return address.error(STALLED if "timed out" in cause else cause, remedies)


def _tls_arguments(address: Address) -> dict[str, Any]:
    """Return the driver's TLS arguments for the URL's options.

    The context is built here, because the driver's own does not check the host name when it uses
    the system's authorities.
    """
    options = address.options
    mode = options.get("ssl-mode", "PREFERRED").upper()
    if mode not in _MODES:
        modes = ", ".join(_MODES)
        raise EtlError(f"In the {address.role} URL, ssl-mode should be one of {modes}.")
    if address.switch("ssl_disabled", default=mode == "DISABLED"):
        return {"ssl_disabled": True}
    verifies = address.switch("ssl_verify_cert", default="ssl_ca" in options or "VERIFY" in mode)
    checks_name = address.switch("ssl_verify_identity", default=verifies and mode != "VERIFY_CA")
    if mode == "PREFERRED" and not (verifies or checks_name or {"ssl_ca", "ssl_cert"} & {*options}):
        # The driver uses TLS if the server has it.
        return {}
    context = ssl.create_default_context(cafile=options.get("ssl_ca"))
    # The certificates that MySQL makes for itself fail the strict rules of Python 3.13.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.check_hostname = checks_name
    context.verify_mode = ssl.CERT_REQUIRED if verifies or checks_name else ssl.CERT_NONE
    if "ssl_cert" in options:
        key, password = options.get("ssl_key"), options.get("ssl_key_password", "")
        context.load_cert_chain(options["ssl_cert"], key, password)
    return {"ssl": context}
