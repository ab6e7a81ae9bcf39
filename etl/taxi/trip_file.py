"""One set of columns for every layout of TLC's files since 2009."""

import re
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path

import etl
from etl import duck
from etl.sources import tables
from etl.sources.tables import Column, Spelling
from etl.stage import Check, not_null, satisfies, unique

# TLC publishes amounts as floats, so each is rounded to cents.
_MONEY = "DECIMAL(12,2)"
# A spreadsheet writes 12/1/20, and R and databases write a word for no value.
_NULLS = ("NA", "NULL", r"\N")
_TRIMMED = "nullif(trim(value::VARCHAR), '')"
_SPELLING = Spelling(first_year=2000, nulls=_NULLS, local_times=True)


def _optional(kind: str, *names: str, sql: str | None = None) -> Column:
    return Column(kind, list(names), required=False, sql=sql, round=True)


def _time(event: str) -> Column:
    prefixes = ("tpep_", "lpep_", "trip_", "")
    return Column("TIMESTAMP", [f"{prefix}{event}_datetime" for prefix in prefixes], round=True)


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
    "fare_amount": Column(_MONEY, ["Fare_Amt"], round=True),
    "extra": _optional(_MONEY, "surcharge"),
    "mta_tax": _optional(_MONEY),
    "tip_amount": _optional(_MONEY, "Tip_Amt"),
    "tolls_amount": _optional(_MONEY, "Tolls_Amt"),
    "improvement_surcharge": _optional(_MONEY),
    "congestion_surcharge": _optional(_MONEY),
    "total_amount": Column(_MONEY, ["Total_Amt"], round=True),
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
    "borough": Column("VARCHAR", sql=_TRIMMED),
    "zone": Column("VARCHAR", sql=_TRIMMED),
    "service_zone": _optional("VARCHAR", sql=_TRIMMED),
}
ZONE_CHECKS = [not_null("location_id"), unique("location_id")]
# A spreadsheet's row of totals would pass for a trip, and double the takings.
_NO_TOTAL_ROW = satisfies("coalesce(pickup_at, dropoff_at) IS NOT NULL", "has a time").quarantine()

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
# `#2` and `#N/A` are no codes, but a row that is commented out and a spreadsheet's error.
_IS_WORD = r"regexp_full_match(value, '[\s.,+-]*[^\d#\s.,+-][^\d#]*')"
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
# As pandas and R save them. pandas left the first in two files of 2010.
_ROW_NUMBERS = {"index_level_0", "column_1", "unnamed_0"}

_ZONED_TYPES = ("TIMESTAMP WITH TIME ZONE", "TIMESTAMPTZ_NS")
_GREEN_ONLY = ("lpep_pickup_datetime", "ehail_fee", "trip_type")


@dataclass(frozen=True)
class TripFile:
    """A file that is meant to hold the trips of one month."""

    path: Path
    scratch: Path
    month: date

    @cached_property
    def table(self) -> tables.FileRows:
        return tables.read(self.path, self.scratch, expect=tables.names(_TRIPS))

    @property
    def is_text(self) -> bool:
        """If so, a person may have edited it, and any value may turn out to have no type."""
        return self.table.columns.get(self.find("fare_amount") or "") == "VARCHAR"

    @property
    def checks(self) -> list[Check]:
        return [_NO_TOTAL_ROW] if self.is_text else []

    def find(self, name: str) -> str | None:
        return self.table.find(name, *{**_TRIPS, **_OCCASIONAL}[name].aliases)

    def trips(self) -> tables.FileRows:
        return self.table.typed(_columns(self), _SPELLING, others=False)


def zones(path: Path, scratch: Path) -> tables.FileRows:
    table = tables.read(path, scratch, expect=tables.names(_ZONES)).typed(_ZONES, others=False)
    if not table.count:
        raise etl.EtlError("The zone lookup has a header and no zones.")
    return table


