"""The small requests with which `etl doctor` tests each source."""

from collections.abc import Callable
from datetime import date

from etl.weather import api, replies
from etl.weather.climate import FetchClimate
from etl.weather.places import Place

_PLACE = Place("Bern", 46.94809, 7.44744)
_DAY = date(2020, 7, 1)


def probes() -> dict[str, Callable[[], str]]:
    return {
        "geocoding": _geocoding,
        "forecast": _forecast,
        "archive": _archive,
        "climate file": lambda: FetchClimate().probe(),
    }


def _geocoding() -> str:
    _, matches = api.get(api.search(_PLACE.city), replies.read_matches)
    return f"places that match {_PLACE.city}: {len(matches)}"


def _forecast() -> str:
    _, observed_at = api.get(api.current(_PLACE), replies.read_observed_at)
    return f"observed at {observed_at:%F %R} UTC"


def _archive() -> str:
    query = api.archive(_PLACE, _DAY, _DAY)
    _, [maximum] = api.get(query, lambda reply: replies.read_maxima(reply, _DAY, _DAY))
    return f"{_PLACE.city} reached {maximum} °C on {_DAY}"
