"""Turns a declaration of columns into SQL that types them, and says what it could not type."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from etl.core import duck
from etl.core.errors import EtlError
from etl.sources.tables import spelling
from etl.sources.tables.columns import Column
from etl.sources.tables.spelling import Spelling, let
from etl.sources.tables.survey import Survey

_INTEGER = re.compile(r"U?(TINYINT|SMALLINT|INTEGER|BIGINT|HUGEINT)")
_DECIMAL = re.compile(r"DECIMAL\((\d+),(\d+)\)")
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


@dataclass
class _Cast:
    """One column on its way from the file's type to the declared one."""

    label: str
    # Its name in the SQL between the two.
    raw: str
    found: str
    kind: str
    usually: str | None
    # SQL for the typed value, for whether the file has a value, and for a cheap sign of doubt.
    value: str = ""
    present: str = ""
    doubt: str = "true"

    @property
    def is_number(self) -> bool:
        return _is_number(self.kind)

    @property
    def is_whole(self) -> bool:
        return bool(_INTEGER.fullmatch(self.kind))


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
        f"{_pick(found[name], column)} AS r{number}, "
        for number, (name, column) in enumerate(wanted.items())
    )
    picks += "".join(f"{duck.name(column)} AS o{n}, " for n, column in enumerate(others.values()))
    rows = f"SELECT {picks}_file, _row, _fault FROM (\n{table.relation}\n)"
    with duck.connect(table.scratch, shared=True) as db:
        has = [kind for _, kind, *_ in db.execute(f"DESCRIBE {rows}").fetchall()]
        casts = [
            _Cast(found[name] or name, f"r{n}", has[n], _type(db, name, column), column.usually)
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
        if texts:
            surveyed = rows
            if len(has) > _WIDE:
                narrow = ", ".join(cast.raw for cast in texts)
                db.execute(f"CREATE TABLE t AS SELECT {narrow}, _row FROM ({rows})")
                surveyed = "FROM t"
            survey = Survey(db, surveyed, table.name, stated, inferred)
            _from_text(texts, survey, is_json=table.is_json)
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


def _pick(name: str | None, column: Column) -> str:
    if name is None:
        return "NULL::VARCHAR"
    return let("value", duck.name(name), f"({column.sql})") if column.sql else duck.name(name)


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
    return kind in _FLOATS or bool(_INTEGER.fullmatch(kind) or _DECIMAL.fullmatch(kind))


def _from_typed(cast: _Cast) -> None:
    raw, value = cast.raw, f"TRY_CAST({cast.raw} AS {cast.kind})"
    if cast.kind == "VARCHAR":
        is_nested = cast.found.endswith("]") or cast.found.startswith(("STRUCT", "MAP"))
        cast.value = f"to_json({raw})::VARCHAR" if is_nested else value
        return
    if cast.is_whole and _is_number(cast.found) and not _INTEGER.fullmatch(cast.found):
        value = f"CASE WHEN {raw} = trunc({raw}) THEN {value} END"
    elif cast.kind == "BOOLEAN" and _is_number(cast.found):
        value = f"CASE WHEN {raw} IN (0, 1) THEN {value} END"
    elif (decimal := _DECIMAL.fullmatch(cast.kind)) and cast.found in _FLOATS:
        # A comparison is much cheaper than the cast. NaN is greater than any number in DuckDB.
        cast.doubt = f"abs({raw}) >= 9e{int(decimal[1]) - int(decimal[2]) - 1}"
    cast.value, cast.present = _finite(value, cast.kind), f"{raw} IS NOT NULL"


def _finite(value: str, kind: str) -> str:
    """NULL for what other databases cannot hold."""
    if kind in _FLOATS:
        return f"CASE WHEN isfinite({value}) THEN {value} END"
    if _MOMENT.fullmatch(kind) and kind != "TIMESTAMP_NS":
        years = "BETWEEN '0001-01-01' AND '9999-12-31 23:59:59.999999'"
        return f"CASE WHEN {value} {years} THEN {value} END"
    return value


def _from_text(casts: list[_Cast], survey: Survey, *, is_json: bool) -> None:
    stated = survey.stated
    numbers = [cast for cast in casts if cast.is_number]
    moments = [cast for cast in casts if _MOMENT.fullmatch(cast.kind)]
    patterns = {cast.raw: spelling.PLAIN_MOMENT for cast in moments}
    for cast in numbers:
        patterns[cast.raw] = spelling.PLAIN_INTEGER if cast.is_whole else spelling.PLAIN_NUMBER
    plain = survey.plain(patterns)
    marked = {c.raw: c.label for c in numbers if not (c.is_whole and c.raw in plain)}
    marks = survey.marks(marked, plain, is_json=is_json)
    orders = survey.orders(
        {cast.raw: cast.label for cast in moments if cast.raw not in plain},
        {cast.raw: cast.usually for cast in moments if cast.usually},
    )
    for cast in casts:
        raw, kind, text = cast.raw, cast.kind, survey.text(cast.raw)
        direct = f"TRY_CAST({raw} AS {kind})"
        cast.present = f"{text} IS NOT NULL"
        if raw in plain and marks.get(raw, ".") == ".":
            cast.value = _finite(direct, kind) if kind in _FLOATS else direct
            cast.present = f"{raw} IS NOT NULL"
            continue
        if cast.is_number:
            survey.require_one_currency(raw, cast.label)
            value = spelling.number(text, marks[raw], kind, whole=cast.is_whole)
            simple = patterns[raw] if marks[raw] == "." else r"-?\d+"
        elif raw in orders:
            zoned = kind != "DATE" and not stated.local_times
            moment = spelling.moment(text, orders[raw], stated.first_year, zoned=zoned)
            usual = spelling.moment_like(survey.first(raw), raw, orders[raw])
            value, simple = f"TRY_CAST(coalesce({usual}, {moment}) AS {kind})", patterns[raw]
        else:
            cast.value = spelling.time(text) if kind == "TIME" else f"TRY_CAST({text} AS {kind})"
            continue
        quick = survey.fits(raw, simple)
        value = f"CASE WHEN {quick} THEN {direct} WHEN {raw} IS NOT NULL THEN {value} END"
        cast.value = let("x", value, _finite("x", kind))


def _reason(cast: _Cast) -> str:
    before, after = f"{cast.label} is '", f"', which is not a valid {cast.kind}"
    return f"{duck.literal(before)} || left({cast.raw}::VARCHAR, 80) || {duck.literal(after)}"
