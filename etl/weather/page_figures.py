"""The Weather page's queries. Each covers all places, so choosing a city needs no new query."""

import calendar
from collections import Counter
from datetime import date
from pathlib import Path

import pandas as pd

from etl.dashboard import Frames, Tables
from etl.weather.report import LATEST_OBSERVATIONS


def read(tables: Tables) -> Frames:
    def whole(table: str, order: str) -> pd.DataFrame:
        return tables.query(table, f'SELECT * FROM {table} ORDER BY "{order}"')

    return {
        "places": whole("weather_places", "place_id"),
        "now": tables.query("weather_current", LATEST_OBSERVATIONS),
        "climate": whole("climate_monthly", "month_start"),
    }


def read_hot_days(tables: Tables, hot_day: float) -> Frames:
    years = tables.query("weather_daily", _sql("page_hot_days.sql"), hot_day=hot_day)
    if not years.empty:
        years["is_partial"] = years["days_with_data"] < years["year"].map(_days_in)
    return {"years": years}


def read_hottest_days(tables: Tables, year: int) -> Frames:
    first, last = date(year, 1, 1), date(year, 12, 31)
    days = tables.query("weather_daily", _sql("page_hottest_days.sql"), first=first, last=last)
    return {"days": days}


def names(places: pd.DataFrame) -> dict[str, str]:
    """The name of each `place_id`, sorted. Coordinates are added where two places share a name."""
    pairs = sorted((row["city"], row["place_id"]) for row in places.to_dict("records"))
    uses = Counter(city for city, _ in pairs)
    return {place: f"{city} @ {place}" if uses[city] > 1 else city for city, place in pairs}


def hottest_of_each(days: pd.DataFrame, name_of: dict[str, str], year: int) -> pd.DataFrame:
    """A row for every city, hottest first, with a `note` where the year's data is not whole."""

    def note(days_with_data: float) -> str:
        if pd.isna(days_with_data):
            return f"none for {year}"
        return f"only {days_with_data:.0f} days" if days_with_data < _days_in(year) else ""

    columns = ["place_id", "day", "temperature_max_c", "days_with_data"]
    rows = days.reindex(columns=columns).set_index("place_id").reindex(list(name_of))
    rows = rows.assign(city=list(name_of.values()), note=rows["days_with_data"].map(note))
    return rows.sort_values("temperature_max_c", ascending=False, kind="stable", ignore_index=True)


def _days_in(year: int) -> int:
    return 365 + calendar.isleap(year)


def _sql(name: str) -> str:
    return Path(__file__).with_name(name).read_text()
