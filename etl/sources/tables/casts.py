"""Turns a declaration of columns into SQL that types them, and says what it could not type."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from etl.core import duck
from etl.core.errors import EtlError
from etl.sources.tables import json_numbers, precision, spelling
from etl.sources.tables.columns import Column
from etl.sources.tables.spelling import Spelling, let
from etl.sources.tables.survey import Survey

_INTEGER = re.compile(r"U?(TINYINT|SMALLINT|INTEGER|BIGINT|HUGEINT)")
_MOMENT = re.compile(r"DATE|TIMESTAMP[\w ]*")
_FLOATS = ("FLOAT", "DOUBLE")
# Past this many columns, planning a query for each costs more than a copy of them.
_WIDE = 150


class _Source(Protocol):
    """What is needed of the table."""

    @property
    def name(self) -> str: ...
    @property
    def relation(self) -> str: ...
    @property
    def scratch(self) -> Path: ...
    @property
    def is_json(self) -> bool: ...
    @property
    def has_native_numbers(self) -> bool: ...
    @property
    def bounds(self) -> Mapping[str, tuple[str | None, str | None]]: ...


@dataclass
class _Cast:
    """One column on its way from the file's type to the declared one."""

    label: str
    # Its name in the SQL between the two.
    raw: str
    found: str
    kind: str
    column: Column
    # SQL for the typed value, for whether the file has a value, and for a cheap sign of doubt.
    value: str = ""
    present: str = ""
    doubt: str = "true"
    # Whether it is a plain cast that fails only for values beyond some range.
    needs_only_range: bool = False

    @property
    def is_number(self) -> bool:
        return _is_number(self.kind)

    @property
    def is_whole(self) -> bool:
        return bool(_INTEGER.fullmatch(self.kind))

    @property
    def scale(self) -> int | None:
        """The decimals that a number may have, unless any more are rounded."""
        size = precision.decimal_size(self.kind)
        return size[1] if size and not self.column.round else None

    @property
    def second_digits(self) -> int | None:
        """The same for the seconds of a time."""
        return None if self.column.round else precision.second_digits(self.kind)


def apply(
    table: _Source,
    wanted: dict[str, Column],
    found: dict[str, str | None],
    others: dict[str, str],
    stated: Spelling,
) -> tuple[dict[str, str], str, bool]:
    """The wanted columns' types, a SELECT of them and the `others`, and `is_spelling_inferred`."""
    inferred: set[str] = set()
    picks = "".join(
        f"{_pick(found[name], column, is_json=table.is_json)} AS r{number}, "
        for number, (name, column) in enumerate(wanted.items())
    )
    picks += "".join(f"{duck.name(column)} AS o{n}, " for n, column in enumerate(others.values()))
    rows = f"SELECT {picks}_file, _row, _fault FROM (\n{table.relation}\n)"
    with duck.connect(table.scratch, shared=True) as db:
        has = [kind for _, kind, *_ in db.execute(f"DESCRIBE {rows}").fetchall()]
        casts = [
            _Cast(found[name] or name, f"r{n}", has[n], _type(db, name, column), column)
            for n, (name, column) in enumerate(wanted.items())
        ]
        texts = []
        for cast, name in zip(casts, wanted, strict=True):
            if not found[name]:
                cast.value = f"{cast.raw}::{cast.kind}"
            elif cast.found in ("VARCHAR", "JSON") and cast.kind != "VARCHAR":
                texts.append(cast)
            else:
                _from_typed(cast)
        _skip_needless_checks(db, casts, table)
        if texts:
            surveyed = rows
            if len(has) > _WIDE:
                narrow = ", ".join(cast.raw for cast in texts)
                db.execute(f"CREATE TABLE t AS SELECT {narrow}, _row FROM ({rows})")
                surveyed = "FROM t"
            survey = Survey(db, surveyed, table.name, stated, inferred)
            _from_text(texts, survey, are_native=table.has_native_numbers or table.is_json)
            # Column by column, DuckDB casts each distinct text once. Row by row it would not.
            faulty = survey.any([f"{c.value} IS NULL AND {c.raw} IS NOT NULL" for c in texts])
            for cast, has_faults in zip(texts, faulty, strict=True):
                cast.present = cast.present if has_faults else ""

    values = "".join(f", {cast.value} AS v{number}" for number, cast in enumerate(casts))
    names = "".join(f"v{number} AS {duck.name(name)}, " for number, name in enumerate(wanted))
    names += "".join(f"o{number} AS {duck.name(name)}, " for number, name in enumerate(others))
    faults = "".join(
        f"\nWHEN {cast.doubt} AND v{number} IS NULL AND {cast.present} THEN {_reason(cast)}"
        for number, cast in enumerate(casts)
        if cast.present
    )
    sql = (
        f"SELECT {names}_file, _row, CASE WHEN _fault IS NOT NULL THEN _fault{faults} END AS _fault"
        f"\nFROM (SELECT *{values} FROM (\n{rows}\n))"
    )
    return {name: cast.kind for name, cast in zip(wanted, casts, strict=True)}, sql, bool(inferred)


