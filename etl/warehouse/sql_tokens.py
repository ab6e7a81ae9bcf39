"""Splits SQL into tokens, and finds the tables and the `$name` values that a query names."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from etl.core import duck

TOKEN = re.compile(
    r"""
      (?P<space>\s+|--[^\n\r]*|/\*.*?\*/)
    | (?P<text>'(?:[^']|'')*+'|[eE]'(?:[^'\\]|\\.|'')*+')
    | (?P<name>"(?:[^"]|"")*+"|`(?:[^`]|``)*+`)
    | (?P<dollars>\$(?P<tag>(?:[^\W\d]\w*)?)\$(?P<inside>.*?)\$(?P=tag)\$)
    | (?P<value>\$[^\W\d]\w*+(?!\$))
    | (?P<unclosed>['"`$]|/\*)
    | (?P<word>[^\W\d]\w*)
    | (?P<other>.)
    """,
    re.VERBOSE | re.DOTALL,
)
_STARTS_OF_FROM = {"FROM", "JOIN", "STRAIGHT_JOIN", "TABLE", "PIVOT", "UNPIVOT", "SUMMARIZE"}
ENDS_OF_FROM = {
    *("WHERE", "GROUP", "HAVING", "ORDER", "LIMIT", "WINDOW", "QUALIFY", "SELECT", "VALUES"),
    *("UNION", "EXCEPT", "INTERSECT", "WITH"),
}
# In these functions, FROM is part of the call and names no table.
_FUNCTIONS_WITH_FROM = {"EXTRACT", "SUBSTRING", "SUBSTR", "TRIM", "OVERLAY", "POSITION"}


class TableName(NamedTuple):
    # In lower case, without quotes.
    name: str
    # As written in the query.
    spelled: str
    # True if it may be no table, but a name that a WITH clause defines.
    may_not_exist: bool

    @classmethod
    def of(cls, table: str) -> "TableName":
        return cls(table.lower(), duck.name(table), may_not_exist=True)


@functools.lru_cache(maxsize=1024)
def value_names(sql: str) -> Sequence[str]:
    """The `$name`s of a query."""
    return [match["value"][1:] for match in TOKEN.finditer(sql) if match["value"]]


def tokens(sql: str) -> list[re.Match[str]]:
    """A query's tokens, without white space and comments."""
    return [match for match in TOKEN.finditer(sql) if not match["space"]]


def tables_named(sql: str) -> list[TableName]:
    """The tables and views that a query reads."""
    matches = tokens(sql)
    has_with = any(match[0].upper() == "WITH" for match in matches)
    found = ("".join(part[0] for part in matches[start:end]) for start, end in table_spans(matches))
    return [
        TableName(re.sub('["`]', "", name).lower(), name, has_with and "." not in name)
        for name in dict.fromkeys(found)
    ]


def table_spans(matches: Sequence[re.Match[str]]) -> list[tuple[int, int]]:
    """The start and end of each table's name, as positions in `matches`."""
    words = [match[0].upper() for match in matches]
    found = []
    # For each open bracket: whether a FROM clause is under way, or None if there can be none.
    in_from: list[bool | None] = [False]
    expects_table = False
    for place, (match, word) in enumerate(zip(matches, words, strict=True)):
        before = words[place - 1] if place else ""
        if word in "([{":
            in_from.append(None if before in _FUNCTIONS_WITH_FROM else expects_table)
        elif word in ")]}" and in_from[1:]:
            in_from.pop()
        elif word in _STARTS_OF_FROM and in_from[-1] is not None and before != ".":
            # IS DISTINCT FROM compares two values.
            expects_table = (before, word) != ("DISTINCT", "FROM")
            in_from[-1] = in_from[-1] or expects_table
        elif word == "WITH" and words[place + 1 : place + 2] == ["ORDINALITY"]:
            continue
        elif word in ENDS_OF_FROM and in_from[-1] and before != ".":
            in_from[-1] = expects_table = False
        elif expects_table and word not in ("LATERAL", "ONLY"):
            end = place + 1
            while words[end : end + 1] == ["."]:
                end += 2
            if (match["word"] or match["name"]) and words[end : end + 1] != ["("]:
                found.append((place, min(end, len(words))))
            expects_table = False
        elif word == ",":
            expects_table = bool(in_from[-1])
    return found
