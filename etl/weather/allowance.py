"""Keeps every process that shares a data folder inside the free service's weighted limits."""

import contextlib
import math
import time
from collections.abc import Iterator
from datetime import UTC, datetime

import etl
from etl import disk, faults
from etl.sources.http import Progress, Unreachable
from etl.weather.settings import WeatherSettings

FORMAT = 1
SECONDS = {"minute": 60.0, "hour": 3600.0, "day": 86400.0}

_REFUSED = "Open-Meteo refused"


def weight(days: int) -> float:
    """The calls that one daily variable counts as, over so many days."""
    return max(1.0, days / 140)


class Allowance:
    """The count of today's calls, for the length of one request and its retries."""

    def __init__(self, cost: float, progress: Progress) -> None:
        self._cost = cost
        self._progress = progress
        self._calls = etl.StateFile(etl.data_dir() / "state/weather/calls.json", FORMAT)
        # Times and costs of earlier requests, and the costs of this one's attempts.
        self._earlier: list[tuple[float, float]] = []
        self._attempts: list[float] = []

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Wait until the request fits. The service runs one at a time for each address."""
        with disk.lock("Open-Meteo"):
            self._earlier = self._read()
            self._make_room()
            try:
                yield
            except Unreachable:
                self._attempts.clear()
                raise
            finally:
                # The service charges a request when it ends, which may be in a later minute.
                self._write()

    def charge(self) -> None:
        """Ahead of each attempt, so that one cut short by a kill is counted too."""
        self._attempts.append(self._cost)
        self._write()

    def refused(self, reason: str) -> None:
        """Act on an error reply. Others at this address use the same limits, unseen from here."""
        self._attempts[-1] = 1
        if reason.startswith("Minutely"):
            now = time.time()
            self._wait_until(now - now % SECONDS["minute"] + SECONDS["minute"] * 1.05)
        elif period := {"Hourly": "hour", "Daily": "day"}.get(reason.partition(" ")[0]):
            faults.record(_REFUSED, [message := _used_up(period)])
            raise etl.EtlError(message)

    def _make_room(self) -> None:
        if refusal := faults.recall(_REFUSED):
            raise etl.EtlError(refusal[0])
        settings, now = WeatherSettings.load(), time.time()
        for period, limit in (("day", settings.calls_per_day), ("hour", settings.calls_per_hour)):
            began = now - now % SECONDS[period]
            if sum(cost for at, cost in self._earlier if at >= began) + self._cost > limit:
                raise etl.EtlError(_used_up(period))
        # Any 60 seconds count as a minute, so the service's clock need not agree with ours.
        total = self._cost
        for at, cost in reversed(self._earlier):
            total += cost
            if total > settings.calls_per_minute:
                self._wait_until(at + SECONDS["minute"])
                break

    def _wait_until(self, moment: float) -> None:
        if (whole := moment - time.time()) <= 0:
            return
        etl.log.info("waiting   %d s for Open-Meteo's limit of calls a minute", math.ceil(whole))
        while (left := moment - time.time()) > 0:
            self._progress(whole - left, whole, f"waiting {left:.0f} s for Open-Meteo's limit")
            time.sleep(min(left, 0.5))

    def _read(self) -> list[tuple[float, float]]:
        now = time.time()
        oldest = now - now % SECONDS["day"] - SECONDS["minute"]
        try:
            # Calls from the future mean that the clock was set back.
            return [
                (min(at, now), cost) for at, cost in self._calls.read()["calls"] if at >= oldest
            ]
        except (ValueError, KeyError, TypeError):
            return []

    def _write(self) -> None:
        self._calls.write(calls=[*self._earlier, (time.time(), sum(self._attempts))])


def _used_up(period: str) -> str:
    now = time.time()
    renewed = datetime.fromtimestamp(now - now % SECONDS[period] + SECONDS[period], UTC)
    return (
        f"Open-Meteo's free calls for this {period} are used up. What was fetched is kept: "
        f"run again after {renewed:%H:%M} UTC, or set weather.api_key."
    )
