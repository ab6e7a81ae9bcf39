"""Quotes names and values for a warehouse, and rewrites a read-only query in its dialect."""

import datetime
import decimal
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from etl.core import duck
from etl.core.errors import EtlError
from etl.warehouse.sql_tokens import TOKEN

_ESCAPE = re.compile(
    rb"''|\\(?:(?P<octal>[0-7]{1,3})|x(?P<hex>[0-9a-fA-F]{1,2})"
    rb"|(?P<unicode>u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|(?P<other>.))",
    re.DOTALL,
)
_CONTROLS = {b"b": b"\b", b"f": b"\f", b"n": b"\n", b"r": b"\r", b"t": b"\t"}
_QUERIES = {"SELECT", "WITH", "VALUES", "TABLE", "FROM", "PIVOT", "UNPIVOT"}
_REPORTS = {"EXPLAIN", "SHOW", "DESCRIBE", "DESC", "SUMMARIZE"}


class Dialect:
    """How a warehouse writes names, values and types. This base class is DuckDB's."""

    # sqlglot's name for the dialect.
    family: ClassVar[str] = "duckdb"
    own_schema: ClassVar[str] = "current_schema()"
    # The names to use in CAST for the types of `Schema`, where they differ.
    casts: ClassVar[Mapping[str, str]] = {}
    # Keywords that a query may not have. A read-only transaction still allows INTO OUTFILE, and
    # Hive has no such transaction.
    writes: ClassVar[frozenset[str]] = frozenset({"INTO", "INSERT", "UPDATE", "DELETE", "CREATE"})
    # Characters that start a comment on the server, but not for our tokenizer.
    refused: ClassVar[tuple[str, ...]] = ()

    def name(self, identifier: str) -> str:
        return duck.name(identifier)

    def text(self, value: str) -> str:
        return duck.literal(value)

    def double(self, value: float) -> str:
        return f"CAST('{float(value)!r}' AS {self.casts.get('DOUBLE', 'DOUBLE')})"

    def row_hash(self, columns: Sequence[str]) -> str:
        """SQL for an integer hash of these columns, suitable for summing over a table."""
        return f"hash(hash({', '.join(columns)}))"

    def typed_row_hash(self, columns: Mapping[str, str]) -> str:
        """Like `row_hash()`, given each column's type, which lets some warehouses be quicker."""
        return self.row_hash(list(columns))

    def join_key(self, column: str) -> str:
        """The expression to compare in a join on a text column, so that the join is quick."""
        return column

    def literal(self, value: object) -> str:
        """A Python value as SQL."""
        match value:
            case str() if "\0" not in value:
                return self.text(value)
            case float() if math.isfinite(value):
                return self.double(value)
            case decimal.Decimal() if value.is_finite():
                return f"({value:f})"
            case datetime.datetime():
                utc = value.astimezone(datetime.UTC) if value.tzinfo else value
                return f"TIMESTAMP '{utc.replace(tzinfo=None).isoformat(' ')}'"
            case None | int() | datetime.date():
                return duck.literal(value)
            case list() | tuple() if value:
                return f"({', '.join(map(self.literal, value))})"
        raise EtlError(
            f"{value!r} cannot be a value in SQL. Use text without NUL, a finite number, a date, "
            "a time, or a list of those that is not empty."
        )

    def within(self, partition: Mapping[str, object]) -> str:
        """The condition that a row of the table aliased `t` is in the partition."""
        tests = [f"t.{self.name(k)} = {self.literal(v)}" for k, v in partition.items()]
        return " AND ".join(tests) or "TRUE"

    def read_only(self, sql: str, values: Mapping[str, object]) -> str:
        """`sql` in this dialect, with its values bound. Raises unless it is a single query.

        Comments are removed and all quoting is rewritten, so that the server cannot read the
        statement differently from this code.
        """
        tokens = list(self._rewritten(sql, values))
        while tokens and tokens[-1].strip() in ("", ";"):
            tokens.pop()
        bare = [(place, token.upper()) for place, token in enumerate(tokens) if token.strip()]
        words = [word for _, word in bare]
        first = next((word for word in words if word != "("), "nothing")
        if first not in _QUERIES | _REPORTS:
            raise EtlError(f"Queries are read-only. Start with SELECT or WITH, not {first}.")
        if ";" in words:
            raise EtlError("Queries are read-only, and run one at a time. Remove the semicolon.")
        if first != "SHOW" and (writes := sorted(self.writes.intersection(words))):
            raise EtlError(f"Queries are read-only. Remove {writes[0]}, or quote it if a name.")
        for before, (place, word), after in zip(words, bare[1:], words[2:], strict=False):
            if (before, after) == ("AS", ")") and word in self.casts:
                tokens[place] = self.casts[word]
        return "".join(tokens).rstrip().lstrip(" ")

    def _rewritten(self, sql: str, values: Mapping[str, object]) -> Iterator[str]:
        for match in TOKEN.finditer(sql):
            token = match[0]
            if match["unclosed"] or token in ("\0", *self.refused):
                raise EtlError(f"The query has a stray or unclosed {token!r} at {match.end()}.")
            if match["space"]:
                # Keep line breaks, so that a server's line numbers match the user's file.
                yield "\n" * token.count("\n") or " "
            elif match["text"]:
                # A server might take the E that ends a word for the start of E'...'.
                space = " " if sql[match.start() - 1] in "eE" else ""
                yield space + self.literal(_text_of(token))
            elif match["name"]:
                yield self.name(token[1:-1].replace(token[0] * 2, token[0]))
            elif match["dollars"]:
                yield f" {self.literal(match['inside'])} "
            elif match["value"]:
                if token[1:] not in values:
                    raise EtlError(f"The query uses {token}, and was given no value for it.")
                yield f" {self.literal(values[token[1:]])} "
            else:
                yield token


def _text_of(token: str) -> str:
    """The value of '...', or of E'...', in which a backslash starts one of PostgreSQL's escapes."""
    if token[0] == "'":
        return token[1:-1].replace("''", "'")

    def unescaped(escape: re.Match[bytes]) -> bytes:
        if escape["unicode"]:
            return chr(int(escape["unicode"][1:], 16)).encode()
        if escape["octal"] or escape["hex"]:
            return bytes([int(escape["octal"], 8) if escape["octal"] else int(escape["hex"], 16)])
        return _CONTROLS.get(escape["other"], escape["other"] or b"'")

    try:
        return _ESCAPE.sub(unescaped, token[2:-1].encode()).decode()
    except (ValueError, OverflowError):
        raise EtlError(f"The escapes in {token} are not UTF-8. Write the characters.") from None


def is_report(statement: str) -> bool:
    """Whether it is an EXPLAIN, SHOW or the like, for which no cursor can be declared."""
    return statement.lstrip().upper().startswith(tuple(_REPORTS))
