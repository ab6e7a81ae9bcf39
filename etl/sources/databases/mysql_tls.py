"""The TLS options of a MySQL URL, for the driver."""

import ssl
from typing import Any

from etl.core.errors import EtlError
from etl.sources.databases.address import Address

OPTIONS = (
    *("ssl-mode", "ssl_ca", "ssl_cert", "ssl_key", "ssl_key_password", "ssl_disabled"),
    *("ssl_verify_cert", "ssl_verify_identity"),
)
_MODES = ("DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY")


def tls_arguments(address: Address) -> dict[str, Any]:
    """A context of our own, since the driver's checks no name against the system's authorities."""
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
