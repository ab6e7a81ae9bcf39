"""The requests to a child endpoint: one for each record that its parent has."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from etl.core import duck
from etl.core.errors import EtlError
from etl.sources import records, urls
from etl.sources.api.client import ListRequest
from etl.sources.api.page_reader import sort_key
from etl.sources.api.replies import value
from etl.sources.tables.columns import DELETED
from etl.storage.batches import Batches

_PLACEHOLDER = re.compile(r"\{([\w.]+)\}")


def field_for(key_field: str) -> str:
    """Return the name under which a child record holds this field of its parent's key."""
    return records.parent_column(records.column_name(key_field))


def named_fields(listing: ListRequest) -> list[str]:
    """Return the parent's fields that the request's `{placeholders}` name.

    In the body, only a whole string counts as a placeholder, since GraphQL has braces too.
    """
    in_body = re.findall(rf'"{_PLACEHOLDER.pattern}"', json.dumps(listing.body))
    return [*_PLACEHOLDER.findall(listing.url), *in_body]


def current_records(
    db: duck.Connection, batches: Batches, key: Sequence[str], fields: Sequence[str]
) -> list[dict[str, Any]]:
    """Return the key and these fields of each stored record that is not deleted."""
    stored = batches.after()
    start = max((place for place, batch in enumerate(stored) if batch.complete), default=0)
    pointers = {name: records.pointer(name, nested=True) for name in fields}
    pointers |= {name: records.pointer(name) for name in key}
    keys = ", ".join(f"{records.RECORD} ->> {pointers[name]}" for name in key)
    members = (f"{duck.literal(name)}, {records.RECORD} -> {at}" for name, at in pointers.items())
    found = db.execute(f"""
        SELECT arg_max(json_object({", ".join(members)}), (_file, _row))
        FROM ({records.rows(stored[start:])})
        GROUP BY {keys} HAVING NOT arg_max({DELETED}, (_file, _row))""").fetchall()
    return [json.loads(text) for (text,) in found]


def listings(pattern: ListRequest, parents: Sequence[Any], key: Sequence[str]) -> list[ListRequest]:
    """Return each parent's request, sorted. A parent that lacks a named field is left out."""
    fields = named_fields(pattern)
    if not fields or _PLACEHOLDER.search(urls.host(pattern.url)):
        raise EtlError(
            "A child endpoint names a field of its parent in its path, its query or its body, as "
            "in /orders/{id}/notes. In an f-string, write {{id}}."
        )
    usable = [p for p in parents if all(value(p, name) is not None for name in [*fields, *key])]
    if parents and not usable:
        raise EtlError(f"No parent has a value for {' and '.join(fields)}. Check address().")
    return sorted((_listing(pattern, parent, key) for parent in usable), key=sort_key)


def _listing(pattern: ListRequest, parent: Mapping[str, Any], key: Sequence[str]) -> ListRequest:
    def segment(placeholder: re.Match[str]) -> str:
        if (text := str(value(parent, placeholder[1]))) in ("", ".", ".."):
            raise EtlError(
                f"A parent's {placeholder[1]} is {text!r}, which would name another path."
            )
        return quote(text, safe="")

    def filled(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {name: filled(member) for name, member in part.items()}
        if isinstance(part, list | tuple):
            return list(map(filled, part))
        placeholder = isinstance(part, str) and _PLACEHOLDER.fullmatch(part)
        return value(parent, placeholder[1]) if placeholder else part

    own_key = {field_for(name): value(parent, name) for name in key}
    url = _PLACEHOLDER.sub(segment, pattern.url)
    return replace(pattern, url=url, body=filled(pattern.body), parent=own_key)
