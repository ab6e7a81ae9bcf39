"""The kinds of paging. Each works out from a page which request comes next."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar
from urllib.parse import urljoin

import requests

from etl.core.digests import digest
from etl.core.errors import EtlError
from etl.sources.api.replies import MISSING, Header, Page, Path, value


@dataclass(frozen=True)
class Position:
    """How to request one page. It is plain JSON, so that a later run can resume from it."""

    # Either a link, or parameters to add to the first request.
    url: str | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)
    # What the paging has to remember until that page arrives.
    memo: Mapping[str, Any] = field(default_factory=dict)


class RecordsShifted(Exception):
    """Records have moved between pages, so that some may have been skipped."""


@dataclass(frozen=True)
class Paging:
    """The base of all kinds of paging. By itself it reads a single page."""

    # Whether no record can be skipped when others are added or deleted during the read.
    is_stable: ClassVar[bool] = False

    def first(self) -> Position:
        return Position()

    def after(self, page: Page, position: Position, identity: Sequence[str]) -> Position | None:
        """Return the next page's position, or None after the last page.

        `identity` names the fields that tell records apart.
        """
        return None

    def new_records(self, page: Page, position: Position, identity: Sequence[str]) -> list[Any]:
        """Return the page's records, without those that overlap the page before."""
        return page.records


@dataclass(frozen=True)
class Undeclared(Paging):
    """The default. It reads one page, and fails if the reply seems to have more."""

    def after(self, page: Page, position: Position, identity: Sequence[str]) -> Position | None:
        if hint := page.next_page_hint():
            raise EtlError(
                f"The reply seems to point to a next page, in {hint}. Declare the `paging`, or "
                "state that there is none with paging = api.single_page()."
            )
        return None


@dataclass(frozen=True)
class NextLink(Paging):
    path: Path

    def after(self, page: Page, position: Position, identity: Sequence[str]) -> Position | None:
        link = _link_or_token(page, self.path, position)
        return _link(page, link) if link else None


@dataclass(frozen=True)
class LinkHeader(Paging):
    def after(self, page: Page, position: Position, identity: Sequence[str]) -> Position | None:
        links = _link_or_token(page, Header("Link"), position) or ""
        for link in requests.utils.parse_header_links(links):
            if "next" in link.get("rel", "").lower().split():
                return _link(page, link["url"])
        return None


@dataclass(frozen=True)
class Token(Paging):
    path: Path
    parameter: str
    more: Path | None = None

    def after(self, page: Page, position: Position, identity: Sequence[str]) -> Position | None:
        if self.more and _required(page, self.more) in (False, None, "false"):
            return None
        token = _link_or_token(page, self.path, position)
        if token is None or token is False or token == "":
            if self.more:
                raise EtlError(f"The reply says that there is more, and has no {self.path}.")
            return None
        return Position(parameters={self.parameter: token})


@dataclass(frozen=True)
class PageNumber(Paging):
    parameter: str
    start: int = 1

    def first(self) -> Position:
        return Position(parameters={self.parameter: self.start})

    def after(self, page: Page, position: Position, identity: Sequence[str]) -> Position | None:
        number = position.parameters[self.parameter]
        return Position(parameters={self.parameter: number + 1}) if page.records else None


@dataclass(frozen=True)
class Offset(Paging):
    """Each page is asked to begin with the last record of the page before, its *anchor*.

    If the page has the anchor, no record was skipped between the two pages.
    """

    parameter: str
    start: int = 0

    is_stable = True

    def first(self) -> Position:
        return self._at(self.start)

    def after(self, page: Page, position: Position, identity: Sequence[str]) -> Position | None:
        offset, memo = position.parameters[self.parameter], position.memo
        if self._index_after_anchor(page, position, identity) is None:
            if not memo["back"] or offset == self.start:
                raise RecordsShifted
            # Deletions have moved the anchor to an earlier page.
            return self._at(max(offset - memo["back"], self.start), **{**memo, "back": 0})
        if not page.records:
            return None
        end = offset + len(page.records)
        if len(page.records) == 1:
            # The last page, or the server sends one record at a time and none can overlap.
            return self._at(end)
        anchor = record_digest(page.records[-1], identity)
        return self._at(end - 1, anchor=anchor, back=len(page.records) - 1)

    def new_records(self, page: Page, position: Position, identity: Sequence[str]) -> list[Any]:
        place = self._index_after_anchor(page, position, identity)
        return [] if place is None else page.records[place:]

    def _at(self, offset: int, **memo: Any) -> Position:
        return Position(parameters={self.parameter: offset}, memo=memo)

    @staticmethod
    def _index_after_anchor(page: Page, position: Position, identity: Sequence[str]) -> int | None:
        if not (anchor := position.memo.get("anchor")):
            return 0
        places = enumerate(page.records, 1)
        return next((n for n, record in places if record_digest(record, identity) == anchor), None)


@dataclass(frozen=True)
class Keyset(Paging):
    field: str
    parameter: str

    is_stable = True

    def after(self, page: Page, position: Position, identity: Sequence[str]) -> Position | None:
        if not (new_records := self.new_records(page, position, identity)):
            return None
        values = [value(record, self.field) for record in page.records]
        if None in values or len(set(map(str, values))) < len(values):
            raise EtlError(
                f"Keyset paging needs a field that each record has and no two share, and "
                f"{self.field} is not one. Records would be skipped. Use another field."
            )
        # A server that filters by the field, and sorts otherwise, skips some records and repeats
        # others. One that ignores the parameter repeats the whole page, which the reader refuses.
        texts, earlier = list(map(str, values)), position.memo.get("values", [])
        if texts != earlier and not set(earlier).isdisjoint(texts[-len(new_records) :]):
            raise RecordsShifted
        return Position(parameters={self.parameter: values[-1]}, memo={"values": texts})

    def new_records(self, page: Page, position: Position, identity: Sequence[str]) -> list[Any]:
        """Drop the first record if the server took the parameter as "from", not "after"."""
        last = position.parameters.get(self.parameter, MISSING)
        is_repeated = page.records and value(page.records[0], self.field) == last
        return page.records[1:] if is_repeated else page.records


@dataclass(frozen=True)
class Custom(Paging):
    next_page: Callable[[Page], str | Mapping[str, Any] | None] = field(compare=False)

    def after(self, page: Page, position: Position, identity: Sequence[str]) -> Position | None:
        if not (found := self.next_page(page)):
            return None
        return _link(page, found) if isinstance(found, str) else Position(parameters=dict(found))


def record_digest(record: Any, identity: Sequence[str]) -> str:
    return digest([value(record, name) for name in identity] if identity else record)


def _link(page: Page, link: Any) -> Position:
    if not isinstance(link, str):
        raise EtlError("The next link is not text. Check its path, or use api.token().")
    return Position(url=urljoin(page.reply.url, link))


def _required(page: Page, path: Path) -> Any:
    if (found := page.get(path, MISSING)) is MISSING:
        raise EtlError(f"The reply has no {path}. Check the `paging`.")
    return found


def _link_or_token(page: Page, path: Path, position: Position) -> Any:
    """Return the value at `path`, or None on the last page, which may leave it out.

    A mistyped path would look like the last page. So the first page is checked for other signs of a
    next one.
    """
    found = page.get(path, MISSING)
    if found is MISSING and position == Position() and (hint := page.next_page_hint()):
        raise EtlError(
            f"The first reply has no {path}, yet seems to point to a next page, in {hint}. "
            "Check the `paging`."
        )
    return None if found is MISSING else found
