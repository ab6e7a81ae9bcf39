"""Reads listings page by page into a spool, and refuses paging that does not end or add up."""

import contextlib
import json
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

from etl.core.digests import digest
from etl.core.errors import EtlError, one_line
from etl.sources import urls
from etl.sources.api.client import Client, Listing, explained
from etl.sources.api.page_store import Extent, Spool
from etl.sources.api.paging import PageNumber, Paging, Position, Shifted, identify
from etl.sources.api.replies import Page, Path, as_lines, value
from etl.sources.http import Refused, Transient
from etl.sources.rate_limit import LimitReached

_ATTEMPTS = 5
# A page may be empty and yet have a next one, where a server filters after it has paged.
_MOST_EMPTY_PAGES = 200
_GONE = (404, 410)


class _Repeated(Exception):
    """The server has sent a page, a link or a token for the second time."""


class _Expired(Exception):
    """The server no longer takes the position that an earlier run had reached."""


@dataclass(frozen=True)
class Reader:
    client: Client
    spool: Spool
    paging: Paging
    # The fields that tell records apart. With none, their whole content does.
    identity: Sequence[str]
    total: Path | None
    max_pages: int
    show_progress: Callable[[float, float | None, str], None]
    # The fields in which no two records of a page may agree.
    key: Sequence[str] = ()

    def read(self, listings: Iterable[Listing]) -> None:
        """Add their records to the spool. They come in the order of `name_of()`."""
        progress = self.spool.progress
        try:
            for listing in listings:
                if progress.done is None or name_of(listing) > progress.done:
                    self._listing(listing)
        except (LimitReached, Transient) as error:
            progress.was_throttled = isinstance(error, LimitReached) or error.wait > 0
            self.spool.save()
            raise
        except Refused as refusal:
            if refusal.reply.status not in (401, 403):
                self.spool.discard()
            raise explained(refusal) from None
        except EtlError:
            # The pages so far may be what is wrong.
            self.spool.discard()
            raise
        # An empty file stands for no listing, too.
        self.spool.add(b"", 0)

    def _listing(self, listing: Listing) -> None:
        progress, name = self.spool.progress, name_of(listing)
        if progress.current != name:
            progress.start = progress.start if progress.current else progress.extent
            self._rewind(name)
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                self._pages(listing)
                progress.found += 1
                break
            except Refused as refusal:
                # The parent has been deleted since it was fetched.
                if not (listing.parent and refusal.reply.status in _GONE):
                    raise
                self._rewind(name)
                progress.not_found += 1
                break
            except (Shifted, _Repeated, _Expired) as fault:
                if attempt == _ATTEMPTS:
                    raise _gave_up(listing, fault) from None
                self._rewind(name)
        if len(progress.totals) == 1:
            progress.advertised += progress.totals[0] or 0
        progress.done, progress.current = name, None
        self.spool.save()

    def _rewind(self, name: str) -> None:
        progress = self.spool.progress
        progress.current, progress.position, progress.totals = name, None, []
        progress.extent = progress.start

    def _pages(self, listing: Listing) -> None:
        progress, paging = self.spool.progress, self.paging
        is_resumed = progress.position is not None
        position = Position(**progress.position) if progress.position else paging.first()
        seen: set[str] = set()
        empty_pages = 0
        for number in range(1, 10 * self.max_pages):
            page = self._page(listing, position, is_resumed=is_resumed and number == 1)
            if page is None:
                return
            following = paging.after(page, position, self.identity)
            if following:
                following = self.client.storable(listing, following)
                marks = self._marks(page, following)
                if not seen.isdisjoint(marks):
                    # Some servers answer with the last page for any later one.
                    if self._has_all():
                        return
                    raise _Repeated
                seen.update(marks)
            self._keep(listing, page, position)
            if following is None:
                return
            progress.position, position = vars(following), following
            self.spool.save()
            empty_pages = 0 if page.records else empty_pages + 1
            is_overdue = number >= self.max_pages and self._has_all() is not False
            if is_overdue or empty_pages > _MOST_EMPTY_PAGES:
                break
            # Or two pages would be in memory while the next is parsed.
            del page
        raise EtlError(
            f"{urls.masked(listing.url)} has no last page after {number:,} pages"
            + (f", of which the last {empty_pages} were empty" if empty_pages else "")
            + ". Check the `paging`. If there are so many, ask for larger pages or raise max_pages."
        )

    def _page(self, listing: Listing, position: Position, *, is_resumed: bool) -> Page | None:
        """None if the server refuses a page because the one before it was the last."""
        try:
            return self.client.page(listing, position)
        except Refused as refusal:
            status = refusal.reply.status
            if status in (401, 403) or position == self.paging.first():
                raise
            if isinstance(self.paging, PageNumber) and (status == 404 or self._has_all()):
                return None
            # Deletions can take away the page that a link has named.
            if is_resumed or status in _GONE:
                raise _Expired(refusal) from None
            raise

    def _keep(self, listing: Listing, page: Page, position: Position) -> None:
        progress = self.spool.progress
        records = self.paging.unread(page, position, self.identity)
        if listing.parent:
            records = [{**listing.parent, **r} if isinstance(r, dict) else r for r in records]
        self._require_unique(listing, records)
        total = self._total(page, is_first=not progress.totals)
        self.spool.add(as_lines(records), len(records))
        progress.has_errors |= page.has_errors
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
        self.show_progress(count, None if listing.parent else total, f"{count:,} records")

    def _require_unique(self, listing: Listing, records: list[Any]) -> None:
        """A record may come again on a later page. Two on one page are different records."""
        firsts: dict[str, Any] = {}
        for record in records if self.key else ():
            key = [record.get(name) for name in self.key] if isinstance(record, dict) else [None]
            if None not in key and firsts.setdefault(str(key), record) != record:
                shown = ", ".join(str(value(record, name)) for name in self.key)[:80]
                raise EtlError(
                    f"Two records on one page of {urls.masked(listing.url)} have the same "
                    f"primary_key, ({one_line(shown)}), and one would be lost. Nothing was stored. "
                    "Add the field that tells them apart to the primary_key."
                )

    def _total(self, page: Page, *, is_first: bool) -> int | None:
        """Some servers count only for the first page."""
        found = str(page.get(self.total)) if self.total else ""
        if self.total and is_first and page.records and not found.isdigit():
            raise EtlError(f"The reply has no whole number in {self.total}. Check `total`.")
        return int(found) if found.isdigit() else None

    def _has_all(self) -> bool | None:
        """Whether the listing has given as many records as it advertises. None if it does not."""
        progress = self.spool.progress
        total = progress.totals[-1] if progress.totals else None
        return None if total is None else _since(progress.start, progress.extent) >= total

    def _marks(self, page: Page, following: Position) -> list[str]:
        """Digests of where a page leads and of what it holds. Neither should come twice."""
        ends = [identify(record, self.identity) for record in page.records[:1] + page.records[-1:]]
        return [digest(vars(following)), *([digest([ends, len(page.records)])] if ends else [])]


def name_of(listing: Listing) -> str:
    return json.dumps(list(listing.parent.values()))


def _since(start: Extent, end: Extent) -> int:
    return end.records - start.records


def _gave_up(listing: Listing, fault: Exception) -> EtlError:
    url = urls.masked(listing.url)
    if isinstance(fault, _Expired):
        return EtlError(f"A page after the first is refused: {fault}. Check the `paging`.")
    if isinstance(fault, _Repeated):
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
