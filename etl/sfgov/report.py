"""The report's figures and its text."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import etl
from etl import duck
from etl.stage.checks import QUARANTINED_SHARE

if TYPE_CHECKING:
    import pyarrow

GROUPINGS = ("day", "category", "neighbourhood")
NEIGHBOURHOODS = ["neighborhoods_sffind_boundaries", "analysis_neighborhood"]
_LISTED = 8
# What the counts need, with its type and the columns that may hold it.
_NEEDED = {
    "opened_at": ("TIMESTAMP", ["requested_datetime"]),
    "closed_at": ("TIMESTAMP", ["closed_date"]),
    "status": ("VARCHAR", ["status_description"]),
    "category": ("VARCHAR", ["service_name"]),
    "neighbourhood": ("VARCHAR", NEIGHBOURHOODS),
}


def case_counts(table: etl.Table | None, query: str, scratch: Path) -> dict[str, "pyarrow.Table"]:
    """By each grouping, and for `all`. DuckDB does the sums, as MySQL has no median."""
    blank = ", ".join(f"NULL::{kind} AS {name}" for name, (kind, _) in _NEEDED.items())
    parts = [f"SELECT {blank} WHERE false", *(_copied(table, scratch) if table else [])]
    with duck.connect(scratch) as db:
        db.execute(f"CREATE VIEW cases AS {' UNION ALL BY NAME '.join(parts)}")
        return {
            by: db.sql(query, params={"grouping": by}).to_arrow_table().rename_columns({"name": by})
            for by in (*GROUPINGS, "all")
        }


def quality(table: etl.Table, quarantine: etl.File, scratch: Path) -> dict[str, Any]:
    with duck.connect(scratch) as db:
        reasons = db.execute(
            f"SELECT reason, count(*) AS n FROM {duck.parquet(quarantine)} "
            f"GROUP BY reason ORDER BY n DESC, reason LIMIT {_LISTED}"
        ).fetchall()
    return {
        "table": table.name,
        "rows": table.count(),
        **results(table.facts),
        "reasons": [{"reason": reason, "rows": rows} for reason, rows in reasons],
    }


def results(facts: Mapping[str, Any]) -> dict[str, Any]:
    """Of a typed table: its counts over all batches, and how its checks came out."""
    counts = ("rows_read", "rows_quarantined", "rows_deleted")
    return {
        **{name: facts["totals"].get(name, 0) for name in counts},
        "checks": [c for c in facts["checks"] if not c["check"].startswith(QUARANTINED_SHARE)],
    }


def compose(counts: dict[str, "pyarrow.Table"], datasets: dict[str, Any]) -> dict[str, Any]:
    nothing = {"cases": 0, "closed": 0, "median_hours_to_close": None}
    [total] = counts["all"].select([*nothing]).to_pylist() or [nothing]
    days = [day for day in counts["day"]["day"].to_pylist() if day] or [None]
    return {
        **total,
        "first_day": days[0],
        "last_day": days[-1],
        **{f"by_{grouping}": counts[grouping].to_pylist() for grouping in GROUPINGS},
        "quality": datasets,
    }


def as_text(report: dict[str, Any]) -> str:
    lines = ["311 cases"]
    summary = f"{report['cases']:,} cases, {report['closed']:,} closed"
    if report["first_day"]:
        summary += f", opened from {report['first_day']} to {report['last_day']}"
    lines.append(f"{summary}. Median hours to close: {_hours(report)}.")
    for grouping in GROUPINGS if report["cases"] else ():
        rows = report[f"by_{grouping}"]
        shown = rows[-_LISTED:] if grouping == "day" else rows[:_LISTED]
        part = f"{'last' if grouping == 'day' else 'top'} {len(shown)} of {len(rows):,}"
        title = f"By {grouping}" + (f" ({part})" if len(shown) < len(rows) else "")
        lines += ["", f"{title:<40}{'cases':>10}{'closed':>10}{'median hours':>14}"]
        lines += [
            f"  {etl.one_line(row[grouping] or '(not given)'):<38.37}"
            f"{row['cases']:>10,}{row['closed']:>10,}{_hours(row):>14}"
            for row in shown
        ]
    lines += ["", "Quality"]
    for found in report["quality"].values():
        lines.append(
            f"  {found['table']}: {found['rows']:,} rows ({found['rows_read']:,} received, "
            f"{found['rows_quarantined']:,} quarantined, {found['rows_deleted']:,} deleted)"
        )
        lines += [f"    {r['rows']:>6,}  {etl.one_line(r['reason'])}" for r in found["reasons"]]
        lines += [
            f"    {check['failed']:>6,}  warned by {check['check']}"
            for check in found["checks"]
            if check["action"] == "warn" and not check["passed"]
        ]
    return "\n".join(lines) + "\n"


def _copied(table: etl.Table, scratch: Path) -> list[str]:
    """The needed columns in files, a year at a time, so that memory does not follow the table."""
    present, picks = table.columns(), []
    for name, (_, sources) in _NEEDED.items():
        if found := [f'"{source}"' for source in sources if source in present]:
            picks.append(f'coalesce({", ".join(found)}, NULL) AS "{name}"')
    year = 'coalesce(EXTRACT(YEAR FROM "requested_datetime"), 0)'
    years = table.warehouse.query(f'SELECT DISTINCT {year} AS y FROM "{table.name}"')
    query = f'SELECT {", ".join(picks)} FROM "{table.name}" WHERE {year} = $year'
    return [
        etl.Rows.arrow(table.warehouse.query(query, {"year": int(each)}), scratch).sql
        for each in years["y"].to_pylist()
    ]


def _hours(row: dict[str, Any]) -> str:
    hours = row["median_hours_to_close"]
    return "-" if hours is None else f"{hours:,.1f}"
