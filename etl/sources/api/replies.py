"""One reply of an API, and the paths that name values in it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pydantic_core

from etl.core.errors import EtlError
from etl.core.log import log
from etl.sources import urls
from etl.sources.http import Reply

# A float would alter a number such as 0.10000000000000000001. So each fraction is kept as a string
# between these two markers. They hold a Unicode noncharacter, which real text does not.
_OPEN, _CLOSE = "\ufdd0etl<", ">etl\ufdd0"
_CONSTANTS = {"NaN": None, "Infinity": "Infinity", "-Infinity": "-Infinity"}
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode
# Only names that a last page never has. It may well have a `cursors.after` or a `nextSyncToken`.
_NAMES_A_NEXT_PAGE = re.compile(
    r"(?i)(^|\.)(next(_?(page|link|url|cursor))*(_?token)?|has_?(more|next_?page))$"
)

MISSING: Any = object()


@dataclass(frozen=True)
class Header:
    """Names a header of the reply, in place of a path."""

    name: str

    def __str__(self) -> str:
        return f"the header {self.name}"


Path = str | Header


@dataclass(frozen=True)
class Page:
    """One reply of an API, with its parsed JSON and its records."""

    reply: Reply
    document: Any = field(repr=False)
    records: list[Any] = field(repr=False)
    has_errors: bool = False

    @classmethod
    def of(cls, reply: Reply, records_path: str) -> "Page":
        """Parse a reply. Raises ValueError if it is not JSON."""
        if reply.status == 204:
            return cls(reply, {}, [])
        document = json.loads(
            reply.body, parse_float=f"{_OPEN}{{}}{_CLOSE}".format, parse_constant=_CONSTANTS.get
        )
        records = _lookup(document, records_path)
        errors = value(document, "errors") or value(document, "error")
        has_errors = bool(errors and errors is not records)
        if has_errors:
            said = as_lines([errors]).decode()[:300]
            message = f"{urls.masked(reply.url)} answered with an error: {said}"
            if not (isinstance(records, list) and records):
                raise EtlError(message)
            log.warning("%s. The records beside it are kept, and none counts as deleted.", message)
        if not isinstance(records, list | None):
            lists = [path for path, found in _members(document) if isinstance(found, list)]
            lists = [""] if isinstance(document, list) else lists
            remedy = " or ".join(f'records = "{path}"' for path in lists[:5])
            raise EtlError(
                f'{urls.masked(reply.url)} sent no list at records = "{records_path}". '
                + (f"Try {remedy}." if lists else "It has no list at all. Check the address.")
            )
        return cls(reply, document, records or [], has_errors)

    def get(self, path: Path, default: Any = None) -> Any:
        """The value at a path such as `links.next`, or of a header. A fraction comes as text."""
        if isinstance(path, Header):
            return self.reply.headers.get(path.name, default)
        return value(self.document, path, default)

    def next_page_hint(self) -> str | None:
        """Return the field or header that seems to point to a next page, if there is one."""
        if re.search(r"""rel=["']?next""", self.reply.headers.get("Link", "")):
            return "the header Link"
        headers = (
            f"the header {name}"
            for name, text in self.reply.headers.items()
            if text and re.search(r"(?i)next[-_]?(page|cursor|link|token)", name)
        )
        members = (
            path
            for path, found in _members(self.document)
            if found and not isinstance(found, dict | list) and _NAMES_A_NEXT_PAGE.search(path)
        )
        return next(members, None) or next(headers, None)


def _lookup(document: Any, path: str) -> Any:
    """Return the value at a dotted path, or MISSING. A name may have dots: `@odata.nextLink`."""
    while path:
        if not isinstance(document, dict):
            return MISSING
        if path in document:
            return document[path]
        name, _, path = path.partition(".")
        document = document.get(name, MISSING)
    return document


def value(document: Any, path: str, default: Any = None) -> Any:
    """Return the value at a dotted path. A fraction is returned as its text."""
    found = _lookup(document, path)
    if isinstance(found, str):
        return found.removeprefix(_OPEN).removesuffix(_CLOSE)
    return default if found is MISSING else found


def as_lines(records: list[Any]) -> bytes:
    """Return the records as JSON Lines, with their numbers exactly as the source wrote them."""
    try:
        # It writes the same bytes as the json module, in a quarter of the time.
        lines = b"\n".join(map(pydantic_core.to_json, records))
    except ValueError:
        # It refuses deep nesting, and half of a surrogate pair, which no warehouse stores either.
        lines = "\n".join(map(_encode, records)).encode(errors="replace")
    return lines.replace(f'"{_OPEN}'.encode(), b"").replace(f'{_CLOSE}"'.encode(), b"")


def _members(document: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The paths and values of an object's members, three levels deep."""
    if isinstance(document, dict) and prefix.count(".") < 3:
        for name, member in document.items():
            yield prefix + name, member
            yield from _members(member, f"{prefix}{name}.")
