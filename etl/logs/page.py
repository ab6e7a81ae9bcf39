"""The Errors page."""

from datetime import UTC, datetime
from typing import Any

import altair as alt
import pandas as pd
import streamlit as st

from etl.dashboard import Reader, charts, choices, layout
from etl.logs import page_figures
from etl.logs.page_figures import MAX_TRACE_CHARS, Selection
from etl.logs.settings import LogSettings

TITLE = "Errors"
ICON = "bug_report"
ORDER = 5

READER = Reader("logs", page_figures.read_days)
_GROUPS = Reader("logs", page_figures.read_groups)
_OCCURRENCES = Reader("logs", page_figures.read_occurrences)

# The number of groups in the drop-down list. The table has them all, and a search finds any.
MAX_GROUPS = 1000

_OTHERS = "all others"
_MAX_DAILY_BARS = 120


def draw() -> None:
    days = layout.open_page("Errors in the logs", READER)["days"]
    if "day" not in days:
        layout.no_data("etl run logs --source FOLDER")
        return
    if days.empty:
        layout.tiles(layout.tile("Errors", "No errors", "in the logs that were read", charts.GREEN))
        return
    if undated := days.loc[days["day"].isna(), "occurrence"].sum():
        layout.warning(
            f"Errors whose time could not be read: {undated:,}. They are in the table log_errors, "
            "and not on this page. The setting logs.time_formats describes such times."
        )
    if days["day"].isna().all():
        return

    selection = _choose(days["day"].dropna())
    found = layout.frames(_GROUPS.given(selection))
    groups, zone = found["groups"], LogSettings.load().timezone
    _totals(groups, selection)
    if groups.empty:
        layout.note("No error in this period has that text in its message, type or trace.")
        return
    names = page_figures.names(groups.head(MAX_GROUPS))
    if selection.first < selection.last:
        _over_time(found["days"], names, selection)
    with layout.panel("Groups", f"most frequent first. Times are in {zone}."):
        _table(groups)
    with layout.panel("One group"):
        fingerprint = choices.one("Group", "group", list(names), name=names.__getitem__)
        group = groups.set_index("fingerprint").to_dict("index")[fingerprint]
        errors = layout.frames(_OCCURRENCES.given(selection, fingerprint))["errors"]
        _group(group, errors.set_index("which").to_dict("index"), zone)


def _choose(days: "pd.Series[Any]") -> Selection:
    periods = page_figures.periods(list(days.dt.date), datetime.now(UTC).date())
    with layout.row():
        key = choices.one("Period", "period", list(periods), name=lambda key: periods[key].name)
        search = choices.text("Search", "search", "Message, type, trace")
    return Selection(periods[key].first, periods[key].last, search.strip())


def _totals(groups: pd.DataFrame, selection: Selection) -> None:
    span = "\nto ".join(dict.fromkeys([str(selection.first), str(selection.last)]))
    errors, new = (0, 0) if groups.empty else (groups["occurrence"].sum(), groups["is_new"].sum())
    layout.tiles(
        layout.tile("Matching errors" if selection.search else "Errors", f"{errors:,}", span),
        layout.tile("Groups", f"{len(groups):,}", "of errors that are alike"),
        layout.tile("New groups", f"{new:,}", f"first seen\non {selection.last}"),
    )


def _over_time(days: pd.DataFrame, names: dict[str, str], selection: Selection) -> None:
    is_long = (selection.last - selection.first).days >= _MAX_DAILY_BARS
    unit, frequency = ("month", "M") if is_long else ("day", "D")
    largest = dict(list(names.items())[: len(charts.SERIES)])
    colors = dict(zip(largest.values(), charts.SERIES, strict=False))
    if len(names) > len(largest):
        colors[_OTHERS] = charts.GREY
    rows = days.assign(
        time=days["day"].dt.to_period(frequency).astype(str),
        group=days["fingerprint"].map(largest).fillna(_OTHERS),
    )
    rows = rows.groupby(["time", "group"], as_index=False).agg(errors=("occurrence", "sum"))
    every_time = pd.period_range(selection.first, selection.last, freq=frequency).astype(str)
    scale = alt.Scale(domain=list(colors), range=list(colors.values()))
    bars = (
        alt.Chart(rows)
        .mark_bar()
        .encode(
            alt.X("time:O", title=None)
            .scale(domain=list(every_time))
            .axis(labelAngle=0, labelOverlap="greedy", labelSeparation=8),
            charts.amount("errors", "errors", rows.groupby("time")["errors"].sum()),
            alt.Color("group:N", scale=scale, legend=None),
            tooltip=[alt.Tooltip("time:O", title=unit), "group:N", "errors:Q"],
        )
    )
    with layout.panel(f"Errors each {unit}", "by group"):
        chart, key = st.columns([3, 2])
        with chart:
            # The last bar's date may be wider than the bar.
            charts.show(bars.properties(padding={"left": 5, "top": 5, "right": 30}), 210)
        with key:
            layout.legend(colors)


def _table(groups: pd.DataFrame) -> None:
    def time(title: str) -> object:
        return st.column_config.DatetimeColumn(title, format="YYYY-MM-DD HH:mm:ss")

    columns = {
        "occurrence": layout.count("Errors"),
        "error": "Earliest message",
        "exception": "Type",
        "is_new": "New",
        "first_seen": time("First in the period"),
        "last_seen": time("Last in the period"),
    }
    layout.table(groups, columns)


def _group(group: dict[Any, Any], errors: dict[Any, Any], zone: str) -> None:
    def place(error: dict[str, Any]) -> str:
        return f"{error['filename']}, line {error['line']}, from {error['source']}"

    def seen(label: str, error: dict[str, Any]) -> str:
        at = error["occurred_at"]
        return layout.tile(label, f"{at:%F}", f"at {at:%T} {zone}\n{place(error)}")

    age, color = ("New", charts.AMBER) if group["is_new"] else ("Seen before", "inherit")
    layout.tiles(
        layout.tile("This group", age, f"{group['occurrence']:,} of the errors above", color),
        seen("First seen", errors["first"]),
        seen("Last seen", errors["last"]),
    )
    latest = errors["match"]
    has_trace = pd.notna(latest["trace"])
    about = "The period's latest trace" if has_trace else "No trace was logged. The latest error"
    layout.note(
        f"{about}: {latest['level']} at {latest['occurred_at']:%F %T} {zone}, in {place(latest)}."
    )
    trace = latest["trace"] if has_trace else ""
    layout.code(f"{latest['error']}\n{trace[:MAX_TRACE_CHARS]}")
    if len(trace) > MAX_TRACE_CHARS:
        layout.note("The trace is cut short here. The rest is in the table log_errors.")
