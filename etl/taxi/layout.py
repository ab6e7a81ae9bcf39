"""One set of columns for every layout of TLC's files since 2009."""

import re
from dataclasses import replace
from datetime import date
from pathlib import Path

import etl
from etl.core import duck
from etl.sources import tables
from etl.sources.tables import Column, Spelling

_MONEY = "DECIMAL(12,2)"
# A spreadsheet writes 12/1/20.
_SPELLING = Spelling(first_year=2000)


def _optional(kind: str, *names: str, sql: str | None = None) -> Column:
    return Column(kind, list(names), required=False, sql=sql)


def _time(event: str) -> Column:
    prefixes = ("tpep_", "lpep_", "trip_", "")
    return Column("TIMESTAMP", [f"{prefix}{event}_datetime" for prefix in prefixes])


_TRIPS = {
    "vendor_id": _optional("INTEGER", "vendor_name"),
    "pickup_at": _time("pickup"),
    "dropoff_at": _time("dropoff"),
    "passenger_count": _optional("INTEGER"),
    "distance_miles": _optional("DOUBLE", "trip_distance"),
    "rate_code": _optional("INTEGER", "rate_code_id"),
    "store_and_forward": _optional("VARCHAR", "store_and_fwd_flag"),
    "pickup_location_id": _optional("INTEGER", "PULocationID"),
    "dropoff_location_id": _optional("INTEGER", "DOLocationID"),
    "payment_type": _optional("INTEGER"),
    "fare_amount": Column(_MONEY, ["Fare_Amt"]),
    "extra": _optional(_MONEY, "surcharge"),
    "mta_tax": _optional(_MONEY),
    "tip_amount": _optional(_MONEY, "Tip_Amt"),
    "tolls_amount": _optional(_MONEY, "Tolls_Amt"),
    "improvement_surcharge": _optional(_MONEY),
    "congestion_surcharge": _optional(_MONEY),
    "total_amount": Column(_MONEY, ["Total_Amt"]),
}
# These join the table with the first month that has them.
_OCCASIONAL = {
    "trip_type": _optional("INTEGER"),
    "pickup_longitude": _optional("DOUBLE", "Start_Lon"),
    "pickup_latitude": _optional("DOUBLE", "Start_Lat"),
    "dropoff_longitude": _optional("DOUBLE", "End_Lon"),
    "dropoff_latitude": _optional("DOUBLE", "End_Lat"),
}
_ZONES = {
    "location_id": Column("INTEGER"),
    "borough": Column("VARCHAR"),
    "zone": Column("VARCHAR"),
    "service_zone": _optional("VARCHAR"),
}

# The oldest files spell codes as words. Each gets today's number, if it has one, and the word
# itself goes to a column of its own.
_WORDS = {
    "vendor_id": ("vendor_text", {1: ["CMT"], 2: ["VTS"]}),
    "rate_code": ("rate_text", {}),
    "payment_type": (
        "payment_text",
        {
            1: ["CREDIT", "CRE", "CRD"],
            2: ["CASH", "CAS", "CSH"],
            3: ["NO CHARGE", "NO", "NOC"],
            4: ["DISPUTE", "DIS"],
            5: ["UNK"],
        },
    ),
}
_IS_WORD = r"regexp_matches(value, '[^\d\s.,+-]')"
# Until then, store_and_forward could be 1 or 0.
_LAST_YEAR_OF_DIGITS = 2010
_YES_OR_NO = """CASE
    WHEN value::VARCHAR IN ('1', '1.0') THEN 'Y'
    WHEN value::VARCHAR IN ('0', '0.0') THEN 'N'
    ELSE value::VARCHAR
END"""
_CHARGE = re.compile(r".*_(fee|surcharge|tax|toll|amount)")
# The names that the load adds.
_DERIVED = {"color", "file_month", "is_outside_month", "is_negative_fare", "ends_before_start"}
# pandas left these in two files of 2010.
_ROW_NUMBERS = "index_level_0"

_GREEN_ONLY = ("lpep_pickup_datetime", "ehail_fee", "trip_type")


def trips(path: Path, scratch: Path, month: date) -> tables.Table:
    """A file's trips, typed."""
    table = _read(path, scratch)
    return table.typed(_columns(table, month), _SPELLING, others=False)


