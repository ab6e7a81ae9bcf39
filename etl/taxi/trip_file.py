"""Reads a month of trips into the columns of `taxi_trips`, whichever layout its file has."""

import re
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import etl
from etl import duck
from etl.sources import tables
from etl.stage import Check
from etl.taxi.columns import CODE_WORDS, MONEY, OCCASIONAL, TRIMMED, TRIPS, optional

# A spreadsheet writes dates as 12/1/20, and R and databases write a word for NULL.
_SPELLING = etl.Spelling(first_year=2000, nulls=("NA", "NULL", r"\N"), local_times=True)

# Without this check, a spreadsheet's row of totals would count as a trip, and double the takings.
_HAS_A_TIME = etl.satisfies("coalesce(pickup_at, dropoff_at) IS NOT NULL", "has a time")

_KNOWN = TRIPS | OCCASIONAL
_ADDED_BY_LOAD = {
    "color",
    "file_month",
    "is_outside_month",
    "is_negative_fare",
    "ends_before_start",
}
# The names under which pandas and R save row numbers. Two of TLC's files of 2010 have the first.
_ROW_NUMBERS = {"index_level_0", "column_1", "unnamed_0"}
_GREEN_ONLY = ("lpep_pickup_datetime", "ehail_fee", "trip_type")
_CHARGE = re.compile(r".*_(fee|surcharge|tax|toll|amount)")

# No word has a digit or a `#`: `#2` is a row that is commented out, and `#N/A` an Excel error.
_IS_WORD = r"regexp_full_match(value, '[\s.,+-]*[^\d#\s.,+-][^\d#]*')"
_DIGIT_AS_Y_OR_N = """CASE
    WHEN value::VARCHAR IN ('1', '1.0') THEN 'Y'
    WHEN value::VARCHAR IN ('0', '0.0') THEN 'N'
    ELSE value::VARCHAR
END"""