def require_trips_of(file: TripFile, color: str) -> None:
    """Raise unless this is a trip file of that colour, with most of its pickups in that month."""
    table, month = file.table, file.month
    typed = table.typed(_necessary(file), _SPELLING, others=False)
    is_green = table.find(*_GREEN_ONLY) and not table.find("tpep_pickup_datetime")
    if (found := "green" if is_green else "yellow") != color:
        raise etl.EtlError(
            f"The file has the columns of {found} trips, not {color}. Load it with --color {found}."
        )
    if not table.count:
        raise etl.EtlError("The file has a header and no trips.")
    with duck.connect(file.scratch, shared=True) as db:
        # A range is much cheaper than a grouping, which only the message needs.
        first = duck.literal(month)
        [(inside,)] = db.execute(
            f"SELECT count(*) FROM ({typed.traced}) "
            f"WHERE pickup_at >= {first} AND pickup_at < {first} + INTERVAL 1 MONTH"
        ).fetchall()
        if 2 * inside > table.count:
            return
        [(usual, count, fault)] = db.execute(
            "SELECT strftime(pickup_at, '%Y-%m'), count(*), "
            f"arg_min('In row ' || _row || ', ' || _fault, _row) FROM ({typed.traced}) "
            "GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 1"
        ).fetchall()
    if usual is None:
        advice = f"{count:,} have no pickup time that can be read: write it as 2020-12-31 23:59."
        advice += f" {fault}." if fault else ""
    elif 2 * count > table.count:
        advice = f"Most are from {usual}: load it with --month {usual}."
    else:
        advice = "Split it into one file for each month."
    raise etl.EtlError(
        f"{inside:,} of the file's {table.count:,} trips are from {month:%Y-%m}. {advice}"
    )


def _necessary(file: TripFile) -> dict[str, Column]:
    """The columns that make a trip file. The month tells whether 05/12 is in May or December."""
    in_month = f"date_trunc('month', value) = {duck.literal(file.month)}"
    columns = {name: column for name, column in _TRIPS.items() if column.required}
    for name in ("pickup_at", "dropoff_at"):
        columns[name] = replace(columns[name], usually=in_month, sql=_wall_clock(file, name))
    return columns


def _wall_clock(file: TripFile, name: str) -> str | None:
    """SQL for a Parquet time in the zone that it was saved in. DuckDB would read it as UTC."""
    given = file.find(name)
    if given is None or file.table.columns[given] not in _ZONED_TYPES:
        return None
    import pyarrow.parquet

    place = list(file.table.columns).index(given)
    zone = pyarrow.parquet.read_schema(file.path).field(place).type.tz or "UTC"
    if zone.startswith(("+", "-")):
        return f"value::TIMESTAMP + {duck.literal(zone.removeprefix('+'))}::INTERVAL"
    return f"timezone({duck.literal(zone)}, value::TIMESTAMPTZ)"


def _columns(file: TripFile) -> dict[str, Column]:
    table, known = file.table, {**_TRIPS, **_OCCASIONAL}
    found = {name: file.find(name) for name in known}
    columns = {name: known[name] for name in known if name in _TRIPS or found[name]}

    columns |= _necessary(file)
    if file.month.year <= _LAST_YEAR_OF_DIGITS:
        columns["store_and_forward"] = replace(columns["store_and_forward"], sql=_YES_OR_NO)
    elif file.is_text:
        flag = f"if({_TRIMMED} IN {duck.literal(_NULLS)}, NULL, {_TRIMMED})"
        columns["store_and_forward"] = replace(columns["store_and_forward"], sql=flag)
    for name, (text_name, words) in _WORDS.items():
        if (given := found[name]) and _has_words(file, given):
            columns[name] = _optional("INTEGER", given, sql=_number_of(words))
            columns[text_name] = _optional("VARCHAR", given, sql=f"if({_IS_WORD}, value, NULL)")

    for given in table.columns:
        name = tables.snake_case(given) or "unnamed"
        if given not in found.values() and name not in _ROW_NUMBERS:
            # TLC changes a column's type between months. Text and money hold every one of them.
            kind = _MONEY if _CHARGE.fullmatch(name) else "VARCHAR"
            is_taken = name in columns or name in _DERIVED
            columns[f"source_{name}" if is_taken else name] = _optional(kind, given)
    return columns


def _has_words(file: TripFile, column: str) -> bool:
    """A row of totals or a repeated header has words too, but no pickup time."""
    if file.table.columns[column] != "VARCHAR":
        return False
    pickup = duck.name(file.find("pickup_at") or column)
    with duck.connect(file.scratch, shared=True) as db:
        found = db.execute(rf"""
            FROM (SELECT {duck.name(column)} AS value, {pickup} AS pickup FROM ({file.table.traced}))
            WHERE {_IS_WORD} AND value NOT IN {duck.literal(_NULLS if file.is_text else [""])}
                AND regexp_matches(pickup::VARCHAR, '\d')
            LIMIT 1
        """)
        return bool(found.fetchall())


def _number_of(words: dict[int, list[str]]) -> str:
    cases = "".join(
        f" WHEN upper(trim(value)) IN {duck.literal(spellings)} THEN '{number}'"
        for number, spellings in words.items()
    )
    return f"CASE WHEN NOT {_IS_WORD} THEN value{cases} END"
