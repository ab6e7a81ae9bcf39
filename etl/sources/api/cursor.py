"""Asks an API only for what has changed since the last read."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Literal

from etl.core import duck
from etl.core.errors import EtlError

_PER_SECOND = {"seconds": 1, "milliseconds": 1000}
_TIME = re.compile(r"\d{4}-\d\d-\d\d(?:(?P<separator>[T ])[\d:.,]+(?P<zone>.*))?")


@dataclass(frozen=True)
class Since:
    """Its state is a *mark*: a value of the field, below which every change has been read."""

    field: str
    parameter: str
    overlap: timedelta | int
    sweep_every: timedelta
    # What the field holds, if it is a number.
    unit: Literal["seconds", "milliseconds", "counter"] | None
    # For strftime, if the parameter is not spelled as the field is.
    format: str | None

    def __post_init__(self) -> None:
        if self.unit not in (None, "counter", *_PER_SECOND):
            raise EtlError("A cursor's unit is seconds, milliseconds or counter.")
        if isinstance(self.overlap, timedelta) == (self.unit == "counter"):
            raise EtlError("A cursor's overlap is a timedelta, or for a counter a whole number.")

    def order(self, text: str) -> str:
        """SQL that sorts the field's values, and is NULL for one that cannot be read."""
        if self.unit:
            return f"TRY_CAST(split_part({text}, '.', 1) AS HUGEINT)"
        is_time = f"regexp_full_match({text}, {duck.literal(_TIME.pattern)})"
        return f"if({is_time}, TRY_CAST({text} AS TIMESTAMPTZ), NULL)"

    def unreadable(self, example: str | None) -> EtlError:
        if example is None:
            return EtlError(
                f"No record has a value in {self.field}, which is the cursor's field. Give "
                "api.since() the field that holds the time of a record's last change."
            )
        return EtlError(
            f"The cursor's field {self.field} holds {example[:40]!r}, which is no "
            f"{'number' if self.unit else 'ISO 8601 time'}. For a number, give api.since() its "
            'unit: "seconds", "milliseconds" or "counter".'
        )

    def mark(self, newest: str, took: timedelta, began: datetime) -> str:
        """The mark after a read of times, which `began` at that moment of the server's clock.

        A record on an early page may have changed while later pages were read. So the mark is no
        later than the start of the read, even if the field's times are in some unknown zone.
        """
        return self._spelled(min(self._moment(newest) - took, began), like=newest)

    def start(self, mark: str) -> str | int:
        """The parameter's value."""
        if isinstance(self.overlap, int):
            return max(int(Decimal(mark)) - self.overlap, 0)
        moment = self._moment(mark) - self.overlap
        if self.format:
            # A format that ends in Z says that the time is in UTC.
            is_utc = self.format.endswith("Z")
            return (moment.astimezone(UTC) if is_utc else moment).strftime(self.format)
        text = self._spelled(moment, like=mark)
        return int(text) if self.unit else text

    def latest(self, *marks: str | None) -> str | None:
        known = filter(None, marks)
        return max(known, key=Decimal if self.unit else self._moment, default=None)

    def _moment(self, text: str) -> datetime:
        try:
            if self.unit:
                return datetime.fromtimestamp(float(text) / _PER_SECOND[self.unit], UTC)
            moment = datetime.fromisoformat(text.removesuffix(" UTC"))
        except (ValueError, OverflowError, OSError):
            raise self.unreadable(text) from None
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)

    def _spelled(self, moment: datetime, like: str) -> str:
        """To the second, and otherwise as the source does: a server may compare times as text."""
        if self.unit:
            return str(max(int(moment.timestamp()), 0) * _PER_SECOND[self.unit])
        local, style = moment.astimezone(self._moment(like).tzinfo), _TIME.fullmatch(like)
        if not (style and style["separator"]):
            return local.date().isoformat()
        return local.replace(tzinfo=None).isoformat(style["separator"], "seconds") + style["zone"]
