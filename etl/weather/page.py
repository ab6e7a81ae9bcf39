"""The Weather page."""

import json
from datetime import UTC, datetime
from typing import Any

import altair as alt
import pandas as pd
import streamlit as st

import etl
from etl.dashboard import DashboardSettings, Reader, ago, charts, choices, layout, starting
from etl.weather import page_figures, page_map
from etl.weather.report import compass
from etl.weather.settings import WeatherSettings

TITLE = "Weather"
ICON = "thermostat"
ORDER = 1

COMMAND = "etl run weather"

READER = Reader("weather", page_figures.read)
_HOT_DAYS = Reader("weather", page_figures.read_hot_days)
_HOTTEST_DAYS = Reader("weather", page_figures.read_hottest_days)

# For each period: its column, the columns of its mean and of its months with data, and its months.
_PERIODS = {
    "Decade": ("decade", "decade_average_c", "decade_months_with_data", 120),
    "Year": ("year", "year_average_c", "year_months_with_data", 12),
}
_CREDIT = """<a href="https://open-meteo.com/">Weather data by Open-Meteo.com</a> (CC BY 4.0), with
ERA5 history and places from GeoNames. Global temperatures by Berkeley Earth (CC BY-NC-SA 4.0).
Map by Natural Earth."""


def draw() -> None:
    data = layout.open_page(f"Hello, {DashboardSettings.load().name}", READER)
    name_of = page_figures.names(data["places"])
    if name_of:
        _cities(data["places"], name_of, data["now"])
    else:
        layout.no_data(COMMAND)
        _add_city()
    left, right = st.columns([2, 1])
    with left, layout.panel("Global land temperature", "mean, °C"):
        _climate(data["climate"])
    with right, layout.panel("Hottest day of the birth year"):
        _hottest(name_of)
    layout.credit(_CREDIT)


def _cities(places: pd.DataFrame, name_of: dict[str, str], now: pd.DataFrame) -> None:
    latest = {row["place_id"]: row for row in now.to_dict("records")}

    left, right = st.columns([2, 1])
    with left:
        with layout.row():
            chosen = choices.one("City", "city", list(name_of), name=name_of.__getitem__)
            usual = WeatherSettings.load().hot_day
            hot_day = choices.number(
                "A hot day is at least, °C", "hot_day", usual, -60.0, 60.0, 1.0
            )
        _current(latest.get(chosen, {}))
        detail = f"at or above {hot_day:g} °C. The line is the mean of ten years."
        with layout.panel(f"Hot days in {name_of[chosen]}", detail):
            years = layout.frames(_HOT_DAYS.given(hot_day))["years"]
            _hot_days(years if years.empty else years[years["place_id"] == chosen])
    area = places.loc[places["place_id"] == chosen, "area"].iloc[0]
    with right, layout.panel(name_of[chosen], area or chosen):
        labels = []
        for place in places["place_id"]:
            temperature = latest.get(place, {}).get("temperature_c")
            labels.append(f"{name_of[place]} {_formatted(temperature, '{:.0f} °C')}")
        page_map.show(places.assign(label=labels), chosen)
        _add_city()


def _formatted(value: Any, form: str) -> str:
    return "n/a" if pd.isna(value) else form.format(value)


def _current(row: dict[Any, Any]) -> None:
    observed_at: datetime | None = row.get("observed_at")
    age = f"observed {ago(observed_at.replace(tzinfo=UTC))}" if observed_at else "not loaded"
    degrees: Any = row.get("wind_direction_degrees")
    layout.tiles(
        layout.tile("Temperature", _formatted(row.get("temperature_c"), "{:.1f} °C"), age),
        layout.tile("Wind speed", _formatted(row.get("wind_speed_kmh"), "{:.0f} km/h"), "at 10 m"),
        layout.tile(
            "Wind direction",
            "n/a" if pd.isna(degrees) else f"from {compass(degrees)}",
            _formatted(degrees, "{:.0f}°"),
        ),
    )


