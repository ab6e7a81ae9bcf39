"""The 311 page."""

import pandas as pd
import streamlit as st

from etl.dashboard import Frames, Reader, charts, choices, layout
from etl.sfgov import page_figures
from etl.sfgov.page_figures import MAX_CLOSED_CASES, MEDIAN, Selection

TITLE = "311 cases"
ICON = "location_city"
ORDER = 4

READER = Reader("sfgov", page_figures.read_overview)
_SELECTED = Reader("sfgov", page_figures.read_selection)

_CREDIT = "City and County of San Francisco, DataSF (Open Data Commons PDDL)."


def draw() -> None:
    data = layout.open_page("San Francisco 311 cases", READER)
    if data["counts"].empty:
        layout.no_data("etl run sfgov")
    else:
        selection = _choose(data["days"], data["counts"])
        with layout.section():
            _cases(layout.frames(_SELECTED.given(selection)), selection)
    if not data["datasets"].empty:
        _quality(data["datasets"], data["checks"])
        layout.credit(_CREDIT)


def _choose(days: pd.DataFrame, counts: pd.DataFrame) -> Selection:
    periods = [] if days.empty else page_figures.periods(days["day"])
    places, categories = sorted(set(counts["neighbourhood"])), sorted(set(counts["category"]))
    with layout.row():
        period = choices.optional(
            "Opened in", "period", periods, "All weeks", name=page_figures.period_name
        )
        place = choices.optional("Neighbourhood", "neighbourhood", places, "All neighbourhoods")
        category = choices.optional("Category", "category", categories, "All categories")
    return Selection(period, category, place)


def _cases(found: Frames, selection: Selection) -> None:
    _totals(found["all"], found["days"])
    if found["counts"]["closed"].sum() > MAX_CLOSED_CASES:
        layout.note(
            f"Medians are taken of up to {MAX_CLOSED_CASES:,} closed cases. "
            "Choose a week or a month to see them."
        )
    if not found["days"].empty:
        unit, opened = page_figures.opened(found["days"])
        with layout.panel(f"Opened each {unit}"):
            charts.timeline(opened, "cases", charts.BLUE, 200)
    left, right = st.columns(2)
    with left:
        _comparison(found["neighbourhood"], "neighbourhood", selection.category)
    with right:
        _comparison(found["category"], "category", selection.neighbourhood)


def _totals(total: pd.DataFrame, days: pd.DataFrame) -> None:
    cases, closed, median = total["cases"].sum(), total["closed"].sum(), total[MEDIAN].max()
    span = "" if days.empty else f"{days['day'].min():%F}\nto {days['day'].max():%F}"
    layout.tiles(
        layout.tile("Cases", f"{cases:,}", span),
        layout.tile("Not closed", f"{cases - closed:,}", "whatever their age"),
        layout.tile("Closed", f"{closed / cases:.1%}" if cases else "n/a", f"{closed:,} cases"),
        layout.tile(
            "Median time to close",
            "n/a" if pd.isna(median) else f"{median:,.1f} h",
            "of the closed cases",
        ),
    )


def _comparison(rows: pd.DataFrame, by: str, within: str | None) -> None:
    columns = {
        by: by.capitalize(),
        "cases": layout.count("Cases"),
        MEDIAN: st.column_config.NumberColumn("Median hours", format="%.1f"),
        "closed": layout.count("Closed"),
    }
    with layout.panel(f"By {by}", f"all {len(rows):,}" + (f" in {within}" if within else "")):
        layout.table(rows, columns, placeholder="")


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
            "outcome": "Result",
            "failed": layout.count("Rows"),
            "check": "Check",
        }
        layout.table(rows.sort_values("failed", ascending=False, kind="stable"), columns)
