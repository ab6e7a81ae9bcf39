"""What the Errors page reads from `log_errors`, and how it adds that up."""

from collections import Counter
from collections.abc import Sequence
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from etl.dashboard import Frames, Tables
from etl.logs.report.daily import ERRORS

MAX_TRACE_CHARS = 20_000
_MAX_NAME_CHARS = 160


class Period(NamedTuple):
    name: str
    first: date
    last: date


class Selection(NamedTuple):
    """The errors from the `first` day to the `last` that hold the `search` text."""

    first: date
    last: date
    search: str = ""

    def values(self) -> dict[str, object]:
        """Return the parameters of page_matches.sql."""
        return {
            "first": self.first,
            "last": self.last,
            "lowered": self.search.lower(),
            # For a warehouse that compares bytes, and so lowers only ASCII letters.
            "ascii_lowered": self.search.encode().lower().decode(),
        }


def read_days(tables: Tables) -> Frames:
    return {"days": tables.query(ERRORS, _sql("page_days.sql"))}


def read_groups(tables: Tables, selection: Selection) -> Frames:
    days = tables.query(ERRORS, _over_matches("page_groups.sql"), **selection.values())
    first_days = tables.query(ERRORS, _sql("page_first_days.sql"))
    return {"days": days, "groups": ranked(days, first_days, selection.last)}


def read_occurrences(tables: Tables, selection: Selection, fingerprint: str) -> Frames:
    # One more than is shown, to tell whether a trace was cut.
    values = {**selection.values(), "fingerprint": fingerprint, "most_chars": MAX_TRACE_CHARS + 1}
    return {"errors": tables.query(ERRORS, _over_matches("page_occurrences.sql"), **values)}


def periods(days: Sequence[date], today: date) -> dict[str, Period]:
    """Return the periods to choose from, by their names in the URL. `days` have errors."""
    # A server whose clock is wrong may date its errors, and its files, years ahead.
    latest = max((day for day in days if day <= today + timedelta(1)), default=min(days))

    def recent(count: int) -> Period:
        first = latest - timedelta(min(count - 1, (latest - min(days)).days))
        return Period(f"Latest {count} days", first, latest)

    return {
        "30-days": recent(30),
        "7-days": recent(7),
        "all": Period("All days", min(days), max(days)),
        **{str(day): Period(f"{day}, {day:%A}", day, day) for day in sorted(days, reverse=True)},
    }


def ranked(days: pd.DataFrame, first_days: pd.DataFrame, last_day: date) -> pd.DataFrame:
    """Return the groups, most frequent first. For one day, they are the rows of error_stats.csv."""
    if days.empty:
        return days
    groups = days.groupby("fingerprint", as_index=False).agg(
        error=("error", "first"),
        exception=("exception", "first"),
        occurrence=("occurrence", "sum"),
        first_seen=("first_seen", "min"),
        last_seen=("last_seen", "max"),
    )
    groups = groups.merge(first_days, on="fingerprint").assign(
        error=lambda rows: rows["error"].str.partition("\n")[0],
        exception=lambda rows: rows["exception"].fillna(""),
        is_new=lambda rows: rows["first_day"].dt.date == last_day,
    )
    order = ["occurrence", "first_seen", "error", "fingerprint"]
    return groups.sort_values(order, ascending=[False, True, True, True], ignore_index=True)


def names(groups: pd.DataFrame) -> dict[str, str]:
    """Return a distinct label for each group, by fingerprint."""
    lines = {}
    for group in groups.to_dict("records"):
        message, exception = group["error"][:_MAX_NAME_CHARS] or "(no message)", group["exception"]
        lines[group["fingerprint"]] = (
            message if exception in message else f"{message} ({exception})"
        )
    uses = Counter(lines.values())
    return {key: f"{line}, group {key}" if uses[line] > 1 else line for key, line in lines.items()}


def _over_matches(name: str) -> str:
    return f"WITH matches AS ({_sql('page_matches.sql')}) {_sql(name)}"


def _sql(name: str) -> str:
    return Path(__file__).with_name(name).read_text()
