"""A task that fetches one file, from the web or from the disk."""

import shutil
from pathlib import Path

from etl.core.digests import digest, file_digest
from etl.core.errors import EtlError
from etl.core.limits import within_limit
from etl.engine.fetch import Fetch
from etl.sources.http import Http
from etl.storage.raw import Raw


class Download(Fetch):
    """Keeps the file at `address()` in its `raw()` output.

    A URL is asked again after `max_age()`, and sends the file only if it has changed. An
    interrupted download resumes. A local file is copied whenever its content changes.
    """

    def address(self) -> str:
        """An http(s) URL or a path."""
        raise NotImplementedError(f"{self.task_family} has no address()")

    def request(self) -> object:
        return file_digest(path) if (path := self._local()) else self.address()

    def fetch(self) -> None:
        output: Raw = self.output()
        if path := self._local():
            shutil.copyfile(path, output.draft)
            return
        # Validators say nothing about another address, and whoever forces a fetch doubts them.
        address = digest(self.address())
        trusted = output.facts.get("address") == address and not self.is_forced
        known = output.facts.get("validators") if trusted else None
        validators = Http().download(
            self.address(),
            output.draft,
            partial=output.partial,
            known=known,
            progress=self.progress,
        )
        self.record(address=address, validators=validators)

    def probe(self) -> str:
        """For `etl doctor`: look at the file without keeping it."""
        if path := self._local():
            return f"{path} has {path.stat().st_size:,} bytes"
        reply = Http().peek(self.address())
        if not reply.body or reply.body.lstrip().lower().startswith((b"<!doctype html", b"<html")):
            raise EtlError(
                f"{reply.url} is empty or a web page, not a data file. Check the address."
            )
        return f"{reply.url} answers"

    def _local(self) -> Path | None:
        if self.address().lstrip().lower().startswith(("http://", "https://")):
            return None
        path = Path(self.address()).expanduser()
        if not path.is_file():
            raise EtlError(
                f"{self.address().partition('?')[0]} is neither a file nor an http(s) address."
            )
        return within_limit(path)
