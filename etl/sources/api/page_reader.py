"""Reads lists of records page by page, and refuses paging that repeats or never ends."""

import contextlib
import json
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

from etl.core.digests import digest
from etl.core.errors import EtlError, one_line
from etl.core.words import plural
from etl.sources import urls
from etl.sources.api.client import Client, ListRequest, explained
from etl.sources.api.page_store import PageStore
from etl.sources.api.paging import PageNumber, Paging, Position, RecordsShifted, record_digest
from etl.sources.api.replies import Page, Path, as_lines, value
from etl.sources.http import Refused, Transient
from etl.sources.rate_limit import LimitReached

_ATTEMPTS = 5
# A page may be empty and yet have a next one, where a server filters after it has paged.
_MOST_EMPTY_PAGES = 200
_GONE = (404, 410)


class _RepeatedPage(Exception):
    """The server has sent a page, a link or a token for the second time."""


class _PositionRefused(Exception):
    """The server no longer accepts a link or a token that it gave earlier."""


@dataclass(frozen=True)
class PageReader:
    client: Client
    store: PageStore
    paging: Paging
    # The fields that tell records apart. If there are none, whole records are compared.
    identity: Sequence[str]
    total: Path | None
    max_pages: int
    show_progress: Callable[[float, float | None, str], None]
    # The fields that must be unique within a page.
    key: Sequence[str] = ()

    def read(self, listings: Iterable[ListRequest]) -> None:
        """Add all their records to the store. The requests must be sorted by `sort_key()`."""
        progress = self.store.progress
        try:
            for listing in listings:
                if progress.done is None or sort_key(listing) > progress.done:
                    self._read_list(listing)
        except (LimitReached, Transient) as error:
            progress.was_throttled = isinstance(error, LimitReached) or error.wait > 0
            self.store.save()
            raise
        except Refused as refusal:
            if refusal.reply.status not in (401, 403):
                self.store.discard()
            raise explained(refusal) from None
        except EtlError:
            # The pages so far may be what is wrong.
            self.store.discard()
            raise
        # Create the file, even if there was nothing to request.
        self.store.add(b"", 0)

    def _read_list(self, listing: ListRequest) -> None:
        """Read one list. Start it again if its pages shift, repeat or expire."""
        progress, name = self.store.progress, sort_key(listing)
        if progress.current != name:
            # The records of another list that was left unfinished are dropped.
            if not progress.current:
                progress.start = progress.extent
            self._rewind(name)
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                self._read_pages(listing)
                progress.found += 1
                break
            except Refused as refusal:
                # The parent has been deleted since it was fetched.
                if not (listing.parent and refusal.reply.status in _GONE):
                    raise
                self._rewind(name)
                progress.not_found += 1
                break
            except (RecordsShifted, _RepeatedPage, _PositionRefused) as fault:
                if attempt == _ATTEMPTS:
                    raise _paging_error(listing, fault) from None
                self._rewind(name)
        if len(progress.totals) == 1:
            progress.advertised += progress.totals[0] or 0
        progress.done, progress.current = name, None
        self.store.save()

    def _rewind(self, name: str) -> None:
        """Go back to the start of this list, and drop the records read from it so far."""
        progress = self.store.progress
        progress.current, progress.position, progress.totals = name, None, []
        progress.extent = progress.start

    def _read_pages(self, listing: ListRequest) -> None:
        progress, paging = self.store.progress, self.paging
        is_resumed = progress.position is not None
        position = Position(**progress.position) if progress.position else paging.first()
        seen: set[str] = set()
        empty_pages = 0
        # The read may pass max_pages while the advertised total says that more is to come.
        for number in range(1, 10 * self.max_pages):
            page = self._request_page(listing, position, is_resumed=is_resumed and number == 1)
            if page is None:
                return
            following = paging.after(page, position, self.identity)
            if following:
                following = self.client.without_credentials(listing, following)
                fingerprints = self._fingerprints(page, following)
                if not seen.isdisjoint(fingerprints):
                    # Some servers answer with the last page for any later one.
                    if self._has_advertised_total():
                        return
                    raise _RepeatedPage
                seen.update(fingerprints)
            self._store_page(listing, page, position)
            if following is None:
                return
            progress.position, position = vars(following), following
            self.store.save()
            empty_pages = 0 if page.records else empty_pages + 1
            is_over_limit = number >= self.max_pages and self._has_advertised_total() is not False
            if is_over_limit or empty_pages > _MOST_EMPTY_PAGES:
                break
            # Otherwise two pages would be in memory while the next is parsed.
            del page
        raise EtlError(
            f"{urls.masked(listing.url)} has no last page after {number:,} pages"
            + (f", of which the last {empty_pages} were empty" if empty_pages else "")
            + ". Check the `paging`. If there are so many, ask for larger pages or raise max_pages."
        )

    def _request_page(
        self, listing: ListRequest, position: Position, *, is_resumed: bool
    ) -> Page | None:
        """Return a page, or None if the server refuses it because it is past the last."""
        try:
            return self.client.page(listing, position)
        except Refused as refusal:
            status = refusal.reply.status
            if status in (401, 403) or position == self.paging.first():
                raise
            if isinstance(self.paging, PageNumber) and (
                status == 404 or self._has_advertised_total()
            ):
                return None
            # Deletions can take away the page that a link has named.
            if is_resumed or status in _GONE:
                raise _PositionRefused(refusal) from None
            raise

    def _store_page(self, listing: ListRequest, page: Page, position: Position) -> None:
        progress = self.store.progress
        records = self.paging.new_records(page, position, self.identity)
        if listing.parent:
            records = [{**listing.parent, **r} if isinstance(r, dict) else r for r in records]
        self._require_unique(listing, records)
        total = self._total(page, is_first=not progress.totals)
        self.store.add(as_lines(records), len(records))
        progress.has_errors |= page.has_errors
        # Keep the first total, and the latest other one. Two entries mean that it has changed.
        if total not in progress.totals and (total is not None or not progress.totals):
            progress.totals = [*progress.totals[:1], total]
        if position != self.paging.first() and page.records:
            progress.has_several_pages = True
        progress.pages, progress.paused_at = progress.pages + 1, time.time()
        if progress.began_on_server_at is None:
            progress.began_on_server_at = progress.began_at
            with contextlib.suppress(ValueError):
                sent_at = parsedate_to_datetime(page.reply.headers.get("Date", "")).timestamp()
                progress.began_on_server_at = sent_at - (time.time() - progress.began_at)
        count = progress.extent.records
        self.show_progress(count, None if listing.parent else total, plural(count, "record"))

    def _require_unique(self, listing: ListRequest, records: list[Any]) -> None:
        """Fail if different records on one page share a key. A later page may repeat a key."""
        if not self.key:
            return
        firsts: dict[str, Any] = {}
        for record in records:
            key = [record.get(name) for name in self.key] if isinstance(record, dict) else [None]
            if None not in key and firsts.setdefault(str(key), record) != record:
                shown = ", ".join(str(value(record, name)) for name in self.key)[:80]
                raise EtlError(
                    f"Two records on one page of {urls.masked(listing.url)} have the same "
                    f"primary_key, ({one_line(shown)}), and one would be lost. Nothing was stored. "
                    "Add the field that tells them apart to the primary_key."
                )

    def _total(self, page: Page, *, is_first: bool) -> int | None:
        """Return the advertised number of records. Some servers send it only on the first page."""
        found = str(page.get(self.total)) if self.total else ""
        if self.total and is_first and page.records and not found.isdigit():
            raise EtlError(f"The reply has no whole number in {self.total}. Check `total`.")
        return int(found) if found.isdigit() else None

    def _has_advertised_total(self) -> bool | None:
        """Whether as many records have come as the server advertises. None if it gives no total."""
        progress = self.store.progress
        total = progress.totals[-1] if progress.totals else None
        if total is None:
            return None
        return progress.extent.records - progress.start.records >= total

    def _fingerprints(self, page: Page, following: Position) -> list[str]:
        """Return digests of the page's content and next position. A repeat means a loop."""
        ends = [
            record_digest(record, self.identity) for record in page.records[:1] + page.records[-1:]
        ]
        content = [digest([ends, len(page.records)])] if ends else []
        return [digest(vars(following)), *content]


def sort_key(listing: ListRequest) -> str:
    """Identify a request by its parent's key, so that a resumed read can skip finished ones."""
    return json.dumps(list(listing.parent.values()))


def _paging_error(listing: ListRequest, fault: Exception) -> EtlError:
    url = urls.masked(listing.url)
    if isinstance(fault, _PositionRefused):
        return EtlError(f"A page after the first is refused: {fault}. Check the `paging`.")
    if isinstance(fault, _RepeatedPage):
        return EtlError(
            f"{url} repeats a page, so its paging would never end. Check the parameter in "
            "`paging`. If the last page has a token too, give api.token() the path that says "
            "whether there is `more`. If the last page is sent for any later one, declare `total`."
        )
    return EtlError(
        f"The records of {url} moved between pages during each of {_ATTEMPTS} reads. Have it sort "
        "them by their key, or by the field of a keyset, and declare the primary_key. Or use "
        "api.token()."
    )
