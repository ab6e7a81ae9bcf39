"""Where and when the Taxi and Limousine Commission publishes its files."""

import contextlib
from collections.abc import Callable, Iterator
from datetime import date

import etl
from etl.sources.http import Refused, Reply, without_secrets
from etl.taxi.settings import TaxiSettings

FIRST_MONTH = {"yellow": date(2009, 1, 1), "green": date(2014, 1, 1)}
# A month appears about two months after its end, and has been later.
_LONGEST_DELAY_MONTHS = 6
# The host answers 403 for a file that it does not have, as it does to a client that it blocks.
_NOT_FOUND = (403, 404)
_ADVICE = "Check the taxi.url setting, and that this network is not blocked."


def months(start: date, end: date) -> list[date]:
    """The first day of each month from `start` to `end`, both included."""
    if end < start:
        raise etl.EtlError(
            f"The end, {end:%Y-%m}, is before the start, {start:%Y-%m}. "
            "Give a later --end, or change the setting taxi.end."
        )
    first = min(FIRST_MONTH.values())
    if start < first:
        raise etl.EtlError(f"TLC's trips start in {first:%Y-%m}. Choose a later --start.")
    if end > etl.started().date():
        raise etl.EtlError(
            f"{end:%Y-%m} is not published yet. CatchUpTrips reports up to the newest month."
        )
    return [_add_months(start, n) for n in range(_months_between(start, end) + 1)]


def _add_months(month: date, by: int) -> date:
    year, index = divmod(month.year * 12 + month.month - 1 + by, 12)
    return date(year, index + 1, 1)


def _months_between(start: date, end: date) -> int:
    return (end.year - start.year) * 12 + end.month - start.month


def trips_url(color: str, month: date) -> str:
    return f"{TaxiSettings.load().url}/trip-data/{color}_tripdata_{month:%Y-%m}.parquet"


def zones_url() -> str:
    return f"{TaxiSettings.load().url}/misc/taxi_zone_lookup.csv"


@contextlib.contextmanager
def explain_missing(color: str, month: date, *, is_stored: bool) -> Iterator[None]:
    """Wrap a month's download, so that its error says why the host does not have the file."""
    first = FIRST_MONTH[color]
    if month < first:
        raise etl.EtlError(f"TLC's {color} trips start in {first:%Y-%m}, after {month:%Y-%m}.")
    not_yet = etl.EtlError(
        f"The {color} trips of {month:%Y-%m} are not published yet. "
        "TLC adds a month about two months after its end."
    )
    age = _months_between(month, etl.started())
    if age < 0:
        raise not_yet
    try:
        yield
    except Refused as error:
        if error.reply.status not in _NOT_FOUND:
            raise
        if age <= _LONGEST_DELAY_MONTHS and not is_stored:
            raise not_yet from None
        raise etl.EtlError(
            f"{error.reply.url} answered {error.reply.status}, though TLC should have this month. "
            f"{_ADVICE} With a copy of the file, use LoadTrips --source FILE."
        ) from None


def newest_month(color: str) -> date:
    """The newest published month, found by trying each recent month, newest first."""
    for age in range(1, _LONGEST_DELAY_MONTHS + 2):
        month = _add_months(etl.started(), -age)
        try:
            reply = etl.Http().peek(trips_url(color, month))
        except Refused as error:
            if error.reply.status in _NOT_FOUND:
                continue
            raise
        if not reply.body.startswith(b"PAR1"):
            raise etl.EtlError(f"{reply.url} is not a Parquet file. {_ADVICE}")
        return month
    host = without_secrets(TaxiSettings.load().url)
    raise etl.EtlError(f"{host} has no {color} trips of {month:%Y-%m} or later. {_ADVICE}")


def probes() -> dict[str, Callable[[], str]]:
    """The small requests with which `etl doctor` tests the host."""

    def trips() -> str:
        color = TaxiSettings.load().color
        return f"{color} trips up to {newest_month(color):%Y-%m}"

    return {"TLC trip records": trips, "TLC zone lookup": _probe_zones}


def _probe_zones() -> str:
    def count(reply: Reply) -> str:
        header, *zones = reply.body.strip().lower().splitlines() or [b""]
        if b"locationid" not in header or b"borough" not in header:
            raise etl.EtlError(f"{reply.url} is not the zone lookup. {_ADVICE}")
        return f"{len(zones)} zones"

    return etl.Http().get(zones_url(), parse=count)
