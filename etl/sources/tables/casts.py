"""Builds the SQL that casts columns to their declared types, and gives each failure a reason."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from etl.core import duck
from etl.core.errors import EtlError
from etl.sources.tables import json_numbers, precision, text_sql
from etl.sources.tables.columns import Column
from etl.sources.tables.inference import Inference
from etl.sources.tables.spelling import Order, Spelling
from etl.sources.tables.text_sql import let

_INTEGER = re.compile(r"U?(TINYINT|SMALLINT|INTEGER|BIGINT|HUGEINT)")
_DATE_OR_TIMESTAMP = re.compile(r"DATE|TIMESTAMP[\w ]*")
_FLOATS = ("FLOAT", "DOUBLE")
# With more columns than this, it is quicker to copy the text columns than to plan many queries.
_WIDE = 150


class _Source(Protocol):
    """The parts of `FileRows` that are used here. That class imports this module."""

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
    """The conversion of one column from the file's type to the declared one."""

    column: Column
    # Its name in the file, for messages.
    label: str
    # The SQL name of its value before the cast.
    raw: str
    from_type: str
    to_type: str
    # SQL for the typed value, which is NULL if the cast fails.
    value: str = ""
    # SQL for whether the file has a value. Empty if the cast cannot fail, and so needs no check.
    has_value: str = ""
    # SQL for a quick test that is true wherever the cast may fail.
    may_fail: str = "true"
    # Whether the cast fails only for values outside some range.
    fails_only_out_of_range: bool = False

    @property
    def direct(self) -> str:
        """DuckDB's own cast."""
        return f"TRY_CAST({self.raw} AS {self.to_type})"

    @property
    def is_number(self) -> bool:
        return _is_number(self.to_type)

    @property
    def is_integer(self) -> bool:
        return bool(_INTEGER.fullmatch(self.to_type))

    @property
    def is_date_or_timestamp(self) -> bool:
        return bool(_DATE_OR_TIMESTAMP.fullmatch(self.to_type))

    @property
    def scale(self) -> int | None:
        """The most decimals that a value may have. None unless it is a DECIMAL without `round`."""
        size = precision.decimal_size(self.to_type)
        return size[1] if size and not self.column.round else None

    @property
    def second_digits(self) -> int | None:
        """The most decimals of a second. None unless it is a TIME or TIMESTAMP without `round`."""
        return None if self.column.round else precision.second_digits(self.to_type)


def apply(
    table: _Source,
    wanted: dict[str, Column],
    found: dict[str, str | None],
    others: dict[str, str],
    spelling: Spelling,
) -> tuple[dict[str, str], str, bool]:
    """Return the types of the `wanted` columns, a SELECT, and whether any format was inferred.

    `found` has the file's name for each wanted column, or None if the file lacks it. `others` maps
    a new name to each column that keeps its type.
    """
    picks = [
        f"{_pick(found[name], column, is_json=table.is_json)} AS r{number}"
        for number, (name, column) in enumerate(wanted.items())
    ]
    picks += [f"{duck.name(column)} AS o{number}" for number, column in enumerate(others.values())]
    rows = f"SELECT {', '.join([*picks, '_file, _row, _fault'])} FROM (\n{table.relation}\n)"
    casts: dict[str, _Cast] = {}
    texts = []
    is_inferred = False
    with duck.connect(table.scratch, shared=True) as db:
        types = [kind for _, kind, *_ in db.execute(f"DESCRIBE {rows}").fetchall()]
        for number, (name, column) in enumerate(wanted.items()):
            to_type = _type(db, name, column)
            cast = _Cast(column, found[name] or name, f"r{number}", types[number], to_type)
            casts[name] = cast
            if not found[name]:
                cast.value = f"{cast.raw}::{to_type}"
            elif cast.from_type in ("VARCHAR", "JSON") and to_type != "VARCHAR":
                texts.append(cast)
            else:
                _from_typed(cast)
        _skip_needless_checks(db, list(casts.values()), table)
        if texts:
            text_rows = rows
            if len(types) > _WIDE:
                narrow = ", ".join(cast.raw for cast in texts)
                db.execute(f"CREATE TABLE t AS SELECT {narrow}, _row FROM ({rows})")
                text_rows = "FROM t"
            inference = Inference(db, text_rows, table.name, spelling)
            _from_text(
                texts, inference, has_native_numbers=table.has_native_numbers or table.is_json
            )
            is_inferred = bool(inference.inferred)
    declared_types = {name: cast.to_type for name, cast in casts.items()}
    return declared_types, _select(rows, casts, list(others)), is_inferred


def _select(rows: str, casts: dict[str, _Cast], others: list[str]) -> str:
    """A SELECT of the typed rows. The first cast that fails in a row becomes its `_fault`."""
    values = names = faults = ""
    for number, (name, cast) in enumerate(casts.items()):
        values += f", {cast.value} AS v{number}"
        names += f"v{number} AS {duck.name(name)}, "
        if cast.has_value:
            failed = f"{cast.may_fail} AND v{number} IS NULL AND {cast.has_value}"
            faults += f"\nWHEN {failed} THEN {_reason(cast)}"
    names += "".join(f"o{number} AS {duck.name(name)}, " for number, name in enumerate(others))
    return (
        f"SELECT {names}_file, _row, CASE WHEN _fault IS NOT NULL THEN _fault{faults} END AS _fault"
        f"\nFROM (SELECT *{values} FROM (\n{rows}\n))"
    )