def _pick(name: str | None, column: Column, *, is_json: bool) -> str:
    if name is None:
        return "NULL::VARCHAR"
    if not column.sql:
        return duck.name(name)
    value = duck.name(name)
    if is_json and "->>" in column.sql and re.match(r"(?i)\s*(dec|numeric)", column.type):
        value = json_numbers.as_text(value)
    return let("value", value, f"({column.sql})")


def _type(db: duck.Connection, name: str, column: Column) -> str:
    """DuckDB's own name for a type, such as INTEGER for `int`."""
    import duckdb

    try:
        kind = db.sqltype(column.type)
    except duckdb.Error:
        raise EtlError(
            f"The column {name} is declared as {column.type!r}, which is no DuckDB type. "
            "Use one such as VARCHAR, BIGINT, DECIMAL(10,2), DOUBLE, DATE, TIMESTAMP or BOOLEAN."
        ) from None
    return str(kind)


def _is_number(kind: str) -> bool:
    return kind in _FLOATS or bool(_INTEGER.fullmatch(kind) or precision.decimal_size(kind))


def _from_typed(cast: _Cast) -> None:
    raw = cast.raw
    value = direct = f"TRY_CAST({raw} AS {cast.kind})"
    if cast.kind == "VARCHAR":
        is_nested = cast.found.endswith("]") or cast.found.startswith(("STRUCT", "MAP"))
        cast.value = f"to_json({raw})::VARCHAR" if is_nested else value
        return
    if cast.is_whole and _is_number(cast.found) and not _INTEGER.fullmatch(cast.found):
        value = f"CASE WHEN {raw} = trunc({raw}) THEN {value} END"
    elif cast.kind == "BOOLEAN" and _is_number(cast.found):
        value = f"CASE WHEN {raw} IN (0, 1) THEN {value} END"
    elif precision.decimal_size(cast.kind) and _is_number(cast.found):
        value = _decimal_of_number(cast)
    elif (kept := cast.second_digits) is not None and kept < (
        precision.second_digits(cast.found) or 0
    ):
        # The comparison is the quick test. It can fail for a type with a zone and no finer digits.
        is_same = f"TRY_CAST({value} AS {cast.found}) = {raw}"
        is_finer = precision.has_finer_seconds(f"{raw}::VARCHAR", kept)
        value = f"CASE WHEN {is_same} OR NOT {is_finer} THEN {value} END"
    cast.value, cast.present = _finite(value, cast.kind), f"{raw} IS NOT NULL"
    is_ordered = _is_number(cast.found) if cast.is_number else bool(_MOMENT.fullmatch(cast.kind))
    cast.needs_only_range = is_ordered and value == direct and not cast.column.sql


def _skip_needless_checks(db: duck.Connection, casts: list[_Cast], table: _Source) -> None:
    """If a column's bounds fit its type, so do all its values."""
    known = [cast for cast in casts if cast.needs_only_range and cast.label in table.bounds]
    if not known:
        return
    ends = ", ".join(
        f"unnest({duck.literal(table.bounds[c.label])}::VARCHAR[]::{c.found}[]) AS {c.raw}"
        for c in known
    )
    tests = ", ".join(f"count({cast.value}) = count({cast.raw})" for cast in known)
    [fits] = db.execute(f"SELECT {tests} FROM (SELECT {ends})").fetchall()
    for cast in itertools.compress(known, fits):
        # Unlike CAST, DuckDB works this out once for each distinct value of a page.
        cast.value, cast.present = f"TRY_CAST({cast.raw} AS {cast.kind})", ""


def _decimal_of_number(cast: _Cast) -> str:
    """By way of its text where need be: DuckDB makes 0.100000000000000009 of the float 0.1."""
    raw, direct = cast.raw, f"TRY_CAST({cast.raw} AS {cast.kind})"
    digits, scale = precision.decimal_size(cast.kind) or (0, 0)
    by_text = let("n", f"{raw}::VARCHAR", _number("n", cast))
    if cast.found not in _FLOATS:
        _, has = precision.decimal_size(cast.found) or (0, 0)
        return direct if has <= scale else by_text
    if cast.found == "FLOAT" or digits > precision.DOUBLE_DIGITS:
        return by_text
    if cast.scale is not None:
        return f"CASE WHEN {direct}::DOUBLE = {raw} THEN {direct} ELSE {by_text} END"
    # A comparison is much cheaper than the cast. NaN is greater than any number in DuckDB.
    cast.doubt = f"abs({raw}) >= 9e{digits - scale - 1}"
    return direct


