"""A server's reply, the errors that a request can raise, and the reading of a body."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO

import requests
import urllib3

from etl.core.errors import EtlError
from etl.sources import urls

Progress = Callable[[float, float | None, str], None]

MIB = 1 << 20


@dataclass(frozen=True)
class Reply:
    """A server's answer to one request."""

    url: str
    status: int
    headers: Mapping[str, str]
    # Empty for a download, whose body is in its file.
    body: bytes = b""


class Refused(EtlError):
    """An error reply that a retry would not change."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(summary(reply))
        self.reply = reply


class Stale(EtlError):
    """A reply from a replica that lags behind. The next request may reach another."""

    def __init__(self, reply: Reply) -> None:
        url = urls.masked(reply.url)
        super().__init__(f"{url} answers from an older version of its data. Try again later.")
        self.reply = reply


class Transient(EtlError):
    """An error that a retry may get past. `wait` is the server's Retry-After, in seconds."""

    def __init__(self, message: str, wait: float = 0) -> None:
        super().__init__(message)
        self.wait = wait


class Unreachable(Transient):
    """The server did not answer at all."""


def copy_body(
    response: requests.Response, sink: IO[bytes], limit: int, progress: Progress | None = None
) -> None:
    """Write a response's body to `sink`. Fails if the sink would exceed `limit` bytes."""
    length = response.headers.get("Content-Length", "")
    total = sink.tell() + int(length) if length.isdigit() else None
    too_large = EtlError(
        f"{urls.masked(response.url)} is larger than the limit of {limit:,} bytes."
    )
    if total and total > limit:
        raise too_large
    try:
        for chunk in response.iter_content(MIB // 16):
            sink.write(chunk)
            if sink.tell() > limit:
                raise too_large
            if progress:
                progress(sink.tell(), total, f"{sink.tell() / 1e6:,.0f} MB")
    except requests.RequestException:
        raise Transient(f"The reply from {urls.masked(response.url)} was cut off") from None


def start_of_body(response: requests.Response) -> bytes:
    try:
        return bytes(response.raw.read(MIB // 16, decode_content=True))
    except urllib3.exceptions.HTTPError:
        return b""


def reply_of(response: requests.Response, body: bytes = b"") -> Reply:
    return Reply(urls.without_secrets(response.url), response.status_code, response.headers, body)


def summary(reply: Reply) -> str:
    """Describe a reply for a message: its URL, status and first words, without secrets."""
    text = urls.scrubbed(reply.body[:4000], reply.url).decode(errors="replace")
    if re.match(r"\s*<(!doctype|html)", text, re.IGNORECASE):
        title = re.search(r"<title>([^<]+)", text, re.IGNORECASE)
        text = f'a web page, "{title[1]}"' if title else "a web page"
    excerpt = " ".join(text[:200].split())
    return f"{urls.masked(reply.url)} answered {reply.status}" + (excerpt and f": {excerpt}")
