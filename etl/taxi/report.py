"""The report on a range of months, read from their small tables."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from decimal import Decimal
from typing import Any

import etl

Line = dict[str, Any]

FLAGS = {
    "is_outside_month": "picked up outside the file's month",
    "is_negative_fare": "negative fare",
    "ends_before_start": "ends before it starts",
}
_NO_ZONE = "(no zone)"


def compose(
    color: str, start: date, end: date, unreadable: int, lookup: etl.Table
) -> dict[str, Any]:
    """Amounts are text, so that JSON keeps their cents."""
    warehouse = lookup.warehouse

    def by(keys: str, table: str) -> list[tuple[Any, ...]]:
        sql = (
            f"SELECT {keys}, sum(trips) AS trips, sum(total_amount) AS total_amount FROM {table} "
            f"WHERE color = $color AND file_month BETWEEN $start AND $end GROUP BY {keys}"
        )
        # These months are inputs already, since the report requires them. No other month counts.
        with etl.untracked():
            return _rows(warehouse, sql, {"color": color, "start": start, "end": end})

    days = [(f"{day:%Y-%m-%d}", *totals) for day, *totals in by('"day"', "taxi_daily")]
    flagged = by(", ".join(FLAGS), "taxi_flagged")
    boroughs = None
    if lookup.exists():
        # Grouped and sorted here, because each warehouse compares text in its own way.
        borough_of = dict(_rows(warehouse, "SELECT location_id, borough FROM taxi_zones"))
        zones = by("location_id", "taxi_by_zone")
        boroughs = _lines("borough", ((borough_of.get(z) or _NO_ZONE, *t) for z, *t in zones))
        boroughs.sort(key=lambda line: -line["trips"])
    return {
        "color": color,
        "start": f"{start:%Y-%m}",
        "end": f"{end:%Y-%m}",
        **_total(totals for _, *totals in days),
        "left_out": {
            **_total(row[-2:] for row in flagged),
            "by_flag": [
                {"flag": flag, **_total(row[-2:] for row in flagged if row[place])}
                for place, flag in enumerate(FLAGS)
            ],
        },
        "quarantined": unreadable,
        "by_month": _lines("month", ((day[:7], *totals) for day, *totals in days)),
        "by_borough": boroughs,
        "by_hour": _lines("hour", by('"hour"', "taxi_hourly")),
        "by_day": _lines("day", days),
    }


def _rows(warehouse: etl.Warehouse, sql: str, values: Line | None = None) -> list[Any]:
    return [tuple(row.values()) for row in warehouse.query(sql, values).to_pylist()]


def _lines(name: str, rows: Iterable[Sequence[Any]]) -> list[Line]:
    groups = defaultdict(list)
    for key, *totals in rows:
        groups[key].append(totals)
    return [{name: key, **_total(groups[key])} for key in sorted(groups)]


def _total(parts: Iterable[Sequence[Any]]) -> Line:
    trips, amount = 0, Decimal(0)
    for count, money in parts:
        trips, amount = trips + int(count), amount + Decimal(money)
    return {"trips": trips, "total_amount": f"{amount:.2f}"}


def as_text(report: dict[str, Any]) -> str:
    span = " to ".join(dict.fromkeys([report["start"], report["end"]]))
    left_out = report["left_out"]
    flags = [(FLAGS[line["flag"]], line) for line in left_out["by_flag"]]
    boroughs = report["by_borough"]
    totals = [("counted below", report), ("flagged, and left out", left_out)]
    in_all = _table("In all", totals + [(f"  {meaning}", line) for meaning, line in flags])
    if report["quarantined"]:
        in_all.append(f"  {'unreadable, and in quarantine':<36}{report['quarantined']:>14,}")
    sections = [
        [f"{report['color'].capitalize()} taxi trips, {span}"],
        in_all,
        _table("By month", [(line["month"], line) for line in report["by_month"]]),
        ["By pickup borough", "  Missing, because the zone lookup could not be loaded."]
        if boroughs is None
        else _table("By pickup borough", [(line["borough"], line) for line in boroughs]),
        _table("By hour", [(f"{line['hour']:02}:00", line) for line in report["by_hour"]]),
        _table("By day", [(_with_weekday(line["day"]), line) for line in report["by_day"]]),
    ]
    return "\n\n".join("\n".join(section) for section in sections) + "\n"


def _with_weekday(day: str) -> str:
    return f"{day} {date.fromisoformat(day):%a}"


def _table(title: str, lines: Sequence[tuple[str, Mapping[str, Any]]]) -> list[str]:
    return [f"{title:<38}{'Trips':>14}{'Takings, $':>19}"] + [
        f"  {label:<36}{line['trips']:>14,}{Decimal(line['total_amount']):>19,}"
        for label, line in lines
    ]
