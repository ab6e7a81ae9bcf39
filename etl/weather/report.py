"""Builds the report's content from the weather tables, and formats it as text."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import etl
from etl.weather.places import Place

Row = dict[str, Any]

CREDIT = """\
Weather data by Open-Meteo.com (https://open-meteo.com/), CC BY 4.0; places from GeoNames.
Global temperatures by Berkeley Earth, CC BY-NC-SA 4.0."""
_COMPASS = ["N", "NE", "E", "SE", "S", "SW", "W", "NW"]

LATEST_OBSERVATIONS = """
SELECT c.* FROM weather_current c
JOIN (SELECT place_id, max(observed_at) AS newest FROM weather_current GROUP BY place_id) n
ON n.place_id = c.place_id AND n.newest = c.observed_at"""
_HOT_DAYS = 'SELECT * FROM weather_hot_days WHERE threshold_c = $value ORDER BY "year"'
_HOTTEST = 'SELECT * FROM weather_hottest_day WHERE "year" = $value'


def compose(
    warehouse: etl.Warehouse,
    places: Sequence[tuple[Place, str]],
    *,
    hot_day: float,
    birth_year: int,
    failures: Sequence[str],
) -> dict[str, Any]:
    """The report's content. A place whose update failed is shown with the rows that it had."""
    now = _by_place(warehouse, "weather_current", LATEST_OBSERVATIONS)
    years = _by_place(warehouse, "weather_hot_days", _HOT_DAYS, value=hot_day)
    hottest = _by_place(warehouse, "weather_hottest_day", _HOTTEST, value=birth_year)
    failures = list(dict.fromkeys(failures))
    if not any(now[place.id] or years[place.id] for place, _ in places):
        raise etl.EtlError("\n  ".join(["No city could be loaded:", *failures]))
    cities = [
        {
            "city": place.city,
            "area": area,
            "latitude": place.latitude,
            "longitude": place.longitude,
            "current": next(iter(now[place.id]), None),
            "hottest_day": next(iter(hottest[place.id]), None),
            "note": _birth_year_note(birth_year, years[place.id]),
            "years": years[place.id],
        }
        for place, area in places
    ]
    for note in dict.fromkeys(city["note"] for city in cities if city["note"]):
        etl.log.warning("%s", note)
    return {
        "hot_day_c": hot_day,
        "birth_year": birth_year,
        "cities": cities,
        "failures": failures,
    }


def _by_place(
    warehouse: etl.Warehouse, table: str, query: str, **values: object
) -> dict[str, list[Row]]:
    """The query's rows by `place_id`. There are none if the table has not been created yet."""
    found: dict[str, list[Row]] = defaultdict(list)
    if not warehouse.columns(table):
        return found
    for row in warehouse.query(query, values).to_pylist():
        del row["city"]
        found[row.pop("place_id")].append(row)
    return found


def _birth_year_note(birth_year: int, years: list[Row]) -> str | None:
    """Say why the birth year has no hottest day, if it has none."""
    known = [row["year"] for row in years if row["days_with_data"]]
    if not years or birth_year in known:
        return None
    if birth_year < years[0]["year"]:
        remedy = (
            "Set weather.history_start earlier" if birth_year >= 1940 else "ERA5 starts in 1940"
        )
        return f"{birth_year} is outside the history, which starts in {years[0]['year']}. {remedy}."
    if birth_year > years[-1]["year"]:
        return f"{birth_year} is outside the history, which ends in {years[-1]['year']}."
    return f"The history has no data for {birth_year}."


def as_text(content: dict[str, Any]) -> str:
    lines = []
    hot, born = f"Days ≥ {content['hot_day_c']:g} °C", f"Hottest in {content['birth_year']}"
    for city in content["cities"]:
        area = f" in {city['area']}" if city["area"] else ""
        lines.append(f"{city['city']}{area} ({city['latitude']}, {city['longitude']})")
        facts = [("Latest", _current(city["current"])), (hot, _recent_hot_days(city["years"]))]
        if trend := _hot_day_trend(city["years"]):
            facts.append(("", trend))
        facts.append((born, _hottest(city["hottest_day"]) or city["note"] or "not loaded"))
        lines += [f"  {label:<17} {text}" for label, text in facts] + [""]
    if content["failures"]:
        lines += ["Not up to date:", *(f"  {failure}" for failure in content["failures"]), ""]
    return "\n".join(lines)


def compass(degrees: float) -> str:
    return _COMPASS[int(degrees / 45 + 0.5) % 8]


def _current(row: Row | None) -> str:
    if row is None:
        return "not loaded"
    temperature, speed = row["temperature_c"], row["wind_speed_kmh"]
    text = "no temperature" if temperature is None else f"{temperature:.1f} °C"
    if speed is not None:
        text += f", wind {speed:.0f} km/h"
        if row["wind_direction_degrees"] is not None:
            text += f" from {compass(row['wind_direction_degrees'])}"
    return f"{text}, at {row['local_time']:%F %R} local time"


def _recent_hot_days(years: list[Row]) -> str:
    known = [row for row in years if row["days_with_data"]]
    if not known:
        return "no data" if years else "not loaded"
    return ", ".join(
        f"{row['hot_days']} in {row['year']}{_partial_note(row)}" for row in known[-2:]
    )


def _hot_day_trend(years: list[Row]) -> str | None:
    """The mean of the first ten whole years and of the last ten, if there are twenty."""
    whole = [row for row in years if not row["is_partial"]]
    if len(whole) < 20:
        return None
    means = []
    for ten in (whole[:10], whole[-10:]):
        mean = fmean(row["hot_days"] for row in ten)
        means.append(f"{mean:.1f} a year in {ten[0]['year']}-{ten[-1]['year']}")
    return ", ".join(means)


def _hottest(row: Row | None) -> str | None:
    return f"{row['temperature_max_c']:.1f} °C on {row['day']}{_partial_note(row)}" if row else None


def _partial_note(row: Row) -> str:
    return f" (partial: {row['days_with_data']} days with data)" if row["is_partial"] else ""
