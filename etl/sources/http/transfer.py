"""A download that resumes where an earlier attempt or run was cut off."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import requests

from etl.core.digests import digest
from etl.sources import urls
from etl.sources.http import validators
from etl.sources.http.replies import Progress, Transient, copy_body, reply_of, summary


class Transfer:
    """The bytes received so far are in `part`. A file beside it has their URL and version."""

    def __init__(self, url: str, part: Path, limit: int, progress: Progress | None) -> None:
        self._url, self._part, self._limit, self._progress = url, part, limit, progress
        self._origin = digest(urls.without_secrets(url))
        self._version = part.with_name(f"{part.name}.version")

    def attempt(
        self,
        send: Callable[[Mapping[str, str]], requests.Response],
        path: Path,
        known: Mapping[str, Any],
    ) -> dict[str, str]:
        """Download to `path`, unless the file is the `known` version. Returns its validators.

        `send` sends the request with the given headers.
        """
        last = {key: str(value) for key, value in known.items()}
        # Offsets count the bytes as stored, so the server must not compress them.
        headers = {"Accept-Encoding": "identity", **self._range_headers()}
        response = send(headers | validators.conditions(last))
        if response.status_code == 304:
            response.close()
            if "etag" in last:
                return last
            # By date, 304 means only "not newer", which is also true of a file that was
            # rolled back. The headers of a plain request show its date and size.
            response = send(headers)
            if last and validators.of(response.headers) == last:
                response.close()
                return last
        with response:
            self._receive(response)
        self._part.replace(path)
        return validators.of(response.headers)

    @contextlib.contextmanager
    def cleaning_up(self, *, keep_unfinished: bool) -> Iterator[None]:
        try:
            yield
            self._part.unlink(missing_ok=True)
        finally:
            if not keep_unfinished:
                self._part.unlink(missing_ok=True)
            if not self._part.exists():
                self._version.unlink(missing_ok=True)

    def _range_headers(self) -> dict[str, str]:
        if not (self._part.exists() and self._version.exists()):
            return {}
        origin, _, validator = self._version.read_text().partition("\n")
        if origin != self._origin or not validator:
            return {}
        return {"Range": f"bytes={self._part.stat().st_size}-", "If-Range": validator}

    def _receive(self, response: requests.Response) -> None:
        """Append the body to the part, or replace the part if the server sent the whole file."""
        part = self._part
        stamp = f"{self._origin}\n{validators.for_resuming(response.headers)}"
        span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
        if response.status_code == 200:
            part.unlink(missing_ok=True)
            self._version.write_text(stamp)
        elif not (
            span
            and part.exists()
            and (int(span[1]), stamp) == (part.stat().st_size, self._version.read_text())
        ):
            part.unlink(missing_ok=True)
            raise Transient(f"{summary(reply_of(response))}, and not the bytes asked for")
        with part.open("ab") as file:
            copy_body(response, file, self._limit, self._progress)
        if span and part.stat().st_size != int(span[2]):
            raise Transient(f"The reply from {urls.masked(self._url)} was cut off")
