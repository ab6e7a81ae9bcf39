"""One small request to each source, for `etl doctor`."""

from collections.abc import Callable
from datetime import date

from etl.weather import api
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
    _, matches = api.get(api.search(_PLACE.city), api.read_matches, None)
    return f"places that match {_PLACE.city}: {len(matches)}"


def _forecast() -> str:
    _, observed_at = api.get(api.current(_PLACE), api.read_observed_at, None)
    return f"observed at {observed_at:%F %R} UTC"


def _archive() -> str:
    query = api.archive(_PLACE, _DAY, _DAY)
    _, [maximum] = api.get(query, lambda reply: api.read_maxima(reply, _DAY, _DAY), None)
    return f"{_PLACE.city} reached {maximum} °C on {_DAY}"
