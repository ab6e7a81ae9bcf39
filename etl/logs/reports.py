"""The rows of the daily reports."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path

import etl
from etl import duck

ERRORS, GROUPS = "log_errors", "log_error_groups"


def group_rows(groups: etl.Rows) -> etl.Rows:
    """The result of error_groups.sql, in the same types from every warehouse."""
    return etl.Rows(
        "SELECT day::DATE AS day, fingerprint::VARCHAR AS fingerprint, "
        "occurrence::BIGINT AS occurrence, first_seen::TIMESTAMP AS first_seen, "
        "last_seen::TIMESTAMP AS last_seen, first_day = day AS is_new, "
        f"event_id::VARCHAR AS event_id, checksum::BIGINT AS checksum FROM ({groups.sql})"
    )


def day_versions(groups: etl.Rows, scratch: Path) -> dict[str, str]:
    """For each day, a value that changes when its reports would."""
    with duck.connect(scratch, shared=True) as db:
        sums = db.execute(
            "SELECT day, sum(occurrence), sum(checksum), sum(checksum * is_new::INTEGER) "
            f"FROM ({groups.sql}) GROUP BY day ORDER BY day"
        ).fetchall()
    return {day.isoformat(): etl.digest(totals)[:16] for day, *totals in sums}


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
