"""Removes secrets from URLs and replies. A URL's login, query and path can each hold one."""

import re
from collections.abc import Iterable
from urllib.parse import parse_qsl, unquote

from etl.core.masking import SECRET_WORDS, may_be_token

_SECRET_NAME = re.compile(rf"{SECRET_WORDS}|key|signature", re.IGNORECASE)
# Masking a shorter text would garble the words around it.
_SHORTEST_SECRET = 6


def without_secrets(url: str) -> str:
    """Return the URL without its login and query. The path stays, so use `masked` in messages."""
    return re.sub(r"//[^/]*@", "//", re.split(r"[?#]", url)[0])


def host(url: str) -> str:
    return without_secrets(url).partition("//")[2].partition("/")[0]


def masked(url: str) -> str:
    """Return the URL for a message: no login, no query, and `***` for any token in the path."""
    parts = without_secrets(url).split("/")
    return "/".join([*parts[:3], *("***" if may_be_token(part) else part for part in parts[3:])])


def scrubbed(body: bytes, url: str, header_values: Iterable[str] = ()) -> bytes:
    """Return a reply's body with `***` wherever it quotes a secret of the request."""
    query = parse_qsl(url.partition("?")[2])
    tokens = [part for part in without_secrets(url).split("/")[3:] if may_be_token(part)]
    secrets = [
        *tokens,
        *map(unquote, tokens),
        *(value for name, value in query if _SECRET_NAME.search(name)),
        # Without a scheme such as "Bearer".
        *(value.rpartition(" ")[2] for value in header_values),
    ]
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            body = body.replace(secret.encode(), b"***")
    return body


def may_be_url(text: str) -> bool:
    """Whether a text that names no file may be a URL whose scheme is mistyped or left out."""
    starts_with_host = re.match(r"\s*[\w-]+(\.[\w-]+)+/", text)
    return bool(starts_with_host or re.search(r"[:@?]|//", text))