def _pick(name: str | None, column: Column, *, is_json: bool) -> str:
    """SQL for a column's value before the cast."""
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
    """Fill in the cast of a column that has a type already, as in Parquet, or that stays text."""
    raw, value = cast.raw, cast.direct
    from_digits = precision.second_digits(cast.from_type) or 0
    if cast.to_type == "VARCHAR":
        is_nested = cast.from_type.endswith("]") or cast.from_type.startswith(("STRUCT", "MAP"))
        cast.value = f"to_json({raw})::VARCHAR" if is_nested else value
        return
    if cast.is_integer and _is_number(cast.from_type) and not _INTEGER.fullmatch(cast.from_type):
        value = f"CASE WHEN {raw} = trunc({raw}) THEN {value} END"
    elif cast.to_type == "BOOLEAN" and _is_number(cast.from_type):
        value = f"CASE WHEN {raw} IN (0, 1) THEN {value} END"
    elif precision.decimal_size(cast.to_type) and _is_number(cast.from_type):
        value = _decimal_of_number(cast)
    elif cast.second_digits is not None and cast.second_digits < from_digits:
        # The comparison is quick, but a time zone can make it false. The text is the sure test.
        is_same = f"TRY_CAST({value} AS {cast.from_type}) = {raw}"
        is_finer = precision.has_finer_seconds(f"{raw}::VARCHAR", cast.second_digits)
        value = f"CASE WHEN {is_same} OR NOT {is_finer} THEN {value} END"
    cast.value, cast.has_value = _finite(value, cast.to_type), f"{raw} IS NOT NULL"
    is_ordered = _is_number(cast.from_type) if cast.is_number else cast.is_date_or_timestamp
    cast.fails_only_out_of_range = is_ordered and value == cast.direct and not cast.column.sql


def _skip_needless_checks(db: duck.Connection, casts: list[_Cast], table: _Source) -> None:
    """Drop the check of each row where a column's least and greatest value fit its type."""
    known = [cast for cast in casts if cast.fails_only_out_of_range and cast.label in table.bounds]
    if not known:
        return
    ends = ", ".join(
        f"unnest({duck.literal(table.bounds[c.label])}::VARCHAR[]::{c.from_type}[]) AS {c.raw}"
        for c in known
    )
    tests = ", ".join(f"count({cast.value}) = count({cast.raw})" for cast in known)
    [fits] = db.execute(f"SELECT {tests} FROM (SELECT {ends})").fetchall()
    for cast in itertools.compress(known, fits):
        # TRY_CAST is quicker than CAST: DuckDB runs it once for each distinct value of a page.
        cast.value, cast.has_value = cast.direct, ""


def _decimal_of_number(cast: _Cast) -> str:
    """Cast through text if need be, as DuckDB turns the float 0.1 into 0.100000000000000009."""
    raw, direct = cast.raw, cast.direct
    digits, scale = precision.decimal_size(cast.to_type) or (0, 0)
    by_text = let("n", f"{raw}::VARCHAR", _number("n", cast))
    if cast.from_type not in _FLOATS:
        _, from_scale = precision.decimal_size(cast.from_type) or (0, 0)
        return direct if from_scale <= scale else by_text
    if cast.from_type == "FLOAT" or digits > precision.DOUBLE_DIGITS:
        return by_text
    if cast.scale is not None:
        return f"CASE WHEN {direct}::DOUBLE = {raw} THEN {direct} ELSE {by_text} END"
    # A comparison is much cheaper than the cast. NaN is greater than any number in DuckDB.
    cast.may_fail = f"abs({raw}) >= 9e{digits - scale - 1}"
    return direct


def _number(plain: str, cast: _Cast) -> str:
    """The value of a plain number's text, unless its type would drop digits."""
    value = f"TRY_CAST({plain} AS {cast.to_type})"
    if cast.is_integer:
        return f"CASE WHEN {text_sql.matches(plain, text_sql.EXACT_INTEGER)} THEN {value} END"
    if cast.scale is not None:
        return f"CASE WHEN {precision.fits_scale(plain, cast.scale)} THEN {value} END"
    return value


def _finite(value: str, kind: str) -> str:
    """The value, or NULL if not every warehouse can hold it, as with NaN or the year 10000."""
    if kind in _FLOATS:
        return f"CASE WHEN isfinite({value}) THEN {value} END"
    if kind.endswith("HUGEINT"):
        return f"CASE WHEN TRY_CAST({value} AS DECIMAL(38,0)) IS NOT NULL THEN {value} END"
    if _DATE_OR_TIMESTAMP.fullmatch(kind) and not kind.endswith("_NS"):
        years = "BETWEEN '0001-01-01' AND '9999-12-31 23:59:59.999999'"
        return f"CASE WHEN {value} {years} THEN {value} END"
    return value