class TripFile:
    """A Parquet or CSV file that should hold the trips of `month`."""

    def __init__(self, path: Path, scratch: Path, month: date) -> None:
        self.path = path
        self.scratch = scratch
        self.month = month
        self.untyped = tables.read(path, scratch, expect=tables.names(TRIPS))

    @property
    def is_text(self) -> bool:
        """Whether its amounts are text, as in a CSV. A person may have edited such a file."""
        fare = self._name_in_file("fare_amount")
        return fare is not None and self.untyped.columns[fare] == "VARCHAR"

    @property
    def checks(self) -> list[Check]:
        return [_HAS_A_TIME.quarantine()] if self.is_text else []

    def trips(self) -> tables.FileRows:
        """Its rows, with the names and types of `taxi_trips`."""
        occasional = {name: OCCASIONAL[name] for name in OCCASIONAL if self._name_in_file(name)}
        columns = TRIPS | occasional | self._required_columns() | self._code_columns()
        columns["store_and_forward"] = self._store_and_forward()
        columns |= self._unknown_columns(taken={*columns, *_ADDED_BY_LOAD})
        return self.untyped.typed(columns, _SPELLING, others=False)

    def verify(self, color: str) -> None:
        """Raise unless it holds trips of this colour, most of them picked up in the month."""
        trips = self.untyped.typed(self._required_columns(), _SPELLING, others=False)
        is_green = self.untyped.find(*_GREEN_ONLY) and not self.untyped.find("tpep_pickup_datetime")
        found = "green" if is_green else "yellow"
        if found != color:
            raise etl.EtlError(
                f"The file has the columns of {found} trips, not {color}. "
                f"Load it with --color {found}."
            )
        if not trips.count:
            raise etl.EtlError("The file has a header and no trips.")
        first = duck.literal(self.month)
        [(inside,)] = self._query(f"""
            SELECT count(*) FROM ({trips.traced})
            WHERE pickup_at >= {first} AND pickup_at < {first} + INTERVAL 1 MONTH
        """)
        if inside <= trips.count / 2:
            raise etl.EtlError(
                f"{inside:,} of the file's {trips.count:,} trips are from {self.month:%Y-%m}. "
                + self._wrong_month_advice(trips)
            )

    def _wrong_month_advice(self, trips: tables.FileRows) -> str:
        [(commonest, count, fault)] = self._query(f"""
            SELECT
                strftime(pickup_at, '%Y-%m'),
                count(*),
                arg_min('In row ' || _row || ', ' || _fault, _row)
            FROM ({trips.traced})
            GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 1
        """)
        if commonest is None:
            advice = (
                f"{count:,} have no pickup time that can be read: write it as 2020-12-31 23:59."
            )
            return f"{advice} {fault}." if fault else advice
        if count > trips.count / 2:
            return f"Most are from {commonest}: load it with --month {commonest}."
        return "Split it into one file for each month."

    def _required_columns(self) -> dict[str, etl.Column]:
        """The columns that every trip file has: the two times, the fare and the total."""
        columns = {name: column for name, column in TRIPS.items() if column.required}
        # The file's month tells whether 05/12 is in May or in December.
        in_month = f"date_trunc('month', value) = {duck.literal(self.month)}"
        for name in ("pickup_at", "dropoff_at"):
            columns[name] = replace(columns[name], usually=in_month, sql=self._local_time(name))
        return columns

    def _local_time(self, name: str) -> str | None:
        """SQL for a Parquet time in the zone that it was saved with, which DuckDB moves to UTC."""
        given, types = self._name_in_file(name), self.untyped.columns
        if given is None or types[given] not in ("TIMESTAMP WITH TIME ZONE", "TIMESTAMPTZ_NS"):
            return None
        import pyarrow.parquet

        field = pyarrow.parquet.read_schema(self.path).field(list(types).index(given))
        zone = field.type.tz or "UTC"
        if zone.startswith(("+", "-")):
            return f"value::TIMESTAMP + {duck.literal(zone.removeprefix('+'))}::INTERVAL"
        return f"timezone({duck.literal(zone)}, value::TIMESTAMPTZ)"

    def _store_and_forward(self) -> etl.Column:
        column = TRIPS["store_and_forward"]
        if self.month.year <= 2010:
            return replace(column, sql=_DIGIT_AS_Y_OR_N)
        if self.is_text:
            # The spelling's words for NULL do not apply to a column of text.
            nulls = duck.literal(_SPELLING.nulls)
            return replace(column, sql=f"if({TRIMMED} IN {nulls}, NULL, {TRIMMED})")
        return column

    def _code_columns(self) -> dict[str, etl.Column]:
        """For each code that the file spells in words: a column of numbers, and one of words."""
        columns = {}
        for name, (text_name, words) in CODE_WORDS.items():
            given = self._name_in_file(name)
            if given and self._has_words(given):
                columns[name] = optional("INTEGER", given, sql=_word_as_number(words))
                columns[text_name] = optional("VARCHAR", given, sql=f"if({_IS_WORD}, value, NULL)")
        return columns

    def _has_words(self, column: str) -> bool:
        if self.untyped.columns[column] != "VARCHAR":
            return False
        pickup = self._name_in_file("pickup_at") or column
        nulls = _SPELLING.nulls if self.is_text else [""]
        # A row of totals or a repeated header has words too, but no digit in its pickup time.
        found = self._query(rf"""
            FROM (
                SELECT {duck.name(column)} AS value, {duck.name(pickup)} AS pickup
                FROM ({self.untyped.traced})
            )
            WHERE {_IS_WORD}
                AND value NOT IN {duck.literal(nulls)}
                AND regexp_matches(pickup::VARCHAR, '\d')
            LIMIT 1
        """)
        return bool(found)

    def _unknown_columns(self, taken: set[str]) -> dict[str, etl.Column]:
        """The file's other columns, as money or text, because TLC changes types between months."""
        known = {self._name_in_file(name) for name in _KNOWN}
        columns = {}
        for given in self.untyped.columns:
            name = tables.snake_case(given) or "unnamed"
            if given in known or name in _ROW_NUMBERS:
                continue
            kind = MONEY if _CHARGE.fullmatch(name) else "VARCHAR"
            while name in taken or name in columns:
                name = f"source_{name}"
            columns[name] = optional(kind, given)
        return columns

    def _name_in_file(self, name: str) -> str | None:
        return self.untyped.find(name, *_KNOWN[name].aliases)

    def _query(self, sql: str) -> list[tuple[Any, ...]]:
        with duck.connect(self.scratch, shared=True) as db:
            return db.execute(sql).fetchall()


def _word_as_number(words: dict[int, list[str]]) -> str:
    cases = "".join(
        f" WHEN upper(trim(value)) IN {duck.literal(spellings)} THEN '{number}'"
        for number, spellings in words.items()
    )
    return f"CASE WHEN NOT {_IS_WORD} THEN value{cases} END"
