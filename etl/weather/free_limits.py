"""Keeps requests within the rate limits of Open-Meteo's free service."""

import contextlib
import time
from collections.abc import Iterator
from datetime import UTC, datetime

import etl
from etl.sources.http import Progress
from etl.sources.rate_limit import Limit, LimitReached, RateLimiter
from etl.weather.settings import WeatherSettings

SECONDS = {"minute": 60.0, "hour": 3600.0, "day": 86400.0}

# The key under which a refusal is remembered for the rest of the run.
_REFUSED = "Open-Meteo refused"


def limiter_for(cost: float, progress: Progress) -> RateLimiter:
    """A limiter for a request that counts as `cost` calls. It waits only for the minute's limit."""
    settings = WeatherSettings.load()
    limits = [
        Limit(settings.calls_per_day, SECONDS["day"], is_quota=True),
        Limit(settings.calls_per_hour, SECONDS["hour"], is_quota=True),
        Limit(settings.calls_per_minute, SECONDS["minute"]),
    ]
    return RateLimiter("Open-Meteo", limits, cost=cost, progress=progress)


@contextlib.contextmanager
def one_at_a_time() -> Iterator[None]:
    """Hold a lock during a request, because the service allows one at a time for each IP address.

    Raises if the calls for this hour or day are used up.
    """
    with etl.disk.lock("Open-Meteo"):
        if refusal := etl.faults.recall(_REFUSED):
            raise etl.EtlError(refusal[0])
        try:
            yield
        except LimitReached as reached:
            is_daily = reached.limit and reached.limit.seconds == SECONDS["day"]
            raise etl.EtlError(_used_up_message("day" if is_daily else "hour")) from None


def handle_error(reason: str, limiter: RateLimiter) -> None:
    """Wait or stop if an error reply says that a limit was reached.

    That can happen in spite of the limiter, which cannot count others' calls from this IP address.
    """
    # The service counts any failed request as one call.
    limiter.recount_last_call(cost=1)
    if reason.startswith("Minutely"):
        until_next_minute = SECONDS["minute"] - time.time() % SECONDS["minute"]
        margin = SECONDS["minute"] * 0.05
        limiter.pause(until_next_minute + margin)
    elif reason.startswith(("Hourly", "Daily")):
        message = _used_up_message("day" if reason.startswith("Daily") else "hour")
        etl.faults.record(_REFUSED, [message])
        raise etl.EtlError(message)


def _used_up_message(period: str) -> str:
    renewed = datetime.fromtimestamp(Limit(1, SECONDS[period]).renewal(), UTC)
    return (
        f"Open-Meteo's free calls for this {period} are used up. What was fetched is kept: "
        f"run again after {renewed:%H:%M} UTC, or set weather.api_key."
    )
