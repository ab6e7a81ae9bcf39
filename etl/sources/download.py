"""A task that fetches one file, from the web or from the disk."""

import os
import shutil
from pathlib import Path

from pydantic import SecretStr

from etl.core.digests import digest, file_digest
from etl.core.errors import EtlError
from etl.core.limits import within_limit
from etl.core.settings import revealed
from etl.core.words import plural
from etl.engine.definition import SourceParameter
from etl.engine.fetch import Fetch
from etl.sources import urls
from etl.sources.http import Http
from etl.storage.raw import Raw


class Download(Fetch):
    """Keeps the file at `address()` in its `raw()` output.

    A URL is asked again after `max_age()`, and sends the file only if it has changed. An
    interrupted download resumes. A local file is copied whenever its content changes.
    """

    source = SourceParameter()

    def address(self) -> str | SecretStr:
        """An http(s) URL or a path."""
        raise NotImplementedError(f"{self.task_family} has no address()")

    def _address(self) -> str:
        return revealed(self.address())

    def request(self) -> object:
        return file_digest(path) if (path := self._local_file()) else self._address()

    def fetch(self) -> None:
        output: Raw = self.output()
        if path := self._local_file():
            shutil.copyfile(path, output.draft)
            return
        # Skip the conditional request if the URL changed or the fetch is forced.
        address = digest(self._address())
        trusted = output.facts.get("address") == address and not self.is_forced
        known = output.facts.get("validators") if trusted else None
        validators = Http().download(
            self._address(),
            output.draft,
            partial=output.partial,
            known=known,
            progress=self.progress,
        )
        self.record(address=address, validators=validators)

    def probe(self) -> str:
        """For `etl doctor`: look at the file without keeping it."""
        if path := self._local_file():
            return f"{path} has {plural(path.stat().st_size, 'byte')}"
        reply = Http().peek(self._address())
        url = urls.masked(reply.url)
        if not reply.body or reply.body.lstrip().lower().startswith((b"<!doctype html", b"<html")):
            raise EtlError(f"{url} is empty or a web page, not a data file. Check the address.")
        return f"{url} answers"

    def _local_file(self) -> Path | None:
        address = self._address()
        if address.lstrip().lower().startswith(("http://", "https://")):
            return None
        # Unlike Path's own test, this one does not fail on a name that is too long.
        if os.path.isfile(path := Path(address).expanduser()):  # noqa: PTH113
            return within_limit(path)
        if urls.may_be_url(address):
            raise EtlError(
                f"The address of {self.task_family} is neither a file nor an http(s) address. "
                "Check that it starts with http:// or https://. It may hold a secret, so it is "
                "not shown."
            )
        raise EtlError(f"{address} is neither a file nor an http(s) address.")
