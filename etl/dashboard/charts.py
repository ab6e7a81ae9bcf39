"""Colours, and the charts that several pages share."""

from typing import Any

import altair as alt
import pandas as pd
import streamlit as st

AMBER, RED, GREEN, BLUE = "#f5a524", "#f26d6d", "#4cc38a", "#5aa9f0"
GREY, WHITE = "#66778c", "#e6ecf3"
SERIES = [BLUE, AMBER, "#b692f6", "#3fd0c9", "#f48fb1", "#d9d96b"]


def show(chart: Any, height: int = 260) -> None:
    st.altair_chart(chart.properties(height=height), width="stretch")


def amount(column: str, title: str) -> alt.Y:
    return alt.Y(f"{column}:Q", title=title).axis(labelExpr="format(datum.value, '~s')")


def timeline(values: "pd.Series[Any]", title: str, color: str, height: int) -> None:
    """An area over the days that index `values`. A missing value is a gap, not a slope."""
    rows = values.rename_axis("day").rename("value").reset_index()
    is_long = (rows["day"].max() - rows["day"].min()).days > 300
    day = alt.X("day:T", title=None).axis(
        format="%b %Y" if is_long else "%d %b", labelSeparation=12
    )
    area = alt.Chart(rows).mark_area(
        color=color, opacity=0.25, line={"color": color}, point=len(rows) == 1
    )
    tooltip = ["day:T", alt.Tooltip("value:Q", title=title, format=",.0f")]
    show(area.encode(day, amount("value", title).stack(None), tooltip=tooltip), height)


def ranking(
    rows: pd.DataFrame, name: str, value: str, title: str, color: str, top: int = 10
) -> None:
    """Horizontal bars of the largest totals, each with its figure."""
    totals = rows.groupby(name, as_index=False)[[value]].sum().nlargest(top, value)
    base = alt.Chart(totals).encode(
        alt.Y(name, type="nominal", sort=None, title=None).axis(labelLimit=190, labelOverlap=False),
        # The room to spare is for the longest bar's figure.
        alt.X(value, type="quantitative", title=title)
        .scale(domain=[0, float(totals[value].max()) * 1.25])
        .axis(labels=False, grid=False),
        tooltip=[name, alt.Tooltip(value, title=title, format=",.0f")],
    )
    figures = base.mark_text(align="left", dx=4, color=WHITE).encode(alt.Text(value, format=",.0f"))
    show(base.mark_bar(color=color, cornerRadiusEnd=3) + figures, 280)