def _hot_days(years: pd.DataFrame) -> None:
    if years.empty:
        layout.no_data(COMMAND)
        return
    partial = years["is_partial"]
    years = years.assign(
        mean=years["hot_days"].astype(float).mask(partial).rolling(10).mean(),
        data=partial.map({False: "whole year", True: "partial year"}),
        start=years["year"] - 0.4,
        end=years["year"] + 0.4,
    )
    chart_area = st.container()
    with layout.row():
        first, last = choices.span("Years", "years", years["year"].tolist())
    shown = years[years["year"].between(first, last)]
    base = alt.Chart(shown)
    bars = base.mark_bar(orient="vertical").encode(
        _year_axis("start"),
        alt.X2("end"),
        charts.amount("hot_days", "days", shown["hot_days"]),
        alt.Y2(datum=0),
        _completeness("whole year", "partial year", charts.AMBER),
        tooltip=["year:O", "hot_days:Q", "days_with_data:Q"],
    )
    mean = base.mark_line(color=charts.WHITE, aria=False).encode(x="year:Q", y="mean:Q")
    # Without a dot, a year with no data would look like one with no hot day.
    gaps = base.mark_circle(color=charts.GREY, opacity=1, aria=False).encode(
        x="year:Q", y=alt.datum(0)
    )
    with chart_area:
        chart = bars + mean + gaps.transform_filter(data="partial year")
        charts.show(chart, 230, shown[["year", "hot_days", "days_with_data", "is_partial"]])


def _climate(months: pd.DataFrame) -> None:
    if months.empty:
        layout.no_data(COMMAND)
        return
    chart_area = st.container()
    with layout.row():
        period = choices.one("Mean by", "mean_by", [*_PERIODS, "Month"], "Year", buttons=True)
        first, last = choices.span("Climate years", "climate", sorted(set(months["year"].tolist())))
    months = months[months["year"].between(first, last)]
    degrees = alt.Y("mean:Q", title="°C").scale(zero=False)
    mean = alt.Tooltip("mean:Q", title="°C", format=".2f")
    if period == "Month":
        rows = months[["month_start"]].assign(mean=months["land_average_c"])
        chart: Any = (
            alt.Chart(rows)
            .mark_line(color=charts.RED, strokeWidth=1)
            .encode(alt.X("month_start:T", title=None), degrees, tooltip=["month_start:T", mean])
        )
    else:
        time, value, count, whole = _PERIODS[period]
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
    with chart_area:
        charts.show(chart, 210, rows)


def _hottest(name_of: dict[str, str]) -> None:
    if not name_of:
        layout.no_data(COMMAND)
        return
    year = choices.number("Birth year", "birth_year", WeatherSettings.load().birth_year, 1, 9999)
    days = layout.frames(_HOTTEST_DAYS.given(year))["days"]
    rows = page_figures.hottest_of_each(days, name_of, year)
    columns = {
        "city": "City",
        "day": st.column_config.DateColumn("Day", format="YYYY-MM-DD"),
        "temperature_max_c": st.column_config.NumberColumn("Max, °C", format="%.1f"),
    }
    has_notes = (rows["note"] != "").any()
    layout.table(rows, columns | ({"note": "Data"} if has_notes else {}), placeholder="")


def _add_city() -> None:
    city = choices.text("Add a city", "new_city", "Geneva; Paris, US; Home @ 45.65,13.78").strip()
    if not city:
        return
    if etl.Settings.load().invented:
        layout.note("The demo's sources answer only while `etl demo --serve` runs.")
    starting.button("Fetch its weather", "weather", {"cities": _as_list(city)})
    listed = WeatherSettings.load().cities
    if city not in listed:
        layout.note("Later runs update only the cities in the settings. To include it, set:")
        layout.code(f"[weather]\ncities = {_as_list(*listed, city)}")


def _as_list(*cities: str) -> str:
    """A JSON list, which is valid both for `--cities` and in a settings file."""
    return json.dumps(cities, ensure_ascii=False)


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
