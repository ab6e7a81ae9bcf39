"""Open-Meteo's three endpoints, and what their replies mean."""

import contextlib
import json
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Any, TypeVar

import etl
from etl.sources.http import Progress, Reply
from etl.sources.rate_limit import Limit, LimitReached, RateLimiter
from etl.weather.places import Match, Place
from etl.weather.settings import WeatherSettings

T = TypeVar("T")

MOST_MATCHES = 100
# The default blends several models, whose joins would show as trends.
MODEL = "era5"
SECONDS = {"minute": 60.0, "hour": 3600.0, "day": 86400.0}

_REFUSED = "Open-Meteo refused"
_CURRENT_UNITS = {"temperature_2m": "°C", "wind_speed_10m": "km/h", "wind_direction_10m": "°"}
_FREE_HOST = re.compile(r"^https://(?=(geocoding-|archive-)?api\.open-meteo\.com/)")


@dataclass(frozen=True)
class Query:
    # The setting that holds the URL.
    setting: str
    url: str
    values: dict[str, str | int | float]
    cost: float


def _query(setting: str, cost: float, **values: str | int | float) -> Query:
    return Query(setting, getattr(WeatherSettings.load(), setting), values, cost)


def search(name: str) -> Query:
    return _query("geocoding_url", 1, name=name, count=MOST_MATCHES, language="en")


def current(place: Place) -> Query:
    variables = ",".join([*_CURRENT_UNITS, "weather_code"])
    return _query("forecast_url", 1, **_where(place), current=variables)


def archive(place: Place, start: date, end: date) -> Query:
    days = {"start_date": start.isoformat(), "end_date": end.isoformat()}
    # The service counts a daily variable as one call for every 140 days.
    cost = max(1.0, ((end - start).days + 1) / 140)
    return _query(
        "archive_url", cost, **_where(place), **days, daily="temperature_2m_max", models=MODEL
    )


def _where(place: Place) -> dict[str, str]:
    latitude, longitude = place.id.split(",")
    # Without a zone, days would run from midnight to midnight in Greenwich.
    return {"latitude": latitude, "longitude": longitude, "timezone": "auto"}


def get(query: Query, read: Callable[[Any], T], progress: Progress | None) -> tuple[bytes, T]:
    """The reply as received, and what `read` makes of it. A probe has no `progress`."""
    secret = WeatherSettings.load().api_key
    key = secret.get_secret_value().strip() if secret else ""
    limiter = _free_limiter(query.cost, progress) if progress and not key else None
    url, values = query.url, query.values
    if key:
        url = paid(url)
        # Only the weather hosts are known to take the key in a header.
        values = values | {"apikey": key} if query.setting == "geocoding_url" else values

    def inspect(reply: Reply) -> None:
        reason = _reason(reply).replace(key or "\0", "***")
        if reply.status >= 400 and limiter:
            _heed(reason, limiter)
        if reply.status in (400, 401, 403) and reason:
            check = "weather.api_key" if key or reply.status > 400 else f"weather.{query.setting}"
            raise etl.EtlError(f"Open-Meteo refused the request: {reason[:300]} (Check {check}.)")

    http = etl.Http(
        secrets={"X-Api-Key": key} if key else None,
        # Twenty years have been seen to take 8 s.
        timeout_seconds=120 if query.cost > 1 else 12,
        inspect=inspect,
        limiter=limiter,
    )
    with _free_turn() if limiter else contextlib.nullcontext():
        body, reply = http.get(url, values, parse=lambda r: (r.body, json.loads(r.body)))
    try:
        return body, read(reply)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise etl.EtlError(
            f"The reply is not what Open-Meteo sends ({error!r}). Check weather.{query.setting}."
        ) from None


def _free_limiter(cost: float, progress: Progress) -> RateLimiter:
    settings = WeatherSettings.load()
    limits = [
        Limit(settings.calls_per_day, SECONDS["day"], is_quota=True),
        Limit(settings.calls_per_hour, SECONDS["hour"], is_quota=True),
        Limit(settings.calls_per_minute, SECONDS["minute"]),
    ]
    return RateLimiter("Open-Meteo", limits, cost=cost, progress=progress)


@contextlib.contextmanager
def _free_turn() -> Iterator[None]:
    """The free service runs one request at a time for each address."""
    with etl.disk.lock("Open-Meteo"):
        if refusal := etl.faults.recall(_REFUSED):
            raise etl.EtlError(refusal[0])
        try:
            yield
        except LimitReached as reached:
            is_daily = reached.limit and reached.limit.seconds == SECONDS["day"]
            raise etl.EtlError(_used_up("day" if is_daily else "hour")) from None


def _heed(reason: str, limiter: RateLimiter) -> None:
    """Act on an error reply. Others at this address use the same limits, unseen from here."""
    limiter.settle(cost=1)
    if reason.startswith("Minutely"):
        limiter.pause(SECONDS["minute"] * 1.05 - time.time() % SECONDS["minute"])
    elif period := {"Hourly": "hour", "Daily": "day"}.get(reason.partition(" ")[0]):
        etl.faults.record(_REFUSED, [message := _used_up(period)])
        raise etl.EtlError(message)


def _used_up(period: str) -> str:
    renewed = datetime.fromtimestamp(Limit(1, SECONDS[period]).renewal(), UTC)
    return (
        f"Open-Meteo's free calls for this {period} are used up. What was fetched is kept: "
        f"run again after {renewed:%H:%M} UTC, or set weather.api_key."
    )


def paid(url: str) -> str:
    """Open-Meteo takes keys at hosts of their own."""
    return _FREE_HOST.sub("https://customer-", url)


def _reason(reply: Reply) -> str:
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        if reply.status >= 400:
            return str(json.loads(reply.body)["reason"])
    return ""


def read_matches(reply: Any) -> list[Match]:
    """Best first. No match is a success that holds nothing but its timing."""
    if not reply.keys() & {"results", "generationtime_ms"}:
        raise KeyError("results")
    return [
        Match(
            # The geocoder leaves out every zero, also that of the equator or of Greenwich.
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
    _require_numbers([reply["current"][name] for name in (*_CURRENT_UNITS, "weather_code")])
    local = datetime.fromisoformat(reply["current"]["time"])
    return local - timedelta(seconds=reply["utc_offset_seconds"])


def read_maxima(reply: Any, start: date, end: date) -> list[float | None]:
    """One for each day asked for. None where there is no data."""
    _require_units(reply["daily_units"], {"temperature_2m_max": "°C"})
    days, maxima = reply["daily"]["time"], reply["daily"]["temperature_2m_max"]
    asked = [date.fromordinal(n).isoformat() for n in range(start.toordinal(), end.toordinal() + 1)]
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
