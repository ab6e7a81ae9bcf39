"""The Errors page."""

from datetime import UTC, datetime, timedelta

import altair as alt
import pandas as pd
import streamlit as st

from etl.dashboard import Frames, Reader, Tables, charts, layout

TITLE = "Errors"
ICON = "bug_report"
ORDER = 5

DAYS = 30
MOST_GROUPS = 200
MOST_TRACE_CHARS = 20_000

_OTHERS = "all others"
_SAMPLES = f"""
    SELECT fingerprint, occurred_at, filename, "line", "level", app, "error",
        substr(trace, 1, {MOST_TRACE_CHARS + 1}) AS trace
    FROM log_errors WHERE event_id IN $events"""


def _read(tables: Tables) -> Frames:
    """The last days that have errors, and for each large group an event of its latest day."""
    # A server whose clock is wrong may date its errors, and its files, years ahead.
    tomorrow = datetime.now(UTC).date() + timedelta(1)
    newest = tables.query(
        "log_error_groups",
        'SELECT max("day") AS "day" FROM log_error_groups WHERE "day" <= $end',
        end=tomorrow,
    )
    if newest.dropna().empty:
        return {"days": pd.DataFrame()}
    days = tables.query(
        "log_error_groups",
        'SELECT * FROM log_error_groups WHERE "day" > $start AND "day" <= $end '
        'ORDER BY "day", fingerprint',
        end=tomorrow,
        start=newest["day"][0].date() - timedelta(DAYS),
    )
    groups = days.groupby("fingerprint", as_index=False).agg(
        events=("occurrence", "sum"), last_seen=("last_seen", "max"), event_id=("event_id", "last")
    )
    groups = groups.nlargest(MOST_GROUPS, "events")
    samples = tables.query("log_errors", _SAMPLES, events=list(groups["event_id"]))
    if samples.empty:
        return {"days": pd.DataFrame()}
    return {"days": days, "groups": groups.merge(samples, on="fingerprint")}


READER = Reader("logs", _read)


def draw() -> None:
    data = layout.open_page("Errors in the logs", READER)
    if data["days"].empty:
        layout.no_data("etl run logs --source FOLDER")
        return
    days, groups = data["days"], data["groups"]
    # The rank keeps apart the groups whose messages begin alike.
    lines = [error.partition("\n")[0][:160] for error in groups["error"]]
    groups = groups.assign(group=[f"{rank}. {line}" for rank, line in enumerate(lines, 1)])
    last = days[days["day"] == days["day"].max()]
    span, latest = f"{days['day'].min():%F} to {days['day'].max():%F}", f"{days['day'].max():%a %F}"
    layout.tiles(
        layout.tile("Errors", f"{days['occurrence'].sum():,}", span),
        layout.tile("Groups", f"{days['fingerprint'].nunique():,}", "of errors that are alike"),
        layout.tile("On the latest day", f"{last['occurrence'].sum():,}", latest),
        layout.tile("New groups", f"{last['is_new'].sum():,}", f"first seen on {latest}"),
    )
    with layout.panel("Errors each day", "by group"):
        _over_time(days, groups)
    left, right = st.columns(2)
    with left, layout.panel("Groups", f"up to {MOST_GROUPS}, largest first"):
        seen = st.column_config.DatetimeColumn("Last seen", format="YYYY-MM-DD HH:mm")
        message = st.column_config.TextColumn("Message", width=380)
        layout.table(
            groups,
            {"events": layout.count("Errors"), "group": message, "last_seen": seen},
            height=300,
        )
    with right, layout.panel("Trace", "of one error in the group"):
        _trace(groups.set_index("fingerprint"))


def _over_time(days: pd.DataFrame, groups: pd.DataFrame) -> None:
    names = groups.set_index("fingerprint")["group"].head(len(charts.SERIES))
    rows = days.assign(group=days["fingerprint"].map(names).fillna(_OTHERS))
    rows = rows.groupby(["day", "group"], as_index=False)[["occurrence"]].sum()
    rows["day"] = rows["day"].dt.strftime("%m-%d")
    every_day = pd.date_range(days["day"].min(), days["day"].max()).strftime("%m-%d")
    colors = alt.Scale(domain=[*names, _OTHERS], range=[*charts.SERIES[: len(names)], charts.GREY])
    bars = (
        alt.Chart(rows)
        .mark_bar()
        .encode(
            alt.X("day:O", title=None)
            .scale(domain=list(every_day))
            .axis(labelAngle=0, labelOverlap=True),
            alt.Y("occurrence:Q", title="errors"),
            alt.Color("group:N", scale=colors, legend=None),
            alt.Order("group:O"),
            tooltip=["day:O", "group:N", "occurrence:Q"],
        )
    )
    chart, key = st.columns([3, 2])
    with chart:
        charts.show(bars, 210)
    with key:
        layout.legend({**dict(zip(names, charts.SERIES, strict=False)), _OTHERS: charts.GREY})


def _trace(groups: pd.DataFrame) -> None:
    names = groups["group"].to_dict()
    chosen = st.selectbox(
        "Group", list(names), format_func=names.__getitem__, label_visibility="collapsed"
    )
    event = groups.to_dict("index")[chosen]
    st.text(
        f"{event['level']} at {event['occurred_at']:%F %T}, "
        f"in {event['filename']}, line {event['line']}"
    )
    trace = "(no trace was logged)" if pd.isna(event["trace"]) else event["trace"]
    if len(trace) > MOST_TRACE_CHARS:
        trace += "\n(cut short here: the rest is in the table log_errors)"
    st.code(f"{event['error']}\n{trace}", language=None, height=205)
