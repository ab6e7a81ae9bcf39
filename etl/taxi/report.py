"""Builds the report's content from the monthly summaries, and formats it as text."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import date
from decimal import Decimal
from typing import Any

import etl

Row = dict[str, Any]

FLAGS = {
    "is_outside_month": "picked up outside the file's month",
    "is_negative_fare": "negative fare",
    "ends_before_start": "ends before it starts",
}
_NO_ZONE = "(no zone)"


def compose(color: str, start: date, end: date, quarantined: int, zones: etl.Table) -> Row:
    warehouse = zones.warehouse

    def summed(table: str, keys: str) -> list[Row]:
        sql = (
            f"SELECT {keys}, sum(trips) AS trips, sum(total_amount) AS total_amount FROM {table} "
            f"WHERE color = $color AND file_month BETWEEN $start AND $end GROUP BY {keys}"
        )
        # The report requires its own months. Tracking would make it depend on all the others too.
        with etl.untracked():
            rows = warehouse.query(sql, {"color": color, "start": start, "end": end})
        return list(rows.to_pylist())

    days = summed("taxi_daily", '"day"')
    hours = summed("taxi_hourly", '"hour"')
    flagged = summed("taxi_flagged", ", ".join(FLAGS))
    by_flag = [{"flag": flag, **_total([row for row in flagged if row[flag]])} for flag in FLAGS]
    by_borough = None
    if zones.exists():
        by_borough = _by_borough(summed("taxi_by_zone", "location_id"), warehouse)
    return {
        "color": color,
        "start": f"{start:%Y-%m}",
        "end": f"{end:%Y-%m}",
        **_total(days),
        "left_out": {**_total(flagged), "by_flag": by_flag},
        "quarantined": quarantined,
        "by_month": _group(days, "month", lambda row: f"{row['day']:%Y-%m}"),
        "by_borough": by_borough,
        "by_hour": _group(hours, "hour", lambda row: row["hour"]),
        "by_day": _group(days, "day", lambda row: f"{row['day']:%Y-%m-%d}"),
    }


def _by_borough(by_zone: list[Row], warehouse: etl.Warehouse) -> list[Row]:
    """The busiest first. Grouped in Python, because warehouses differ in how they compare text."""
    lookup = warehouse.query("SELECT location_id, borough FROM taxi_zones").to_pylist()
    borough_of = {zone["location_id"]: zone["borough"] for zone in lookup}
    lines = _group(by_zone, "borough", lambda row: borough_of.get(row["location_id"]) or _NO_ZONE)
    return sorted(lines, key=lambda line: -line["trips"])


def _group(rows: list[Row], name: str, key: Callable[[Row], Any]) -> list[Row]:
    """The totals for each value of `key`, sorted by that value, which is given as `name`."""
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return [{name: value, **_total(groups[value])} for value in sorted(groups)]


def _total(rows: list[Row]) -> Row:
    trips = sum(int(row["trips"]) for row in rows)
    amount = sum(Decimal(row["total_amount"]) for row in rows)
    # The amount is text, so that JSON keeps its cents exactly.
    return {"trips": trips, "total_amount": f"{amount:.2f}"}


def as_text(report: dict[str, Any]) -> str:
    start, end = report["start"], report["end"]
    span = start if start == end else f"{start} to {end}"
    left_out = report["left_out"]
    flags = [(FLAGS[line["flag"]], line) for line in left_out["by_flag"]]
    totals = [("counted below", report), ("flagged, and left out", left_out)]
    in_all = _table("In all", totals + [(f"  {meaning}", line) for meaning, line in flags])
    if report["quarantined"]:
        in_all.append(f"  {'unreadable, and in quarantine':<36}{report['quarantined']:>14,}")
    sections = [
        [f"{report['color'].capitalize()} taxi trips, {span}"],
        in_all,
        _table("By month", [(line["month"], line) for line in report["by_month"]]),
        _boroughs(report["by_borough"]),
        _table("By hour", [(f"{line['hour']:02}:00", line) for line in report["by_hour"]]),
        _table("By day", [(_with_weekday(line["day"]), line) for line in report["by_day"]]),
    ]
    return "\n\n".join("\n".join(section) for section in sections) + "\n"


def _boroughs(lines: list[Row] | None) -> list[str]:
    if lines is None:
        return ["By pickup borough", "  Missing, because the zone lookup could not be loaded."]
    return _table("By pickup borough", [(line["borough"], line) for line in lines])


def _with_weekday(day: str) -> str:
    return f"{day} {date.fromisoformat(day):%a}"


def _table(title: str, lines: Sequence[tuple[str, Row]]) -> list[str]:
    return [f"{title:<38}{'Trips':>14}{'Takings, $':>19}"] + [
        f"  {label:<36}{line['trips']:>14,}{Decimal(line['total_amount']):>19,}"
        for label, line in lines
    ]
