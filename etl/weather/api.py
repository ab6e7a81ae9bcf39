"""A client for Open-Meteo's three endpoints: the geocoder, the forecast and the archive."""

import contextlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from typing import Any, TypeVar

import etl
from etl.sources.http import Progress, Reply
from etl.weather import free_limits
from etl.weather.places import Place
from etl.weather.replies import CURRENT_VARIABLES
from etl.weather.settings import WeatherSettings

T = TypeVar("T")

MAX_MATCHES = 100
# The default blends several weather models, and a change from one to the next looks like a trend.
MODEL = "era5"

_FREE_HOST = re.compile(r"^https://(?=(geocoding-|archive-)?api\.open-meteo\.com/)")


@dataclass(frozen=True)
class Query:
    # The name of the setting that holds the URL.
    setting: str
    url: str
    values: dict[str, str | int | float]
    # How many calls the free service counts it as.
    cost: float


def search(name: str) -> Query:
    return _query("geocoding_url", cost=1, name=name, count=MAX_MATCHES, language="en")


def current(place: Place) -> Query:
    return _query("forecast_url", cost=1, **_location(place), current=",".join(CURRENT_VARIABLES))


def archive(place: Place, start: date, end: date) -> Query:
    days = (end - start).days + 1
    return _query(
        "archive_url",
        # The service counts a daily variable as one call for every 140 days.
        cost=max(1.0, days / 140),
        **_location(place),
        start_date=start.isoformat(),
        end_date=end.isoformat(),
        daily="temperature_2m_max",
        models=MODEL,
    )


def _query(setting: str, cost: float, **values: str | int | float) -> Query:
    return Query(setting, getattr(WeatherSettings.load(), setting), values, cost)


def _location(place: Place) -> dict[str, str]:
    latitude, longitude = place.id.split(",")
    # Without a time zone, days would run from midnight to midnight in Greenwich.
    return {"latitude": latitude, "longitude": longitude, "timezone": "auto"}


def get(
    query: Query, read: Callable[[Any], T], progress: Progress | None = None
) -> tuple[bytes, T]:
    """Send the query. Return the body of the reply, and the result of `read` on its JSON.

    A task passes its `progress`, to show any wait for the rate limit. `etl doctor` passes none,
    and its requests are not counted, because it must write no file.
    """
    body, reply = _send(query, progress)
    try:
        return body, read(reply)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise etl.EtlError(
            f"The reply is not what Open-Meteo sends ({error!r}). Check weather.{query.setting}."
        ) from None


def _send(query: Query, progress: Progress | None) -> tuple[bytes, Any]:
    secret = WeatherSettings.load().api_key
    key = secret.get_secret_value().strip() if secret else ""
    url, values, limiter = query.url, query.values, None
    if key:
        url = paid_url(url)
        if query.setting == "geocoding_url":
            # Only the two weather hosts are known to take the key in a header.
            values = {**values, "apikey": key}
    elif progress:
        limiter = free_limits.limiter_for(query.cost, progress)

    def inspect(reply: Reply) -> None:
        if reply.status < 400:
            return
        reason = _error_reason(reply, key)
        if limiter:
            free_limits.handle_error(reason, limiter)
        if reply.status in (400, 401, 403) and reason:
            setting = "api_key" if key or reply.status != 400 else query.setting
            raise etl.EtlError(
                f"Open-Meteo refused the request: {reason[:300]} (Check weather.{setting}.)"
            )

    http = etl.Http(
        secrets={"X-Api-Key": key} if key else None,
        # Twenty years of history have been seen to take 8 s.
        timeout_seconds=120 if query.cost > 1 else 12,
        inspect=inspect,
        limiter=limiter,
    )
    with free_limits.one_at_a_time() if limiter else contextlib.nullcontext():
        return http.get(url, values, parse=lambda reply: (reply.body, json.loads(reply.body)))


def paid_url(url: str) -> str:
    """The same URL on Open-Meteo's host for customers. Any other host is left as it is."""
    return _FREE_HOST.sub("https://customer-", url)


def _error_reason(reply: Reply, key: str) -> str:
    """The reason that an error reply gives, if any, with the API key masked."""
    try:
        reason = str(json.loads(reply.body)["reason"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return ""
    return reason.replace(key, "***") if key else reason
