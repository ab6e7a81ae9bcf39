"""A check that is written in the settings file."""

from dataclasses import replace
from datetime import date, datetime
from typing import Self

from pydantic import model_validator

from etl.core.errors import EtlError
from etl.core.settings import Options
from etl.stage.checks import (
    Action,
    Check,
    accepted,
    between,
    not_null,
    quarantined_at_most,
    row_count,
    satisfies,
    shrinks_at_most,
    unique,
)

_Value = bool | int | float | datetime | date | str
# Each kind of check, with the other keys that it takes.
_OPTIONS = {
    "not_null": (),
    "unique": (),
    "between": ("low", "high"),
    "accepted": ("values",),
    "satisfies": ("name",),
    "row_count": ("high",),
    "shrinks_at_most": (),
    "quarantined_at_most": (),
}


class CheckSetting(Options):
    """A check in the settings: `{accepted = "state", values = ["CA"], action = "quarantine"}`."""

    not_null: str | tuple[str, ...] | None = None
    unique: str | tuple[str, ...] | None = None
    between: str | None = None
    accepted: str | None = None
    satisfies: str | None = None
    row_count: int | None = None
    shrinks_at_most: float | None = None
    quarantined_at_most: float | None = None

    low: _Value | None = None
    high: _Value | None = None
    values: tuple[_Value, ...] | None = None
    name: str | None = None
    action: Action = "fail"

    def check(self) -> Check:
        """The check that it describes."""
        check = self._declared()
        if self.action == "quarantine":
            return check.quarantine()
        return replace(check, action=self.action)

    def _declared(self) -> Check:
        for columns, declare in ((self.not_null, not_null), (self.unique, unique)):
            if columns:
                return declare(columns) if isinstance(columns, str) else declare(*columns)
        if self.between:
            return between(self.between, self.low, self.high)
        if self.accepted:
            return accepted(self.accepted, self.values or ())
        if self.satisfies:
            return satisfies(self.satisfies, self.name)
        if self.row_count is not None and isinstance(self.high, int | None):
            return row_count(self.row_count, self.high)
        if self.shrinks_at_most is not None:
            return shrinks_at_most(self.shrinks_at_most)
        if self.quarantined_at_most is not None:
            return quarantined_at_most(self.quarantined_at_most)
        raise EtlError("a check needs a column, a predicate or a count to work on")

    @model_validator(mode="after")
    def _is_one_check(self) -> Self:
        given = {key for key, value in self if value is not None} - {"action"}
        kinds = sorted(given & _OPTIONS.keys())
        if len(kinds) != 1:
            raise ValueError(f"a check has exactly one of {', '.join(_OPTIONS)}")
        if extra := sorted(given - {*kinds, *_OPTIONS[kinds[0]]}):
            raise ValueError(f"{kinds[0]} takes no {extra[0]}")
        try:
            self.check()
        except EtlError as error:
            raise ValueError(str(error)) from None
        return self
