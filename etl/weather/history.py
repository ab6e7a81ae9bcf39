"""Tracks which days of a place's history are stored, and which are still to be fetched."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import Any, Self

import etl

# ERA5 appears five days late as a first estimate, which is replaced within about three months.
SETTLES_AFTER = timedelta(days=120)

_DAY = timedelta(days=1)


@dataclass(frozen=True)
class Coverage:
    """The days that a place's batches hold. It is stored as each batch's cursor."""

    # A digest of the archive's URL and the weather model.
    source: str
    # The number of the first batch that counts. Earlier ones were replaced by a full fetch.
    since: int
    # The first day that is stored.
    first: date
    # The first day that may still change. It and all later days are fetched again.
    unsettled: date

    @classmethod
    def from_cursor(cls, cursor: dict[str, Any]) -> Self:
        first, unsettled = (date.fromisoformat(cursor[key]) for key in ("first", "unsettled"))
        return cls(cursor["source"], cursor["since"], first, unsettled)

    def cursor(self) -> dict[str, Any]:
        days = {"first": self.first.isoformat(), "unsettled": self.unsettled.isoformat()}
        return {"source": self.source, "since": self.since, **days}

    def ranges_to_fetch(self, start: date, today: date) -> list[tuple[date, date]]:
        """The first and last day of each request: for days before those stored, and recent ones."""
        # The archive refuses tomorrow, and our clock may be ahead of its clock.
        yesterday = today - _DAY
        if self.first == self.unsettled:
            ranges = [(min(start, self.first), yesterday)]
        else:
            ranges = [(start, self.first - _DAY), (self.unsettled, yesterday)]
        return [(first, last) for first, last in ranges if first <= last]

    def with_reply(self, start: date, maxima: Sequence[float | None], today: date) -> Self:
        """The coverage after storing a reply whose `maxima` begin on the day `start`."""
        if start < self.first < self.unsettled:
            # The reply only adds earlier days.
            return replace(self, first=start)
        # A year is settled once its last day has data, and is old enough not to be revised.
        days_reached = max((n for n, value in enumerate(maxima, 1) if value is not None), default=0)
        unsettled_year = min(start + timedelta(days_reached), today - SETTLES_AFTER).year
        unsettled = max(start, date(unsettled_year, 1, 1))
        return replace(self, first=min(start, self.first), unsettled=unsettled)


def current_batches(batches: etl.Batches) -> list[etl.Batch]:
    """The batches since the last full fetch."""
    newest = batches[batches.count()]
    return batches.after(Coverage.from_cursor(newest.cursor).since - 1)
