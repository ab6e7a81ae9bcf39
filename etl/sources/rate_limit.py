"""A rate limiter whose count of calls is shared by all processes that use one data folder."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from etl.core.errors import EtlError
from etl.core.log import log
from etl.core.settings import data_dir
from etl.storage import disk
from etl.storage.state import StateFile

FORMAT = 1
_DAY_SECONDS = 86_400
_LONGEST_WAIT_SECONDS = 900
_LONGEST_PAUSE_SECONDS = 120
_SHORTEST_REPORTED_WAIT_SECONDS = 2
# The file is written for every call, so beyond this many the older calls are merged.
_MOST_ENTRIES = 400


@dataclass(frozen=True)
class Limit:
    """At most this many `calls` in any period of `seconds`."""

    calls: float
    seconds: float
    # A quota is reset at fixed times, such as midnight UTC. Reaching it is an error, not a wait.
    is_quota: bool = False

    def __post_init__(self) -> None:
        if self.calls <= 0 or self.seconds <= 0:
            raise EtlError("A rate limit needs a number of calls and a time, both above zero.")

    def renewal(self) -> float:
        """Return the Unix time at which a quota is next reset."""
        now = time.time()
        return now - now % self.seconds + self.seconds


class LimitReached(EtlError):
    """The next call would have to wait for too long."""

    def __init__(self, service: str, until: float, limit: Limit | None) -> None:
        super().__init__(
            f"The rate limit of {service} is reached. What was fetched is kept: "
            f"run again after {datetime.fromtimestamp(until, UTC):%Y-%m-%d %H:%M} UTC."
        )
        self.limit = limit


@dataclass
class _Usage:
    # The time and the cost of each call, oldest first.
    calls: list[tuple[float, float]]
    # The service has asked for no calls before this Unix time.
    not_before: float


class RateLimiter:
    """Keeps the calls to a service within its `limits`. Each call counts as `cost` calls."""

    def __init__(
        self,
        service: str,
        limits: Sequence[Limit] = (),
        *,
        cost: float = 1,
        progress: Callable[[float, float | None, str], None] | None = None,
    ) -> None:
        self._service, self._limits, self._cost, self._progress = service, limits, cost, progress
        name = disk.safe_name(service.lower())
        self._file = StateFile(data_dir() / f"state/rate-limits/{name}.json", FORMAT)
        self._last_call: tuple[float, float] | None = None

    @contextlib.contextmanager
    def call(self, free_on: type[Exception]) -> Iterator[None]:
        """Wait for a turn, and count the block as a call. It is free if it raises `free_on`."""
        self._wait_for_turn()
        try:
            yield
        except free_on:
            self.recount_last_call(0)
            raise
        self.recount_last_call()

    def recount_last_call(self, cost: float | None = None) -> None:
        """Move the last call's time to now, and change its cost if one is given.

        The service counted the call at some time before it ended. Counting from the end is
        therefore safe, whatever the service's clock says.
        """
        if self._last_call is None:
            return
        _, last_cost = self._last_call
        with self._usage() as usage:
            if self._last_call in usage.calls:
                usage.calls.remove(self._last_call)
            self._count(usage, last_cost if cost is None else cost)

    def pause(self, seconds: float) -> None:
        """Hold back every process's next call, as the service has asked, for up to two minutes."""
        with self._usage() as usage:
            usage.not_before = max(usage.not_before, time.time() + seconds)

    def _wait_for_turn(self) -> None:
        """Wait until a call is allowed. Count it at once, so that a kill cannot lose the count."""
        self._wait_until(self._read().not_before, None)
        while self._limits:
            with self._usage() as usage:
                moment, limit = self._next_turn(usage)
                if moment <= time.time():
                    self._count(usage, self._cost)
                    return
            self._wait_until(moment, limit)

    def _count(self, usage: _Usage, cost: float) -> None:
        self._last_call = (time.time(), cost)
        if cost:
            usage.calls.append(self._last_call)

    def _next_turn(self, usage: _Usage) -> tuple[float, Limit | None]:
        turns = [(_earliest_turn(limit, usage.calls, self._cost), limit) for limit in self._limits]
        return max([(usage.not_before, None), *turns], key=lambda turn: turn[0])

    def _wait_until(self, moment: float, limit: Limit | None) -> None:
        wait = moment - time.time()
        if wait > _LONGEST_WAIT_SECONDS or (limit and limit.is_quota):
            raise LimitReached(self._service, moment, limit)
        if wait > _SHORTEST_REPORTED_WAIT_SECONDS:
            log.info("waiting   %d s for the rate limit of %s", math.ceil(wait), self._service)
        while (left := moment - time.time()) > 0:
            if self._progress and wait > _SHORTEST_REPORTED_WAIT_SECONDS:
                message = f"waiting {left:.0f} s for {self._service}'s limit"
                self._progress(wait - left, wait, message)
            time.sleep(min(left, 0.5))

    @contextlib.contextmanager
    def _usage(self) -> Iterator[_Usage]:
        """Lock and read the shared state, and write it back after the block."""
        with disk.lock(f"rate limit of {self._service}"):
            usage = self._read()
            yield usage
            self._file.write(calls=_merged(usage.calls), not_before=usage.not_before)

    def _read(self) -> _Usage:
        stored, now = self._file.read(), time.time()
        oldest = now - max([_DAY_SECONDS, *(limit.seconds for limit in self._limits)])
        try:
            # Calls from the future mean that the clock was set back.
            calls = [(min(at, now), cost) for at, cost in stored["calls"] if at >= oldest]
            return _Usage(calls, min(stored["not_before"], now + _LONGEST_PAUSE_SECONDS))
        except (ValueError, KeyError, TypeError):
            return _Usage([], 0)


def _earliest_turn(limit: Limit, calls: Sequence[tuple[float, float]], cost: float) -> float:
    """Return the Unix time from which the limit allows a call of this cost. It may be past."""
    if limit.is_quota:
        began = limit.renewal() - limit.seconds
        used = sum(each for at, each in calls if at >= began)
        return limit.renewal() if used + cost > limit.calls else 0
    for at, each in reversed(calls):
        cost += each
        if cost > limit.calls:
            return at + limit.seconds
    return 0


def _merged(calls: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Shorten the list by joining old calls in pairs, at the later time. No wait gets shorter."""
    if len(calls) <= _MOST_ENTRIES:
        return calls
    old, recent = calls[: _MOST_ENTRIES // 2], calls[_MOST_ENTRIES // 2 :]
    pairs = zip(old[::2], old[1::2], strict=True)
    return [*((at, first + second) for (_, first), (at, second) in pairs), *recent]
