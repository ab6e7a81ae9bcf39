"""The functions with which an `etl.ApiFetch` declares its paging, cursor, login and rate limit.

A *path* names a value in a reply, such as `links.next`. `header(name)` can replace a path.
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
    """Name a header of the reply, in place of a path."""
    return Header(name)


def next_link(path: Path) -> Paging:
    """Follow the address at `path`, until there is none."""
    return paging.NextLink(path)


def link_header() -> Paging:
    """Follow `rel="next"` in the Link header."""
    return paging.LinkHeader()


def token(path: Path, parameter: str, *, more: Path | None = None) -> Paging:
    """Send back the token at `path`, until there is none or the value at `more` is false."""
    return paging.Token(path, parameter, more)


def page_number(parameter: str, *, start: int = 1) -> Paging:
    """Send a page number, until a page is empty or not found."""
    return paging.PageNumber(parameter, start)


def offset(parameter: str, *, start: int = 0) -> Paging:
    """Send the number of records to skip, until a page is empty."""
    return paging.Offset(parameter, start)


def keyset(field: str, parameter: str) -> Paging:
    """Send the last record's `field`, until no new record comes."""
    return paging.Keyset(field, parameter)


def single_page() -> Paging:
    """Read one reply, which has all the records."""
    return Paging()


def custom(next_page: Callable[[Page], str | Mapping[str, Any] | None]) -> Paging:
    """Call `next_page` for the next page's address or parameters, until it returns None."""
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
    """Ask only for records whose `field` is at least the newest value seen, minus `overlap`.

    Once in `sweep_every`, all records are read. That finds deletions, and changes that appeared
    later than the overlap allows.
    """
    if overlap is None:
        overlap = 100 if unit == "counter" else timedelta(hours=1)
    return Since(field, parameter, overlap, sweep_every, unit, format)


def at_most(requests: float, *, per: timedelta) -> Limit:
    """Limit the requests to a host. All tasks and workers with a limit share the count."""
    return Limit(requests, per.total_seconds())
