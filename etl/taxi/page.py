"""The Taxis page."""

import altair as alt
import pandas as pd
import streamlit as st

from etl.dashboard import Reader, charts, choices, layout, starting
from etl.taxi import page_figures

TITLE = "Taxis"
ICON = "local_taxi"
ORDER = 3

READER = Reader("taxi", page_figures.read)

_MEASURES = {"trips": "Trips", "takings": "Takings, $"}
_COLORS = {"yellow": "#f7c948", "green": charts.GREEN}
_CREDIT = """NYC Taxi and Limousine Commission, trip record data. Flagged trips (outside their
file's month, with a negative fare, or ending before they start) are left out."""


def draw() -> None:
    data = layout.open_page("New York taxis", READER)
    _offer_summaries(data["pending"], has_zones=not data["names"].empty)
    if any(data[name].empty for name in ("days", "hours", "zones")):
        if data["pending"].empty:
            layout.no_data("etl run taxi")
        return
    with layout.row():
        color = choices.one("Fleet", "fleet", sorted(set(data["days"]["color"]), reverse=True))
        months = data["days"].loc[data["days"]["color"] == color, "month"]
        first, last = choices.span("Months", "months", sorted(set(months)))
        measure = choices.one(
            "Measure", "measure", list(_MEASURES), name=lambda key: _MEASURES[key], buttons=True
        )
    days, hours, zones = (
        rows[(rows["color"] == color) & rows["month"].between(first, last)]
        for rows in (data["days"], data["hours"], data["zones"])
    )
    _totals(days, measure)

    title, bar_color = _MEASURES[measure], _COLORS.get(color, charts.BLUE)
    with layout.panel("By day", f"{days['day'].min():%F} to {days['day'].max():%F}"):
        charts.timeline(
            days.set_index("day")[measure].sort_index().asfreq("D"), title, bar_color, 200
        )
    by_hour, by_borough, by_zone = st.columns(3)
    with by_hour, layout.panel("By hour of pickup"):
        _hours(hours.groupby("hour", as_index=False)[[measure]].sum(), measure, bar_color)
    for column, name, heading in (
        (by_borough, "borough", "By pickup borough"),
        (by_zone, "zone", "Busiest pickup zones"),
    ):
        with column, layout.panel(heading):
            if data["names"].empty:
                layout.no_data("etl run taxi")
                continue
            names = data["names"].set_index("location_id")[name]
            named = zones.assign(**{name: zones["location_id"].map(names).fillna("(no zone)")})
            charts.ranking(named, name, measure, title, bar_color)
    layout.credit(_CREDIT)


def _offer_summaries(pending: pd.DataFrame, *, has_zones: bool) -> None:
    for color, rows in pending.groupby("color"):
        # One button for each unbroken range, because a run over a gap would download its months.
        for first, last in page_figures.ranges(rows["month"]):
            months = first if first == last else f"{first} to {last}"
            layout.warning(
                f"The {color} trips of {months} have been loaded, and not yet summarised. "
                "Until they are, this page lacks them, or shows the trips that they replaced."
            )
            options = {"start": first, "end": last, "color": str(color)}
            starting.button(f"Summarise {color} {months}", "taxi", options, offline=has_zones)


def _totals(days: pd.DataFrame, measure: str) -> None:
    trips, takings = days["trips"].sum(), days["takings"].sum()
    busiest = days.sort_values([measure, "day"], ascending=[False, True]).iloc[0]
    most = _dollars(busiest[measure]) if measure == "takings" else f"{busiest[measure]:,.0f}"
    period = "on 1 day" if len(days) == 1 else f"on {len(days):,} days"
    layout.tiles(
        layout.tile("Trips", f"{trips:,.0f}", period),
        layout.tile("Takings", _dollars(takings), "fares, tolls and card tips"),
        layout.tile("Mean trip", f"${takings / trips:,.2f}", "takings per trip"),
        layout.tile("Busiest day", most, f"{measure} on {busiest['day']:%a %F}"),
    )


def _hours(rows: pd.DataFrame, measure: str, bar_color: str) -> None:
    hour = (
        alt.X("hour:O", title="hour, local time")
        .scale(domain=[*range(24)])
        .axis(labelAngle=0, values=[*range(0, 24, 3)])
    )
    amount = charts.amount(measure, _MEASURES[measure], rows[measure])
    tooltip = ["hour:O", alt.Tooltip(f"{measure}:Q", title=_MEASURES[measure], format=",.0f")]
    charts.show(
        alt.Chart(rows).mark_bar(color=bar_color).encode(hour, amount, tooltip=tooltip), 280
    )


def _dollars(amount: float) -> str:
    return f"${amount:,.0f}"
