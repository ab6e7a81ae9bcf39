"""The URL of a database on a server."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from urllib.parse import unquote

from etl.core.errors import EtlError

CONNECT_SECONDS = 15
# The longest that a server may work on one statement in silence, unless the URL has a `timeout`.
DEFAULT_TIMEOUT = 3600
# The longest that a load waits for a lock that another program holds.
DEFAULT_LOCK_TIMEOUT = 60

# Passwords are often pasted unescaped, so the login extends to the last @ before a host.
_URL = re.compile(
    r"""(?P<scheme>\w+)://
    (?:(?P<user>[^:/?]*)(?::(?P<password>.*))?@)?
    (?P<host>\[[\w:.%]+\]|[\w.%-]*)(?::(?P<port>\d{1,5}))?
    /(?P<database>[^/?@]+)
    (?:\?(?P<options>.*))?""",
    re.VERBOSE | re.DOTALL,
)
# These options hold URLs, which have logins of their own.
_INNER_URL = re.compile(r"[?&](?=(?:upload|location)=)")


@dataclass(frozen=True)
class Address:
    scheme: str
    user: str
    password: str = field(repr=False)
    host: str
    port: int | None
    database: str
    timeout: int
    lock_timeout: int
    options: dict[str, str] = field(repr=False)
    # What messages call the database: the warehouse or the source.
    role: str = "warehouse"

    @classmethod
    def parse(
        cls, url: str, known_options: Collection[str] | None = None, role: str = "warehouse"
    ) -> "Address":
        outer, *inner = _INNER_URL.split(url.strip(), maxsplit=1)
        match = _URL.fullmatch(outer)
        if not match or int(match["port"] or 0) > 65535:
            raise EtlError(
                f"The {role} setting is not a URL of the form "
                f"{url.partition(':')[0]}://USER@HOST/DATABASE, with an optional :PASSWORD after "
                "the user and :PORT after the host."
            )
        part = {name: unquote(text) for name, text in match.groupdict("").items()}
        given = [pair for text in [match["options"] or "", *inner] for pair in text.split("&")]
        options = {
            key: text if "://" in text else unquote(text)
            for key, _, text in (pair.partition("=") for pair in given if pair)
        }
        timeout = seconds("timeout", options.pop("timeout", str(DEFAULT_TIMEOUT)), role)
        lock_timeout = seconds(
            "lock_timeout", options.pop("lock_timeout", str(DEFAULT_LOCK_TIMEOUT)), role
        )
        if known_options is not None and options.keys() - known_options:
            raise EtlError(
                f"The {role} URL has an unknown option after its ?. "
                f"It takes {', '.join(sorted(['timeout', 'lock_timeout', *known_options]))}."
            )
        return cls(
            scheme=part["scheme"].lower(),
            user=part["user"],
            password=part["password"],
            host=part["host"].strip("[]"),
            port=int(part["port"]) if part["port"] else None,
            database=part["database"],
            timeout=timeout,
            # A wait for a lock has to end before the server counts as stalled.
            lock_timeout=min(lock_timeout, max(timeout - 1, 1)),
            options=options,
            role=role,
        )

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}{f':{self.port}' if self.port else ''}/{self.database}"

    def switch(self, option: str, *, default: bool) -> bool:
        text = self.options.get(option, str(default)).lower()
        if text not in ("true", "false", "1", "0"):
            raise EtlError(f"In the {self.role} URL, {option} should be true or false.")
        return text in ("true", "1")

    def number(self, option: str, *, default: int) -> int:
        text = self.options.get(option, str(default))
        if not text.isdecimal():
            raise EtlError(f"In the {self.role} URL, {option} should be a whole number.")
        return int(text)

    def error(self, cause: object, remedies: dict[str, str]) -> EtlError:
        """Return an error with the driver's message and the first remedy whose pattern matches."""
        text = " ".join(str(cause).split())[:600].rstrip(".?")
        found = (v for k, v in {**remedies, **_REMEDIES}.items() if re.search(k, text, re.I))
        remedy = next(found, "").replace("{role}", self.role)
        return EtlError(f"{self}: {text}. {remedy}".strip())


def seconds(option: str, text: str, role: str = "warehouse") -> int:
    if not re.fullmatch(r"[1-9]\d{0,5}", text):
        raise EtlError(f"In the {role} URL, {option} should be a whole number of seconds.")
    return int(text)


STALLED = "The server did not answer in time"
_REMEDIES = {
    STALLED: "Run again. If its work takes this long, add ?timeout=SECONDS to the {role} URL.",
    "authentication|password|for user .* \\(using|role .* not exist": (
        "Check the user and the password in the {role} setting."
    ),
    "database .* not exist|unknown database": "Create it, or correct the {role} setting.",
    "no space left|disk full|is full|could not extend": (
        "Free some disk space on the server, then run again."
    ),
    r"\b(ssl|tls)\b(?! syscall)|certificate": "Check the TLS options in the {role} setting.",
    "refused|can't connect|could not connect|translate host|timeout expired|starting up": (
        "Check that the server is running, and the host and port in the {role} setting."
    ),
    "lost connection|gone away|closed|terminating|reset by|broken pipe|EOF detected|was killed": (
        "The connection broke, and no load is left half done. Run again when the server is back."
    ),
    "permission denied|access denied|command denied": "Grant that right to the {role}'s user.",
}
