"""Selects the rows of the daily reports."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path

import etl
from etl import duck

ERRORS, GROUPS = "log_errors", "log_error_groups"


def reported_days() -> set[str]:
    """Return the days that have reports, even if a new time zone has left them no errors."""
    return {
        path.name
        for path in etl.data_dir().glob("reports/logs/[0-9][0-9][0-9][0-9]-[01][0-9]-[0-3][0-9]")
    }


def of_days(days: Sequence[date], scratch: Path) -> dict[str, str]:
    """Copy these days' rows out of the warehouse. Return SELECTs of their `events` and `groups`."""
    warehouse = etl.Warehouse.of("logs")
    keys = etl.Rows(f"SELECT unnest({duck.literal(list(days))}) AS day")
    tables = {"events": ERRORS, "groups": GROUPS}
    return {name: warehouse.matching(table, keys, scratch).sql for name, table in tables.items()}


def select(query: str, views: dict[str, str]) -> str:
    """Return a report's query over the views that `of_days` gave."""
    return labelled(duck.over(query, views))


def labelled(query: str) -> str:
    """Add the column `data` to a query if the data is invented, as in the demo."""
    label = ", 'invented' AS data" if etl.Settings.load().invented else ""
    return f"SELECT *{label} FROM ({query})"
