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
    """A cursor on one field. Its *mark* is the value below which every change has been read."""

    field: str
    parameter: str
    overlap: timedelta | int
    sweep_every: timedelta
    # What the field holds, if it is a number.
    unit: Literal["seconds", "milliseconds", "counter"] | None
    # A strftime pattern, if the parameter's format differs from the field's.
    format: str | None

    def __post_init__(self) -> None:
        if self.unit not in (None, "counter", *_PER_SECOND):
            raise EtlError("A cursor's unit is seconds, milliseconds or counter.")
        if isinstance(self.overlap, timedelta) == (self.unit == "counter"):
            raise EtlError("A cursor's overlap is a timedelta, or for a counter a whole number.")

    def sort_sql(self, text: str) -> str:
        """Return SQL that makes the field's text sortable, or NULL if it cannot be parsed."""
        if self.unit:
            return f"TRY_CAST(split_part({text}, '.', 1) AS HUGEINT)"
        is_time = f"regexp_full_match({text}, {duck.literal(_TIME.pattern)})"
        return f"if({is_time}, TRY_CAST({text} AS TIMESTAMPTZ), NULL)"

    def unreadable_error(self, example: str | None) -> EtlError:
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
        """Return the new mark for a field of times, after a read that saw the value `newest`.

        A record on an early page may have changed while later pages were read. So the mark must not
        pass the start of the read, which `began` gives by the server's clock. The field's time zone
        may be unknown, so the time that the read `took` is also subtracted from `newest`.
        """
        return self._formatted(min(self._parse_time(newest) - took, began), like=newest)

    def start(self, mark: str) -> str | int:
        """Return the value to send in the cursor's parameter."""
        if isinstance(self.overlap, int):
            return max(int(Decimal(mark)) - self.overlap, 0)
        moment = self._parse_time(mark) - self.overlap
        if self.format:
            # A format that ends in Z says that the time is in UTC.
            is_utc = self.format.endswith("Z")
            return (moment.astimezone(UTC) if is_utc else moment).strftime(self.format)
        text = self._formatted(moment, like=mark)
        return int(text) if self.unit else text

    def latest(self, *marks: str | None) -> str | None:
        known = filter(None, marks)
        return max(known, key=Decimal if self.unit else self._parse_time, default=None)

    def _parse_time(self, text: str) -> datetime:
        try:
            if self.unit:
                return datetime.fromtimestamp(float(text) / _PER_SECOND[self.unit], UTC)
            moment = datetime.fromisoformat(text.removesuffix(" UTC"))
        except (ValueError, OverflowError, OSError):
            raise self.unreadable_error(text) from None
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)

    def _formatted(self, moment: datetime, like: str) -> str:
        """Format a time `like` one of the source's, to the second. A server may compare as text."""
        if self.unit:
            return str(max(int(moment.timestamp()), 0) * _PER_SECOND[self.unit])
        local, style = moment.astimezone(self._parse_time(like).tzinfo), _TIME.fullmatch(like)
        if not (style and style["separator"]):
            return local.date().isoformat()
        return local.replace(tzinfo=None).isoformat(style["separator"], "seconds") + style["zone"]
