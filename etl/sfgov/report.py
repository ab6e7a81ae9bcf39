"""Computes the report's figures, and writes its text."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import etl
from etl import duck

if TYPE_CHECKING:
    import pyarrow

GROUPINGS = ("day", "category", "neighbourhood")
_NEIGHBOURHOODS = ["neighborhoods_sffind_boundaries", "analysis_neighborhood"]
_LISTED = 8
_NO_CASES = """
    SELECT NULL::TIMESTAMP AS opened_at, NULL::TIMESTAMP AS closed_at,
        NULL::TEXT AS status, NULL::TEXT AS category, NULL::TEXT AS neighbourhood
    WHERE false"""


def select_cases(table: str, present: Collection[str], no_text: str = "NULL") -> str:
    """Return a SELECT of the columns that case_counts.sql uses. An import may lack any of them."""

    def first_of(*names: str, otherwise: str) -> str:
        return f"coalesce({', '.join([*(name for name in names if name in present), otherwise])})"

    no_time = "CAST(NULL AS TIMESTAMP)"
    return f"""
        SELECT
            {first_of("requested_datetime", otherwise=no_time)} AS opened_at,
            {first_of("closed_date", otherwise=no_time)} AS closed_at,
            {first_of("status_description", otherwise=no_text)} AS status,
            {first_of("service_name", otherwise=no_text)} AS category,
            {first_of(*_NEIGHBOURHOODS, otherwise=no_text)} AS neighbourhood
        FROM {table}"""


def case_counts(table: etl.Table | None, query: str, scratch: Path) -> dict[str, "pyarrow.Table"]:
    """Count the cases by each grouping, and for `all`. DuckDB counts, as MySQL has no median."""
    parts = [_NO_CASES]
    if table:
        # A file for each chunk, so that memory does not grow with the table.
        chunks = table.warehouse.stream(select_cases(table.name, table.columns()))
        parts += [etl.Rows.arrow(chunk, scratch).sql for chunk in chunks]
    with duck.connect(scratch) as db:
        db.execute(f"CREATE VIEW cases AS {' UNION ALL BY NAME '.join(parts)}")
        return {
            by: db.sql(query, params={"grouping": by}).to_arrow_table().rename_columns({"name": by})
            for by in (*GROUPINGS, "all")
        }


def quality(table: etl.Table, quarantine: etl.File, scratch: Path) -> dict[str, Any]:
    """Return a dataset's counts, its check results, and its most common reasons for quarantine."""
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
    """Return a typed table's counts over all batches and its check results, from its receipt."""
    counts = ("rows_read", "rows_quarantined", "rows_deleted")
    return {
        **{name: facts["totals"].get(name, 0) for name in counts},
        "checks": [c for c in facts["checks"] if not c["check"].startswith("quarantined_at_most")],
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


def _hours(row: dict[str, Any]) -> str:
    hours = row["median_hours_to_close"]
    return "-" if hours is None else f"{hours:,.1f}"
