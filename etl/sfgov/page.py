"""The 311 page."""

import pandas as pd
import streamlit as st

from etl.dashboard import Frames, Reader, Tables, charts, layout
from etl.sfgov.report import NEIGHBOURHOODS, results

TITLE = "311 cases"
ICON = "location_city"
ORDER = 4

_CREDIT = "City and County of San Francisco, DataSF (Open Data Commons PDDL)."
_NOT_GIVEN = "(not given)"
_ALL = "All categories"


def _read(tables: Tables) -> Frames:
    present = tables.warehouse.columns("sfgov_cases")

    def column(*names: str) -> str:
        """An imported file may lack any of the portal's fields."""
        found = [name for name in names if name in present]
        return f"coalesce({', '.join([*found, 'CAST(NULL AS VARCHAR)'])})"

    def counts(groups: str) -> pd.DataFrame:
        closed = f"sum(CASE WHEN {column('status_description')} = 'Closed' THEN 1 ELSE 0 END)"
        sql = f"""
            SELECT {column("service_name")} AS category, {groups},
                count(*) AS cases, {closed} AS closed
            FROM sfgov_cases GROUP BY 1, 2"""
        return tables.query("sfgov_cases", sql).fillna(
            {"category": _NOT_GIVEN, "neighbourhood": _NOT_GIVEN}
        )

    neighbourhood = column(*NEIGHBOURHOODS)
    totals = {
        table: results(receipt.facts)
        for (table, _), receipt in sorted(tables.receipts.items())
        if table.startswith("sfgov_") and "totals" in receipt.facts
    }
    return {
        "days": counts('CAST(requested_datetime AS DATE) AS "day"'),
        "places": counts(f"{neighbourhood} AS neighbourhood"),
        "datasets": pd.DataFrame({"table": table, **found} for table, found in totals.items()),
        "checks": pd.DataFrame(
            {"table": table, **check} for table in totals for check in totals[table]["checks"]
        ),
    }


READER = Reader("sfgov", _read)


def draw() -> None:
    data = layout.open_page("San Francisco 311 cases", READER)
    if data["days"].empty:
        layout.no_data("etl run sfgov")
    else:
        _cases(data["days"], data["places"])
    if not data["datasets"].empty:
        _quality(data["datasets"], data["checks"])
        layout.credit(_CREDIT)


def _cases(days: pd.DataFrame, everywhere: pd.DataFrame) -> None:
    choice, figures = st.columns([1, 4])
    categories = sorted(set(everywhere["category"]))
    category = choice.selectbox("Category", categories, None, placeholder=_ALL)
    places, loaded = everywhere, days.groupby("day")["cases"].sum()
    if category is not None:
        days, places = (rows[rows["category"] == category] for rows in (days, places))
    daily = days.groupby("day")["cases"].sum()
    cases, closed = places["cases"].sum(), places["closed"].sum()
    span = f"{daily.index.min():%F} to {daily.index.max():%F}" if len(daily) else ""
    with figures:
        layout.tiles(
            layout.tile("Cases", f"{cases:,}", span),
            layout.tile("Not closed", f"{cases - closed:,}", "whatever their age"),
            layout.tile("Closed", f"{closed / cases:.1%}", f"{closed:,} cases"),
        )
    over_time, by_category, by_place = st.columns(3)
    unit, rule = ("day", "D") if len(loaded) <= 200 else ("month", "MS")
    with over_time, layout.panel(f"Opened each {unit}"):
        # A time of which nothing was loaded, as between an import and the window, is no zero.
        opened = daily.reindex(loaded.index, fill_value=0).resample(rule).sum(min_count=1)
        charts.timeline(opened, "cases", charts.BLUE, 280)
    with by_category, layout.panel("By category", "the ten largest"):
        charts.ranking(everywhere, "category", "cases", "cases", charts.BLUE)
    with by_place, layout.panel("By neighbourhood", category or "the ten largest"):
        charts.ranking(places, "neighbourhood", "cases", "cases", charts.SERIES[3])


def _quality(datasets: pd.DataFrame, checks: pd.DataFrame) -> None:
    left, right = st.columns([2, 3])
    with left, layout.panel("Rows", "of all extracts and imports"):
        counts = {
            "rows_read": "Received",
            "rows_quarantined": "Quarantined",
            "rows_deleted": "Deleted",
        }
        layout.table(datasets, {"table": "Table"} | {k: layout.count(v) for k, v in counts.items()})
    if checks.empty:
        return
    with (
        right,
        layout.panel("Quality checks", f"{checks['passed'].sum()} of {len(checks)} passed"),
    ):
        outcome = checks["action"].map(
            {"warn": "warned", "quarantine": "quarantined", "fail": "failed"}
        )
        rows = checks.assign(outcome=outcome.mask(checks["passed"], "passed"))
        columns = {
            "table": "Table",
            "check": "Check",
            "outcome": "Result",
            "failed": layout.count("Rows"),
        }
        layout.table(rows.sort_values("failed", ascending=False, kind="stable"), columns)
