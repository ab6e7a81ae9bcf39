"""The Taxis page's queries. They read the monthly summaries, not the large table of trips."""

from collections.abc import Iterable

import pandas as pd

import etl
from etl.dashboard import Frames, Tables

_SUMMARIES = ("taxi_daily", "taxi_hourly", "taxi_by_zone")


def read(tables: Tables) -> Frames:
    def by(key: str, table: str) -> pd.DataFrame:
        columns = f'color, file_month, "{key}", trips, total_amount AS takings'
        rows = tables.query(table, f"SELECT {columns} FROM {table}")
        return rows if rows.empty else rows.assign(month=rows["file_month"].dt.strftime("%Y-%m"))

    return {
        "days": by("day", "taxi_daily"),
        "hours": by("hour", "taxi_hourly"),
        "zones": by("location_id", "taxi_by_zone"),
        "names": tables.query("taxi_zones", 'SELECT location_id, borough, "zone" FROM taxi_zones'),
        "pending": _pending(tables),
    }


def ranges(months: Iterable[str]) -> list[tuple[str, str]]:
    """The first and last of each unbroken run of months, which are written as 2020-12."""
    found: list[tuple[str, str]] = []
    for month in sorted(months):
        if found and pd.Period(found[-1][1], "M") + 1 == pd.Period(month, "M"):
            first, _ = found.pop()
            found.append((first, month))
        else:
            found.append((month, month))
    return found


def _pending(tables: Tables) -> pd.DataFrame:
    """The months whose trips are loaded, and whose summaries are missing or out of date."""

    def is_summarised(table: str, key: str) -> bool:
        trips, summary = tables.receipts["taxi_trips", key], tables.receipts.get((table, key))
        # A summary is not built again when the same trips are loaded once more.
        return summary is not None and (
            summary.built_at >= trips.built_at
            or etl.digest([trips.digest]) in summary.recipe.inputs.values()
        )

    rows = []
    for (table, key), trips in tables.receipts.items():
        if table == "taxi_trips" and not all(is_summarised(each, key) for each in _SUMMARIES):
            partition = trips.stored["partition"]
            rows.append((partition["color"], str(partition["file_month"])[:7]))
    return pd.DataFrame(rows, columns=["color", "month"])
