"""The Weather page."""

from collections import Counter
from datetime import UTC, datetime
from typing import Any

import altair as alt
import pandas as pd
import streamlit as st

from etl.dashboard import DashboardSettings, Frames, Reader, Tables, ago, charts, layout
from etl.weather import page_map
from etl.weather.report import LATEST_OBSERVATIONS, compass

TITLE = "Weather"
ICON = "thermostat"
ORDER = 1

COMMAND = "etl run weather"

# What the choice draws: the column of time, its mean, its count of months and the full count.
_GRAINS = {
    "Decade": ("decade", "decade_average_c", "decade_months_with_data", 120),
    "Year": ("year", "year_average_c", "year_months_with_data", 12),
}
_CREDIT = """<a href="https://open-meteo.com/">Weather data by Open-Meteo.com</a> (CC BY 4.0), with
ERA5 history and places from GeoNames. Global temperatures by Berkeley Earth (CC BY-NC-SA 4.0).
Map by Natural Earth."""


def _read(tables: Tables) -> Frames:
    def whole(table: str, order: str) -> pd.DataFrame:
        return tables.query(table, f'SELECT * FROM {table} ORDER BY "{order}"')

    return {
        "places": whole("weather_places", "place_id"),
        "now": tables.query("weather_current", LATEST_OBSERVATIONS),
        "years": whole("weather_hot_days", "year"),
        "hottest": whole("weather_hottest_day", "place_id"),
        "climate": whole("climate_monthly", "month_start"),
    }


READER = Reader("weather", _read)


def draw() -> None:
    data = layout.open_page(f"Hello, {DashboardSettings.load().name}", READER)
    name_of = _names(data["places"])
    if name_of:
        _cities(data["places"], name_of, data["now"], data["years"])
    else:
        layout.no_data(COMMAND)
    left, right = st.columns([2, 1])
    with left, layout.panel("Global land temperature", "mean, °C"):
        _climate(data["climate"])
    with right, layout.panel("Hottest day of the birth year"):
        if data["years"].empty:
            layout.no_data(COMMAND)
        else:
            _hottest(data["hottest"], name_of)
    layout.credit(_CREDIT)


def _names(places: pd.DataFrame) -> dict[str, str]:
    """By place, in alphabetical order. Two places may have been given one name."""
    pairs = sorted((row["city"], row["place_id"]) for row in places.to_dict("records"))
    uses = Counter(city for city, _ in pairs)
    return {place: f"{city} @ {place}" if uses[city] > 1 else city for city, place in pairs}


def _cities(
    places: pd.DataFrame, name_of: dict[str, str], now: pd.DataFrame, years: pd.DataFrame
) -> None:
    latest = {row["place_id"]: row for row in now.to_dict("records")}

    left, right = st.columns([2, 1])
    with left:
        choice, figures = st.columns([1, 3])
        chosen = choice.selectbox(
            "City", list(name_of), format_func=name_of.__getitem__, key="city"
        )
        with figures:
            _current(latest.get(chosen, {}))
        _hot_days(name_of[chosen], years if years.empty else years[years["place_id"] == chosen])
    area = places.loc[places["place_id"] == chosen, "area"].iloc[0]
    with right, layout.panel(name_of[chosen], area or chosen):
        labels = [
            f"{name_of[place]}  {_figure(latest.get(place, {}).get('temperature_c'), '{:.0f} °C')}"
            for place in places["place_id"]
        ]
        page_map.show(places.assign(label=labels), chosen)


def _figure(value: Any, form: str) -> str:
    return "n/a" if pd.isna(value) else form.format(value)


def _current(row: dict[Any, Any]) -> None:
    observed_at: datetime | None = row.get("observed_at")
    age = f"observed {ago(observed_at.replace(tzinfo=UTC))}" if observed_at else "not loaded"
    degrees: Any = row.get("wind_direction_degrees")
    layout.tiles(
        layout.tile("Temperature", _figure(row.get("temperature_c"), "{:.1f} °C"), age),
        layout.tile("Wind speed", _figure(row.get("wind_speed_kmh"), "{:.0f} km/h"), "at 10 m"),
        layout.tile(
            "Wind direction",
            "n/a" if pd.isna(degrees) else f"from {compass(degrees)}",
            _figure(degrees, "{:.0f}°"),
        ),
    )


