"""A place's history in the raw layer: what it holds, and what is still to be asked for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from pathlib import Path
from typing import Any, Self

import etl
from etl import duck
from etl.sources import tables

# ERA5 appears five days late as a first estimate, which is replaced within about three months.
SETTLES_AFTER = timedelta(days=120)

_DAY = timedelta(days=1)


@dataclass(frozen=True)
class Coverage:
    """The cursor: the batches from number `since` on hold every day from `first`."""

    source: str
    since: int
    first: date
    # The first day that may still change, and so is asked for again.
    unsettled: date

    @classmethod
    def from_cursor(cls, cursor: dict[str, Any]) -> Self:
        first, unsettled = (date.fromisoformat(cursor[key]) for key in ("first", "unsettled"))
        return cls(cursor["source"], cursor["since"], first, unsettled)

    def cursor(self) -> dict[str, Any]:
        days = {"first": self.first.isoformat(), "unsettled": self.unsettled.isoformat()}
        return {"source": self.source, "since": self.since, **days}

    def wanted(self, start: date, today: date) -> list[tuple[date, date]]:
        """The ranges to ask for: any days before those held, and the recent end."""
        # The archive refuses tomorrow, and our clock may be ahead of its clock.
        ranges = [(start, self.first - _DAY), (self.unsettled, today - _DAY)]
        if self.first == self.unsettled:
            ranges = [(min(start, self.first), today - _DAY)]
        return [(first, last) for first, last in ranges if first <= last]

    def after(self, start: date, maxima: Sequence[float | None], today: date) -> Self:
        """What is covered once a reply that begins at `start` is kept."""
        if start < self.first < self.unsettled:
            return replace(self, first=start)
        # A year that the data has not got past is late, however long ago it ended.
        reached = max((n + 1 for n, value in enumerate(maxima) if value is not None), default=0)
        open_year = min(start + timedelta(reached), today - SETTLES_AFTER).year
        return replace(
            self, first=min(start, self.first), unsettled=max(start, date(open_year, 1, 1))
        )


def unpack(batches: etl.Batches, query: str, scratch: Path) -> tables.FileRows:
    """A row for each day of each reply that counts."""
    since = Coverage.from_cursor(batches[batches.count()].cursor).since
    files = duck.patterns(*(batch.path for batch in batches.after(since - 1)))
    days = scratch / "replies.parquet"
    with duck.connect(scratch, shared=True) as db:
        sql = duck.bound(query, {"files": files, "folder": f"{batches.key}/"})
        db.execute(f"COPY ({sql}) TO {duck.literal(str(days))}")
    return tables.read(days, scratch)
