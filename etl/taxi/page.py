"""The Taxis page. It reads the monthly summaries, never the trips, so their number is no matter."""

import altair as alt
import pandas as pd
import streamlit as st

from etl.dashboard import Frames, Reader, Tables, charts, layout

TITLE = "Taxis"
ICON = "local_taxi"
ORDER = 3

_MEASURES = {"Trips": "trips", "Takings, $": "takings"}
_COLORS = {"yellow": "#f7c948", "green": charts.GREEN}
_CREDIT = """NYC Taxi and Limousine Commission, trip record data. Flagged trips (outside their
file's month, with a negative fare, or ending before they start) are left out."""


def _read(tables: Tables) -> Frames:
    def by(key: str, table: str) -> pd.DataFrame:
        columns = f'color, file_month, "{key}", trips, total_amount AS takings'
        return tables.query(table, f"SELECT {columns} FROM {table}")

    return {
        "days": by("day", "taxi_daily"),
        "hours": by("hour", "taxi_hourly"),
        "zones": by("location_id", "taxi_by_zone"),
        "names": tables.query("taxi_zones", 'SELECT location_id, borough, "zone" FROM taxi_zones'),
    }


READER = Reader("taxi", _read)


def draw() -> None:
    data = layout.open_page("New York taxis", READER)
    if any(data[name].empty for name in ("days", "hours", "zones")):
        layout.no_data("etl run taxi")
        return
    figures = st.container()
    fleets, measures, months = st.columns([1, 1, 2], vertical_alignment="bottom")
    color = fleets.selectbox("Fleet", sorted(set(data["days"]["color"]), reverse=True))
    title = measures.radio("Measure", list(_MEASURES), horizontal=True)
    loaded = sorted(set(data["days"].loc[data["days"]["color"] == color, "file_month"]))
    first, last = loaded[0], loaded[-1]
    if first < last:
        first, last = months.select_slider("Months", loaded, (first, last), "{:%Y-%m}".format)
    days, hours, zones = (
        rows[(rows["color"] == color) & rows["file_month"].between(first, last)]
        for rows in (data["days"], data["hours"], data["zones"])
    )
    with figures:
        _totals(days)

    measure, paint = _MEASURES[title], _COLORS.get(color, charts.BLUE)
    with layout.panel("By day", f"{days['day'].min():%F} to {days['day'].max():%F}"):
        charts.timeline(days.set_index("day")[measure].sort_index().asfreq("D"), title, paint, 200)
    by_hour, by_borough, by_zone = st.columns(3)
    with by_hour, layout.panel("By hour of pickup"):
        bars = alt.Chart(hours.groupby("hour", as_index=False)[[measure]].sum()).mark_bar(
            color=paint
        )
        hour = alt.X("hour:O", title="hour, local time").axis(
            labelAngle=0, values=[*range(0, 24, 3)]
        )
        tooltip = ["hour:O", alt.Tooltip(f"{measure}:Q", title=title, format=",.0f")]
        charts.show(bars.encode(hour, charts.amount(measure, title), tooltip=tooltip), 280)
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
            charts.ranking(named, name, measure, title, paint)
    layout.credit(_CREDIT)


def _totals(days: pd.DataFrame) -> None:
    trips, takings = days["trips"].sum(), days["takings"].sum()
    busiest = days.nlargest(1, "trips").iloc[0]
    layout.tiles(
        layout.tile("Trips", f"{trips:,.0f}", f"on {len(days):,} days"),
        layout.tile("Takings", _dollars(takings), "fares, tolls and card tips"),
        layout.tile("Mean trip", f"${takings / trips:,.2f}", "takings per trip"),
        layout.tile("Busiest day", f"{busiest['trips']:,.0f}", f"trips on {busiest['day']:%a %F}"),
    )


def _dollars(amount: float) -> str:
    return f"${amount / 1e6:,.1f}M" if amount >= 1e6 else f"${amount:,.0f}"