def _number(plain: str, cast: _Cast) -> str:
    """The value of a plain number's text, unless its type would drop digits."""
    value = f"TRY_CAST({plain} AS {cast.kind})"
    if cast.is_whole:
        return f"CASE WHEN {spelling.matches(plain, spelling.EXACT_INTEGER)} THEN {value} END"
    if cast.scale is not None:
        return f"CASE WHEN {precision.fits_scale(plain, cast.scale)} THEN {value} END"
    return value


def _finite(value: str, kind: str) -> str:
    """NULL for what other databases cannot hold."""
    if kind in _FLOATS:
        return f"CASE WHEN isfinite({value}) THEN {value} END"
    if kind.endswith("HUGEINT"):
        return f"CASE WHEN TRY_CAST({value} AS DECIMAL(38,0)) IS NOT NULL THEN {value} END"
    if _MOMENT.fullmatch(kind) and not kind.endswith("_NS"):
        years = "BETWEEN '0001-01-01' AND '9999-12-31 23:59:59.999999'"
        return f"CASE WHEN {value} {years} THEN {value} END"
    return value


def _from_text(casts: list[_Cast], survey: Survey, *, are_native: bool) -> None:
    numbers = [cast for cast in casts if cast.is_number]
    moments = [cast for cast in casts if _MOMENT.fullmatch(cast.kind)]
    patterns = {cast.raw: spelling.PLAIN_MOMENT for cast in moments}
    for cast in numbers:
        patterns[cast.raw] = spelling.PLAIN_INTEGER if cast.is_whole else spelling.PLAIN_NUMBER
    plain = survey.plain(patterns)
    marked = {c.raw: c.label for c in numbers if not (c.is_whole and c.raw in plain)}
    marks = survey.marks(marked, plain, are_native=are_native)
    orders = survey.orders(
        {cast.raw: cast.label for cast in moments if cast.raw not in plain},
        {cast.raw: usually for cast in moments if (usually := cast.column.usually)},
    )
    too_precise = _too_precise(casts, survey)
    for cast in casts:
        raw, kind, text = cast.raw, cast.kind, survey.text(cast.raw)
        direct = f"TRY_CAST({raw} AS {kind})"
        if cast.scale is not None and raw in too_precise:
            direct = _number(raw, cast)
        cast.present = f"{text} IS NOT NULL"
        is_direct = raw in plain and marks.get(raw, ".") == "."
        if is_direct:
            cast.value = _finite(direct, kind) if cast.is_number else direct
            cast.present = f"{raw} IS NOT NULL"
        elif raw in patterns:
            if cast.is_number:
                survey.require_one_currency(raw, cast.label)
                value = let("n", spelling.plain_number(text, marks[raw]), _number("n", cast))
            else:
                value = _moment(cast, orders[raw], survey)
            quick = survey.fits(raw, r"-?\d+" if marks.get(raw) == "," else patterns[raw])
            value = f"CASE WHEN {quick} THEN {direct} WHEN {raw} IS NOT NULL THEN {value} END"
            cast.value = let("x", value, _finite("x", kind))
        else:
            cast.value = spelling.time(text) if kind == "TIME" else f"TRY_CAST({text} AS {kind})"
        if cast.second_digits is not None and raw in too_precise:
            # Only DuckDB's own cast reads nanoseconds.
            kept = cast.second_digits if is_direct else min(cast.second_digits, 6)
            is_finer = precision.has_finer_seconds(raw, kept)
            cast.value = f"CASE WHEN NOT {is_finer} THEN {cast.value} END"


def _too_precise(casts: list[_Cast], survey: Survey) -> set[str]:
    """The columns in which some value may have more decimals than its type."""
    tests = {}
    for cast in casts:
        if cast.scale is not None:
            tests[cast.raw] = precision.has_more_decimals(cast.raw, cast.scale)
        elif cast.second_digits is not None:
            tests[cast.raw] = precision.has_finer_seconds(cast.raw, min(cast.second_digits, 6))
    return {raw for raw, found in zip(tests, survey.any([*tests.values()]), strict=True) if found}


def _moment(cast: _Cast, order: spelling.Order | None, survey: Survey) -> str:
    stated = survey.stated
    zoned = cast.kind != "DATE" and not stated.local_times
    moment = spelling.moment(survey.text(cast.raw), order, stated.first_year, zoned=zoned)
    usual = spelling.moment_like(survey.first(cast.raw), cast.raw, order)
    return f"TRY_CAST(coalesce({usual}, {moment}) AS {cast.kind})"


def _reason(cast: _Cast) -> str:
    text, why = f"{cast.raw}::VARCHAR", duck.literal(f"', which is not a valid {cast.kind}")
    if (digits := cast.second_digits if cast.scale is None else cast.scale) is not None:
        advice = (
            f"', which has more decimals than {cast.kind} holds. To round it, declare "
            f'etl.Column("{cast.kind}", round=True)'
        )
        why = f"if({precision.looks_too_precise(text, digits)}, {duck.literal(advice)}, {why})"
    before = duck.literal(f"{cast.label} is '")
    return f"{before} || left({text}, 80) || {why}"
