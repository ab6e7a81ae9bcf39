"""Points the table names in a query at other tables."""

import re
from collections.abc import Callable, Iterator, Sequence

from etl.warehouse.sql_tokens import ENDS_OF_FROM, table_spans, tokens

# Returns what to read instead of a table, or None to leave it. Its arguments are the qualifiers,
# the table's own name, and the full name as the query writes it.
Source = Callable[[tuple[str, ...], str, str], str | None]

# The words that may follow a table's name, and are no alias.
_NO_ALIAS = {
    *ENDS_OF_FROM,
    *("JOIN", "LEFT", "RIGHT", "INNER", "FULL", "CROSS", "NATURAL", "STRAIGHT_JOIN", "ON", "USING"),
    *("SEMI", "ANTI", "ASOF", "POSITIONAL", "PIVOT", "UNPIVOT", "TABLESAMPLE", "OFFSET", "FETCH"),
}


def redirected(sql: str, source: Source) -> str:
    """The query, with each table's name replaced by what `source` returns for it."""
    found = tokens(sql)
    words = [token[0].upper() for token in found]
    defined = list(_common_tables(words))
    is_description = len(words) == 2 and words[0] in ("DESCRIBE", "DESC")
    for start, end in [(1, 2)] if is_description else reversed(table_spans(found)):
        *qualifier, table = map(_unquoted, words[start:end:2])
        if not qualifier and any(name == table and start in scope for name, scope in defined):
            continue
        spelled = "".join(token[0] for token in found[start:end])
        if text := source(tuple(qualifier), table, spelled):
            after = found[end] if end < len(found) else None
            has_alias = after and (after["word"] or after["name"]) and words[end] not in _NO_ALIAS
            is_in_from = words[start - 1] not in ("DESCRIBE", "DESC", "SUMMARIZE", "TABLE")
            if text.startswith("(") and is_in_from and not has_alias:
                text += f" AS {found[end - 1][0]}"
            sql = f"{sql[: found[start].start()]} {text}{sql[found[end - 1].end() :]}"
    return sql


def _common_tables(words: Sequence[str]) -> Iterator[tuple[str, range]]:
    """Each name that a WITH clause defines, and the positions where it hides a table."""
    closing, enclosing = _brackets(words)

    def word(place: int) -> str:
        return words[place] if place < len(words) else ""

    for start in (place for place, each in enumerate(words) if each == "WITH"):
        is_recursive = word(start + 1) == "RECURSIVE"
        name, scope_end = start + 1 + is_recursive, closing.get(enclosing[start], len(words))
        while True:
            body = name + 1
            # Past the list of its columns, and DuckDB's USING KEY (...).
            while word(body) in ("(", "USING", "KEY"):
                body = closing.get(body, body) + 1
            if word(body) != "AS":
                break
            while word(body) in ("AS", "NOT", "MATERIALIZED"):
                body += 1
            if body not in closing:
                break
            yield _unquoted(words[name]), range(start if is_recursive else closing[body], scope_end)
            if word(closing[body] + 1) != ",":
                break
            name = closing[body] + 2


def _brackets(words: Sequence[str]) -> tuple[dict[int, int], list[int]]:
    """Where each bracket closes, and for each word the position of its enclosing bracket or -1."""
    closing, enclosing, opened = {}, [], [-1]
    for place, word in enumerate(words):
        enclosing.append(opened[-1])
        if word == "(":
            opened.append(place)
        elif word == ")" and opened[1:]:
            closing[opened.pop()] = place
    return closing, enclosing


def _unquoted(word: str) -> str:
    return re.sub('["`]', "", word).lower()
