"""Invented weather and climate data, and a local stand-in for Open-Meteo that serves them."""

import contextlib
import functools
import math
import random
import unicodedata
from collections.abc import Iterator, Mapping
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from etl.demo import Request, Response, serving
from etl.weather import WeatherReport

ORDER = 5

# Real places with rough coordinates, so that the map makes sense. Their weather is made up.
_COLUMNS = ("name", "latitude", "longitude", "admin1", "country", "country_code", "timezone")
PLACES = [
    dict(zip(_COLUMNS, row, strict=True))
    for row in [
        ("Bern", 46.95, 7.45, "Canton of Bern", "Switzerland", "CH", "Europe/Zurich"),
        ("Basel", 47.56, 7.59, "Basel-City", "Switzerland", "CH", "Europe/Zurich"),
        ("Zurich", 47.37, 8.54, "Canton of Zurich", "Switzerland", "CH", "Europe/Zurich"),
        ("Geneva", 46.2, 6.15, "Geneva", "Switzerland", "CH", "Europe/Zurich"),
        ("Lugano", 46.0, 8.95, "Ticino", "Switzerland", "CH", "Europe/Zurich"),
        ("Paris", 48.86, 2.35, "Île-de-France", "France", "FR", "Europe/Paris"),
        ("Paris", 33.66, -95.56, "Texas", "United States", "US", "America/Chicago"),
    ]
]
_LAG = timedelta(days=5)


@contextlib.contextmanager
def serve(folder: Path) -> Iterator[dict[str, object]]:
    with serving(open_meteo, folder) as url:
        # These limits are the free service's, and would only make the demo wait.
        limits = {f"calls_per_{period}": 1_000_000 for period in ("minute", "hour", "day")}
        yield {**settings(url), **limits}


def settings(url: str) -> dict[str, str]:
    return {
        "geocoding_url": f"{url}/v1/search",
        "forecast_url": f"{url}/v1/forecast",
        "archive_url": f"{url}/v1/archive",
        "climate_source": f"{url}/climate.csv",
    }


def results() -> str:
    return WeatherReport().output()["text"].read_text()


def open_meteo(request: Request) -> Response:
    if request.path == "/climate.csv":
        return Response(climate_csv().encode())
    endpoints = {"/v1/search": _search, "/v1/forecast": _forecast, "/v1/archive": _archive}
    if request.path not in endpoints:
        return refusal("Not Found", 404)
    try:
        reply = endpoints[request.path](request.query)
    except (KeyError, ValueError) as error:
        return refusal(f"Bad parameter: {error}")
    return Response.json({**reply, "generationtime_ms": random.random()})


def refusal(reason: str, status: int = 400) -> Response:
    return Response.json({"error": True, "reason": reason}, status)


def _search(query: Mapping[str, str]) -> dict[str, Any]:
    name = unicodedata.normalize("NFKD", query["name"]).encode("ascii", "ignore").decode().lower()
    found = [p for p in PLACES if len(name) > 2 and str(p["name"]).lower().startswith(name)]
    return {"results": found[: int(query.get("count", 10))]} if found else {}


def _forecast(query: Mapping[str, str]) -> dict[str, Any]:
    latitude, longitude, metadata = _location(query)
    now = datetime.now(UTC) + timedelta(seconds=metadata["utc_offset_seconds"])
    now = now.replace(minute=now.minute // 15 * 15)
    rng = random.Random(f"{latitude} {longitude} {now:%F %H}")
    night = 4 - 4 * math.cos((now.hour + now.minute / 60 - 15) / 24 * math.tau)
    values = {
        "temperature_2m": (
            round(_maxima(latitude, longitude, now.year)[f"{now:%F}"] - night, 1),
            "°C",
        ),
        "wind_speed_10m": (round(rng.gammavariate(3, 3.5), 1), "km/h"),
        "wind_direction_10m": (round(rng.gauss(240, 60)) % 360, "°"),
        "weather_code": (rng.choice([0, 1, 2, 2, 3, 3, 45, 61]), "wmo code"),
    }
    asked = {name: values[name] for name in query["current"].split(",")}
    return metadata | {
        "current_units": {name: unit for name, (_, unit) in asked.items()},
        "current": {"time": f"{now:%FT%R}", "interval": 900}
        | {name: value for name, (value, _) in asked.items()},
    }


def _archive(query: Mapping[str, str]) -> dict[str, Any]:
    latitude, longitude, metadata = _location(query)
    start, end = date.fromisoformat(query["start_date"]), date.fromisoformat(query["end_date"])
    today = datetime.now(UTC).date()
    if not date(1940, 1, 1) <= start <= end <= today:
        raise ValueError(f"dates are out of allowed range from 1940-01-01 to {today}")
    first, last, known = str(start), str(end), str(today - _LAG)
    days = {
        day: maximum if day <= known else None
        for year in range(start.year, end.year + 1)
        for day, maximum in _maxima(latitude, longitude, year).items()
        if first <= day <= last
    }
    return metadata | {
        "daily_units": {"time": "iso8601", query["daily"]: "°C"},
        "daily": {"time": list(days), query["daily"]: list(days.values())},
    }


def _location(query: Mapping[str, str]) -> tuple[float, float, dict[str, Any]]:
    """The point asked for, and the reply's metadata, which has the nearest grid point instead."""
    latitude, longitude = float(query["latitude"]), float(query["longitude"])
    zones = (
        p["timezone"] for p in PLACES if (p["latitude"], p["longitude"]) == (latitude, longitude)
    )
    zone = str(next(zones, "GMT")) if query.get("timezone") == "auto" else "GMT"
    offset = datetime.now(ZoneInfo(zone)).utcoffset() or timedelta()
    metadata = {
        "latitude": round(latitude * 4) / 4,
        "longitude": round(longitude * 4) / 4,
        "timezone": zone,
        "utc_offset_seconds": int(offset.total_seconds()),
    }
    return latitude, longitude, metadata


@functools.lru_cache(maxsize=1024)
def _maxima(latitude: float, longitude: float, year: int) -> dict[str, float]:
    """A year's daily maxima, with seasons, slow warming, and warm or cold spells."""
    # All places share their spells, as neighbours do.
    shared, local = random.Random(year), random.Random(f"{latitude} {longitude} {year}")
    mean = 37.8 - abs(latitude) / 2 + max(year - 1975, 0) * 0.06 + local.gauss(0, 0.4)
    swing, spell, maxima = latitude / 4.6, 0.0, {}
    new_year = date(year, 1, 1)
    for number in range((date(year + 1, 1, 1) - new_year).days):
        spell = 0.7 * spell + shared.uniform(-4, 4) + local.uniform(-1, 1)
        season = swing * math.cos((number - 200) / 365 * math.tau)
        maxima[str(new_year + timedelta(number))] = round(mean + season + spell, 1)
    return maxima


def climate_csv() -> str:
    rng = random.Random(1850)
    lines = ["dt,LandAverageTemperature,LandAverageTemperatureUncertainty"]
    for year in range(1850, 2016):
        uncertainty = 0.08 + ((2015 - year) / 165) ** 2
        mean = 8.1 + 1.6 * ((year - 1850) / 165) ** 2.6 + rng.gauss(0, 0.15)
        for month in range(1, 13):
            value = mean - 6 * math.cos((month - 1) / 12 * math.tau) + rng.gauss(0, uncertainty / 2)
            lines.append(f"{year}-{month:02}-01,{value:.3f},{uncertainty:.3f}")
    return "\r\n".join(lines) + "\r\n"