def zones(path: Path, scratch: Path) -> tables.Table:
    table = tables.read(path, scratch, expect=tables.names(_ZONES)).typed(_ZONES, others=False)
    if not table.rows:
        raise etl.EtlError("The zone lookup has a header and no zones.")
    return table


def require_trips_of(path: Path, scratch: Path, color: str, month: date) -> None:
    """Raise unless this is a trip file of that colour, with most of its pickups in that month."""
    table = _read(path, scratch)
    typed = table.typed(_necessary(month), _SPELLING, others=False)
    is_green = table.find(*_GREEN_ONLY) and not table.find("tpep_pickup_datetime")
    if (found := "green" if is_green else "yellow") != color:
        raise etl.EtlError(
            f"The file has the columns of {found} trips, not {color}. Load it with --color {found}."
        )
    if not table.rows:
        raise etl.EtlError("The file has a header and no trips.")
    with duck.connect(scratch) as db:
        # A range is much cheaper than a grouping, which only the message needs.
        first = duck.literal(month)
        [(inside,)] = db.execute(
            f"SELECT count(*) FROM ({typed.sql}) "
            f"WHERE pickup_at >= {first} AND pickup_at < {first} + INTERVAL 1 MONTH"
        ).fetchall()
        if 2 * inside > table.rows:
            return
        [(usual, count)] = db.execute(
            f"SELECT strftime(pickup_at, '%Y-%m'), count(*) FROM ({typed.sql}) "
            "GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 1"
        ).fetchall()
    if usual is None:
        advice = f"{count:,} have no pickup time that can be read."
    elif 2 * count > table.rows:
        advice = f"Most are from {usual}: load it with --month {usual}."
    else:
        advice = "Split it into one file for each month."
    raise etl.EtlError(
        f"{inside:,} of the file's {table.rows:,} trips are from {month:%Y-%m}. {advice}"
    )


def _read(path: Path, scratch: Path) -> tables.Table:
    return tables.read(path, scratch, expect=tables.names(_TRIPS))


def _necessary(month: date) -> dict[str, Column]:
    """The columns that make a trip file. The month tells whether 05/12 is in May or December."""
    in_month = f"date_trunc('month', value) = {duck.literal(month)}"
    return {
        name: replace(column, usually=in_month) if column.type == "TIMESTAMP" else column
        for name, column in _TRIPS.items()
        if column.required
    }


def _columns(table: tables.Table, month: date) -> dict[str, Column]:
    known = {**_TRIPS, **_OCCASIONAL}
    found = {name: table.find(name, *column.aliases) for name, column in known.items()}
    columns = {name: known[name] for name in known if name in _TRIPS or found[name]}

    columns |= _necessary(month)
    if month.year <= _LAST_YEAR_OF_DIGITS:
        columns["store_and_forward"] = replace(columns["store_and_forward"], sql=_YES_OR_NO)
    for name, (text_name, words) in _WORDS.items():
        if (given := found[name]) and _has_words(table, given):
            columns[name] = _optional("INTEGER", given, sql=_number_of(words))
            columns[text_name] = _optional("VARCHAR", given, sql=f"if({_IS_WORD}, value, NULL)")

    for given in table.columns:
        name = tables.snake_case(given) or "unnamed"
        if given not in found.values() and name != _ROW_NUMBERS:
            # TLC changes a column's type between months. Text and money hold every one of them.
            kind = _MONEY if _CHARGE.fullmatch(name) else "VARCHAR"
            is_taken = name in columns or name in _DERIVED
            columns[f"source_{name}" if is_taken else name] = _optional(kind, given)
    return columns


def _has_words(table: tables.Table, column: str) -> bool:
    if table.columns[column] != "VARCHAR":
        return False
    values = f"SELECT {duck.name(column)} AS value FROM ({table.sql})"
    with duck.connect(table.scratch) as db:
        return bool(db.execute(f"FROM ({values}) WHERE {_IS_WORD} LIMIT 1").fetchall())


def _number_of(words: dict[int, list[str]]) -> str:
    cases = "".join(
        f" WHEN upper(trim(value)) IN {duck.literal(spellings)} THEN '{number}'"
        for number, spellings in words.items()
    )
    return f"CASE WHEN NOT {_IS_WORD} THEN value{cases} END"