def _hot_days(city: str, years: pd.DataFrame) -> None:
    if years.empty:
        layout.no_data(COMMAND)
        return
    detail = f"at or above {years['threshold_c'].iloc[0]:g} °C. The line is the mean of ten years."
    with layout.panel(f"Hot days in {city}", detail):
        partial = years["is_partial"].astype(bool)
        years = years.assign(
            mean=years["hot_days"].astype(float).mask(partial).rolling(10).mean(),
            data=partial.map({False: "whole year", True: "partial year"}),
            start=years["year"] - 0.4,
            end=years["year"] + 0.4,
        )
        place = st.container()
        shown = years[layout.period("Years of hot days", years["year"])]
        base = alt.Chart(shown)
        bars = base.mark_bar(orient="vertical").encode(
            _year_axis("start"),
            alt.X2("end"),
            alt.Y("hot_days:Q", title="days"),
            alt.Y2(datum=0),
            _completeness("whole year", "partial year", charts.AMBER),
            tooltip=["year:O", "hot_days:Q", "days_with_data:Q"],
        )
        mean = base.mark_line(color=charts.WHITE, aria=False).encode(x="year:Q", y="mean:Q")
        # Without a dot, a year with no data would look like one with no hot day.
        gaps = base.mark_circle(color=charts.GREY, opacity=1, aria=False).encode(
            x="year:Q", y=alt.datum(0)
        )
        with place:
            charts.show(bars + mean + gaps.transform_filter(data="partial year"), 230)


def _climate(months: pd.DataFrame) -> None:
    if months.empty:
        layout.no_data(COMMAND)
        return
    place = st.container()
    choice, slider = st.columns([2, 3])
    grain = choice.radio(
        "Mean by", ["Decade", "Year", "Month"], 1, horizontal=True, label_visibility="collapsed"
    )
    with slider:
        months = months[layout.period("Years of climate", months["year"])]
    degrees = alt.Y("mean:Q", title="°C").scale(zero=False)
    mean = alt.Tooltip("mean:Q", title="°C", format=".2f")
    if grain == "Month":
        rows = months[["month_start"]].assign(mean=months["land_average_c"])
        chart: Any = (
            alt.Chart(rows)
            .mark_line(color=charts.RED, strokeWidth=1)
            .encode(alt.X("month_start:T", title=None), degrees, tooltip=["month_start:T", mean])
        )
    else:
        time, value, count, whole = _GRAINS[grain]
        rows = months[[time, value, count]].drop_duplicates(time)
        rows = rows.set_axis([time, "mean", "months_with_data"], axis=1)
        rows["data"] = (rows["months_with_data"] < whole).map(
            {False: "all months", True: "months missing"}
        )
        base = alt.Chart(rows).encode(_year_axis(time), degrees)
        chart = base.mark_line(color=charts.RED, aria=False) + base.mark_circle(
            opacity=1, size=22 if whole == 12 else 70
        ).encode(
            _completeness("all months", "months missing", charts.RED),
            tooltip=[f"{time}:O", mean, "months_with_data:Q"],
        )
    with place:
        charts.show(chart, 210)


def _hottest(days: pd.DataFrame, name_of: dict[str, str]) -> None:
    if days.empty:
        st.text("No loaded history has data for the birth year. To choose another, run:")
        st.code(f"{COMMAND} --birth-year YEAR", language=None)
        return
    note = ("only " + days["days_with_data"].astype(str) + " days").where(
        days["is_partial"].astype(bool), ""
    )
    columns = {
        "city": "City",
        "day": st.column_config.DateColumn("Day", format="YYYY-MM-DD"),
        "temperature_max_c": st.column_config.NumberColumn("Maximum", format="%.1f °C"),
    }
    cities = days["place_id"].map(name_of).fillna(days["city"])
    rows = days.assign(city=cities, note=note).sort_values("temperature_max_c", ascending=False)
    layout.table(rows, columns | ({"note": "Data"} if (note != "").any() else {}))


def _year_axis(column: str) -> alt.X:
    return (
        alt.X(f"{column}:Q", title=None)
        .scale(zero=False, nice=False)
        .axis(format="d", tickMinStep=1, grid=False)
    )


def _completeness(whole: str, partial: str, color: str) -> alt.Color:
    scale = alt.Scale(domain=[whole, partial], range=[color, charts.GREY])
    return alt.Color("data:N", title=None, scale=scale).legend(
        orient="top-left", direction="horizontal", offset=4
    )
