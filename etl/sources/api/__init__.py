"""The words in which an `etl.ApiFetch` declares its paging, cursor, login and rate limit.

A *path* names a value in a reply, as `links.next` does. `header(name)` can stand in for one.
"""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, Literal

from etl.sources.api import paging
from etl.sources.api.auth import Auth, basic, bearer, key, oauth
from etl.sources.api.cursor import Since
from etl.sources.api.paging import Paging
from etl.sources.api.replies import Header, Page, Path
from etl.sources.http import Reply, Stale, Transient
from etl.sources.rate_limit import Limit

# fmt: off
__all__ = [  # noqa: RUF022
    "Page", "Reply", "Stale", "Transient", "header",
    "custom", "keyset", "link_header", "next_link", "offset", "page_number", "single_page", "token",
    "Auth", "basic", "bearer", "key", "oauth",
    "at_most", "since",
]
# fmt: on


def header(name: str) -> Header:
    """A header of the reply, wherever a path is asked for."""
    return Header(name)


def next_link(path: Path) -> Paging:
    """Follow the address at `path`, until there is none."""
    return paging.NextLink(path)


def link_header() -> Paging:
    """Follow `rel="next"` in the Link header."""
    return paging.LinkHeader()


def token(path: Path, parameter: str, *, more: Path | None = None) -> Paging:
    """Send the value at `path` back, until there is none, or until the value at `more` is false."""
    return paging.Token(path, parameter, more)


def page_number(parameter: str, *, start: int = 1) -> Paging:
    """Count pages, until one is empty or not found."""
    return paging.PageNumber(parameter, start)


def offset(parameter: str, *, start: int = 0) -> Paging:
    """Count the records received, until a page is empty."""
    return paging.Offset(parameter, start)


def keyset(field: str, parameter: str) -> Paging:
    """Send the last record's `field`, until no more come."""
    return paging.Keyset(field, parameter)


def single_page() -> Paging:
    """One reply has all the records."""
    return Paging()


def custom(next_page: Callable[[Page], str | Mapping[str, Any] | None]) -> Paging:
    """`next_page` gives the next page's address or parameters, or None after the last."""
    return paging.Custom(next_page)


def since(
    field: str,
    parameter: str,
    *,
    overlap: timedelta | int | None = None,
    sweep_every: timedelta = timedelta(days=1),
    unit: Literal["seconds", "milliseconds", "counter"] | None = None,
    format: str | None = None,
) -> Since:
    """Ask only for the records whose `field` has reached the newest value seen, less `overlap`.

    Once in `sweep_every` everything is read, which finds deletions and what came later still.
    """
    if overlap is None:
        overlap = 100 if unit == "counter" else timedelta(hours=1)
    return Since(field, parameter, overlap, sweep_every, unit, format)


def at_most(requests: float, *, per: timedelta) -> Limit:
    """A limit on the requests to a host, from all tasks and workers that declare one."""
    return Limit(requests, per.total_seconds())
