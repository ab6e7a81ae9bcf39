"""The rows of the daily reports."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path

import etl
from etl import duck

ERRORS, GROUPS = "log_errors", "log_error_groups"


def reported_days() -> set[str]:
    """The days that have reports. One can lose its errors, as when the time zone is changed."""
    return {
        path.name
        for path in etl.data_dir().glob("reports/logs/[0-9][0-9][0-9][0-9]-[01][0-9]-[0-3][0-9]")
    }


def of_days(days: Sequence[date], scratch: Path) -> dict[str, str]:
    """SELECTs of these days' `events` and `groups`, which are copied out of the warehouse."""
    warehouse = etl.Warehouse.of("logs")
    keys = etl.Rows(f"SELECT unnest({duck.literal(list(days))}) AS day")
    tables = {"events": ERRORS, "groups": GROUPS}
    return {name: warehouse.matching(table, keys, scratch).sql for name, table in tables.items()}


def select(query: str, views: dict[str, str]) -> str:
    return labelled(duck.over(query, views))


def labelled(query: str) -> str:
    """With a column that says so, if the data is invented."""
    label = ", 'invented' AS data" if etl.Settings.load().invented else ""
    return f"SELECT *{label} FROM ({query})"
