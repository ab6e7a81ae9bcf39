"""Lets Luigi's `Range*` tasks cover the whole range that they are given.

By default they leave out whatever is more than some months old, or past the fiftieth missing task,
and still report success.
"""

from collections.abc import Iterable, Sequence
from datetime import date
from typing import Any

from luigi.configuration import get_config

from etl.core.errors import EtlError

_YEARS = 100
_LOOK_BACK = {
    "RangeMonthly": ("months_back", _YEARS * 12),
    "RangeDaily": ("days_back", _YEARS * 366),
    "RangeDailyBase": ("days_back", _YEARS * 366),
    "RangeHourly": ("hours_back", _YEARS * 366 * 24),
    "RangeHourlyBase": ("hours_back", _YEARS * 366 * 24),
}


def lift_limits(luigi_arguments: Sequence[str] = ()) -> None:
    """Set Luigi's defaults. Whatever the user has set is left alone."""
    options = [word.partition("=")[0] for word in luigi_arguments if word.startswith("--")]
    config = get_config()
    for family, (look_back, most) in _LOOK_BACK.items():
        has_start = config.has_option(family, "start") or any(o.endswith("-start") for o in options)
        limits = {"task_limit": most}
        # With no start, the look-back is all that says where the range begins.
        if has_start or "--reverse" not in options:
            limits[look_back] = most
        for option, value in limits.items():
            if not config.has_option(family, option):
                config.set(family, option, str(value))


def completed(make_task: Any, values: Iterable[Any]) -> list[Any]:
    """Return those values of a range whose task is complete.

    `make_task` is the task's class, or a `functools.partial` of it with the range's `of_params`.
    """
    values = list(values)
    task_class = getattr(make_task, "func", make_task)
    if values and isinstance(values[0], date) and values[0].year <= date.today().year - _YEARS:
        raise EtlError(
            f"The range of {task_class.task_family} goes back {_YEARS} years. "
            "Give it a start, or say how far to look back, as with days_back."
        )
    # Luigi does not pass on the range's `param_name`.
    dated = [
        name
        for name, parameter in task_class.get_params()
        if hasattr(parameter, "date_format") and name not in getattr(make_task, "keywords", {})
    ]
    if len(dated) != 1:
        # Luigi then requires every task of the range, and asks each whether it is complete.
        return []
    return [value for value in values if make_task(**{dated[0]: value}).complete()]
