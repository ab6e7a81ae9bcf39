"""What the 311 page reads from `sfgov_cases`, and how it adds that up."""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from etl import duck
from etl.dashboard import Frames, Tables
from etl.sfgov.report import results, select_cases

# For medians, the period's closed cases are copied out of the warehouse.
MAX_CLOSED_CASES = 500_000
MEDIAN = "median_hours_to_close"

_TABLE = "sfgov_cases"


class Selection(NamedTuple):
    """The cases that the user has chosen. None stands for all."""

    period: pd.Period | None = None
    category: str | None = None
    neighbourhood: str | None = None


def read_overview(tables: Tables) -> Frames:
    """Read the values to choose from, and the quality results of every dataset."""
    totals = {
        table: results(receipt.facts)
        for (table, _), receipt in sorted(tables.receipts.items())
        if table.startswith("sfgov_") and "totals" in receipt.facts
    }
    return {
        "days": _query(tables, "page_days.sql", Selection()),
        "counts": _query(tables, "page_counts.sql", Selection()),
        "datasets": pd.DataFrame({"table": table, **found} for table, found in totals.items()),
        "checks": pd.DataFrame(
            {"table": table, **check} for table in totals for check in totals[table]["checks"]
        ),
    }


def read_selection(tables: Tables, selection: Selection) -> Frames:
    """Read the selection's totals, as `all`, and those of each category and neighbourhood."""
    counts = _query(tables, "page_counts.sql", selection)
    has_medians = 0 < counts["closed"].sum() <= MAX_CLOSED_CASES
    closed = _query(tables, "page_closed.sql", selection) if has_medians else None
    return {
        "days": _query(tables, "page_days.sql", selection),
        "counts": counts,
        **{
            by: totals(counts, closed, selection, by) for by in ("all", "category", "neighbourhood")
        },
    }


def totals(
    counts: pd.DataFrame, closed: pd.DataFrame | None, selection: Selection, by: str
) -> pd.DataFrame:
    """Cases, closed cases and their median for each value of the column `by`, largest first."""

    def chosen(rows: pd.DataFrame) -> pd.DataFrame:
        for column in {"category", "neighbourhood"} - {by}:
            if (wanted := getattr(selection, column)) is not None:
                rows = rows[rows[column] == wanted]
        return rows

    sums = chosen(counts.assign(all="all")).groupby(by, as_index=False)[["cases", "closed"]].sum()
    medians = {} if closed is None else _medians(chosen(closed), by)
    sums[MEDIAN] = sums[by].map(medians).astype(float)
    return sums.sort_values(["cases", by], ascending=[False, True], ignore_index=True)


def periods(days: "pd.Series[Any]") -> list[pd.Period]:
    """The weeks, from Monday, and the months that these days are in, latest first."""
    found = [*days.dt.to_period("W").unique(), *days.dt.to_period("M").unique()]
    return sorted(found, key=lambda period: period.end_time, reverse=True)


def period_name(period: pd.Period) -> str:
    if period.freqstr == "M":
        return f"{period.start_time:%B %Y}"
    return f"{period.start_time:%F} to {period.end_time:%F}"


def opened(days: pd.DataFrame) -> tuple[str, "pd.Series[Any]"]:
    """Cases by day or, over more than a year, by month, with the name of that unit."""
    daily = days.set_index("day")["cases"]
    is_long = (daily.index.max() - daily.index.min()).days > 366
    unit, rule = ("month", "MS") if is_long else ("day", "D")
    # A day with nothing loaded, as between an import and the window, is a gap and not a zero.
    return unit, daily.resample(rule).sum(min_count=1)


def _medians(closed: pd.DataFrame, by: str) -> dict[str, float]:
    """Compute the medians with the report's own query, so that the two agree to the last digit."""
    if closed.empty:
        return {}
    with duck.connect() as db:
        db.register("cases", closed)
        rows = db.sql(_sql("case_counts.sql"), params={"grouping": by}).fetchall()
    return {"all" if by == "all" else name: median for name, *_, median in rows}


def _query(tables: Tables, name: str, selection: Selection) -> pd.DataFrame:
    """Run a query over `cases`, which are those of the selection's period."""
    values: dict[str, object] = selection._asdict()
    cases = select_cases(_TABLE, tables.warehouse.columns(_TABLE), no_text="'(not given)'")
    if period := selection.period:
        cases = f"SELECT * FROM ({cases}) AS c WHERE opened_at >= $first AND opened_at < $after"
        values |= {"first": period.start_time.date(), "after": (period + 1).start_time.date()}
    return tables.query(_TABLE, f"WITH cases AS ({cases}) {_sql(name)}", **values)


def _sql(name: str) -> str:
    return Path(__file__).with_name(name).read_text()