def _from_text(casts: list[_Cast], inference: Inference, *, has_native_numbers: bool) -> None:
    """Fill in the casts of text columns. DuckDB's own cast is quickest, so plain values use it."""
    patterns = {cast.raw: pattern for cast in casts if (pattern := _plain_pattern(cast))}
    plain = inference.plain(patterns)
    # Plain integers have no decimal mark to infer, and plain dates no order.
    numbers = [c for c in casts if c.is_number and not (c.is_integer and c.raw in plain)]
    dates = [cast for cast in casts if cast.is_date_or_timestamp and cast.raw not in plain]
    marks = inference.decimal_marks(
        {cast.raw: cast.label for cast in numbers}, plain, has_native_numbers=has_native_numbers
    )
    orders = inference.date_orders(
        {cast.raw: cast.label for cast in dates},
        {cast.raw: cast.column.usually for cast in dates if cast.column.usually},
    )
    too_precise = _too_precise(casts, inference)

    for cast in casts:
        raw, text = cast.raw, inference.text(cast.raw)
        direct = (
            _number(raw, cast) if cast.scale is not None and raw in too_precise else cast.direct
        )
        is_direct = raw in plain and marks.get(raw) != ","
        cast.has_value = f"{raw if is_direct else text} IS NOT NULL"
        if is_direct:
            cast.value = _finite(direct, cast.to_type) if cast.is_number else direct
        elif raw in patterns:
            if cast.is_number:
                inference.require_one_currency(raw, cast.label)
                parsed = let("n", text_sql.plain_number(text, marks[raw]), _number("n", cast))
            else:
                parsed = _timestamp(cast, orders[raw], inference)
            is_plain = inference.fits(raw, r"-?\d+" if marks.get(raw) == "," else patterns[raw])
            value = f"CASE WHEN {is_plain} THEN {direct} WHEN {raw} IS NOT NULL THEN {parsed} END"
            cast.value = let("x", value, _finite("x", cast.to_type))
        elif cast.to_type == "TIME":
            cast.value = text_sql.time(text)
        else:
            cast.value = f"TRY_CAST({text} AS {cast.to_type})"
        if cast.second_digits is not None and raw in too_precise:
            # Only DuckDB's own cast reads nanoseconds.
            kept = cast.second_digits if is_direct else min(cast.second_digits, 6)
            is_finer = precision.has_finer_seconds(raw, kept)
            cast.value = f"CASE WHEN NOT {is_finer} THEN {cast.value} END"

    # Drop the check of each row where no value fails. Testing a whole column is much quicker,
    # because DuckDB then casts each distinct text only once.
    failing = inference.columns_where(
        {cast.raw: f"{cast.value} IS NULL AND {cast.raw} IS NOT NULL" for cast in casts}
    )
    for cast in casts:
        if cast.raw not in failing:
            cast.has_value = ""


def _plain_pattern(cast: _Cast) -> str | None:
    """The pattern of the values that DuckDB's own cast reads correctly, for numbers and dates."""
    if cast.is_integer:
        return text_sql.PLAIN_INTEGER
    if cast.is_number:
        return text_sql.PLAIN_NUMBER
    return text_sql.PLAIN_TIMESTAMP if cast.is_date_or_timestamp else None


def _too_precise(casts: list[_Cast], inference: Inference) -> set[str]:
    """The columns in which some value may have more decimals than its type."""
    tests = {}
    for cast in casts:
        if cast.scale is not None:
            tests[cast.raw] = precision.has_more_decimals(cast.raw, cast.scale)
        elif cast.second_digits is not None:
            tests[cast.raw] = precision.has_finer_seconds(cast.raw, min(cast.second_digits, 6))
    return inference.columns_where(tests)


def _timestamp(cast: _Cast, order: Order, inference: Inference) -> str:
    spelling = inference.spelling
    zoned = cast.to_type != "DATE" and not spelling.local_times
    quick = text_sql.timestamp_like(inference.example(cast.raw), cast.raw, order)
    general = text_sql.timestamp(inference.text(cast.raw), order, spelling.first_year, zoned=zoned)
    return f"TRY_CAST(coalesce({quick}, {general}) AS {cast.to_type})"


def _reason(cast: _Cast) -> str:
    """SQL for the message of a value that could not be cast."""
    text, why = f"{cast.raw}::VARCHAR", duck.literal(f"', which is not a valid {cast.to_type}")
    digits = cast.second_digits if cast.scale is None else cast.scale
    if digits is not None:
        advice = (
            f"', which has more decimals than {cast.to_type} holds. To round it, declare "
            f'etl.Column("{cast.to_type}", round=True)'
        )
        why = f"if({precision.looks_too_precise(text, digits)}, {duck.literal(advice)}, {why})"
    before = duck.literal(f"{cast.label} is '")
    return f"{before} || left({text}, 80) || {why}"
