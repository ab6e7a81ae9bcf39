"""Parses Open-Meteo's replies. Each function raises if a reply does not have the expected form."""

from datetime import date, datetime, timedelta
from typing import Any

from etl.weather.places import Match, Place

_CURRENT_UNITS = {"temperature_2m": "°C", "wind_speed_10m": "km/h", "wind_direction_10m": "°"}
CURRENT_VARIABLES = [*_CURRENT_UNITS, "weather_code"]


def read_matches(reply: Any) -> list[Match]:
    """The geocoder's matches, best first."""
    # A search that finds nothing has no `results`, only its timing.
    if not reply.keys() & {"results", "generationtime_ms"}:
        raise KeyError("results")
    return [
        Match(
            # The geocoder omits a latitude or longitude of zero.
            Place.at(row["name"], row.get("latitude", 0), row.get("longitude", 0)),
            row.get("country_code", ""),
            row.get("country", ""),
            tuple(row[level] for level in ("admin1", "admin2", "admin3") if level in row),
        )
        for row in reply.get("results", [])
    ]


def read_observed_at(reply: Any) -> datetime:
    """When the current weather was observed, in UTC."""
    _require_units(reply["current_units"], _CURRENT_UNITS)
    _require_numbers([reply["current"][name] for name in CURRENT_VARIABLES])
    local = datetime.fromisoformat(reply["current"]["time"])
    return local - timedelta(seconds=reply["utc_offset_seconds"])


def read_maxima(reply: Any, start: date, end: date) -> list[float | None]:
    """The maximum temperature of each day from `start` to `end`, or None if it has no data."""
    _require_units(reply["daily_units"], {"temperature_2m_max": "°C"})
    days, maxima = reply["daily"]["time"], reply["daily"]["temperature_2m_max"]
    asked = [(start + timedelta(days=n)).isoformat() for n in range((end - start).days + 1)]
    if days != asked or len(maxima) != len(asked):
        raise ValueError(f"it does not hold each day from {start} to {end}")
    _require_numbers(maxima)
    return list(maxima)


def _require_units(found: Any, wanted: dict[str, str]) -> None:
    for name, unit in wanted.items():
        if found[name] != unit:
            raise ValueError(f"{name} is in {found[name]}, not {unit}")


def _require_numbers(values: list[Any]) -> None:
    if not set(map(type, values)) <= {int, float, type(None)}:
        raise ValueError("a value is not a number")
