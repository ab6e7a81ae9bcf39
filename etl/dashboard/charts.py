"""Colours, and the charts that several pages share."""

from collections.abc import Iterator
from html import escape
from typing import Any, Literal

import altair as alt
import pandas as pd
import streamlit as st

from etl.dashboard.downloads import download

AMBER, RED, GREEN, BLUE = "#f5a524", "#f26d6d", "#4cc38a", "#5aa9f0"
GREY, WHITE = "#66778c", "#e6ecf3"
SERIES = [BLUE, AMBER, "#b692f6", "#3fd0c9", "#f48fb1", "#d9d96b"]


def show(chart: Any, height: int = 260, rows: pd.DataFrame | Literal[False] | None = None) -> None:
    """Draw an Altair chart, with a download of `rows`: by default its own, and none if False."""
    st.altair_chart(chart.properties(height=height), width="stretch")
    if rows is None:
        rows = next(_data_frames(chart), False)
    if rows is not False:
        download(rows)


def _data_frames(chart: Any) -> Iterator[pd.DataFrame]:
    if isinstance(chart.data, pd.DataFrame):
        yield chart.data
    for layer in getattr(chart, "layer", []):
        yield from _data_frames(layer)


def amount(column: str, title: str, values: "pd.Series[Any] | None" = None) -> alt.Y:
    """Return a y axis for counts or sums. Pass `values` to fit it to small counts or all zeros."""
    label = "abs(datum.value) < 1000 ? format(datum.value, '~r') : format(datum.value, '~s')"
    y = alt.Y(f"{column}:Q", title=title)
    if values is None:
        return y.axis(labelExpr=label)
    known = values.dropna()
    if not known.any():
        y = y.scale(domain=[0, 1])
    return y.axis(labelExpr=label, tickMinStep=1 if (known % 1 == 0).all() else alt.Undefined)


def timeline(values: "pd.Series[Any]", title: str, color: str, height: int) -> None:
    """Draw an area chart of a series indexed by day. A missing value leaves a gap."""
    rows = values.rename_axis("day").rename("value").reset_index()
    is_long = (rows["day"].max() - rows["day"].min()).days > 300
    # Days are sent as midnight in UTC, which is the day before in a browser further west.
    day = (
        alt.X("utcyearmonthdate(day):T", title=None)
        .scale(type="utc")
        .axis(format="%b %Y" if is_long else "%d %b", labelSeparation=12)
    )
    tooltip = [
        alt.Tooltip("utcyearmonthdate(day):T", title="day", format="%Y-%m-%d"),
        alt.Tooltip("value:Q", title=title, format=",.0f"),
    ]
    base = alt.Chart(rows.assign(day=pd.to_datetime(rows["day"], utc=True))).encode(
        day, amount("value", title, values).stack(None), tooltip=tooltip
    )
    chart: Any = base.mark_area(color=color, opacity=0.25, line={"color": color})
    # An area one value wide has no width.
    is_alone = rows["value"].notna() & rows["value"].shift().isna() & rows["value"].shift(-1).isna()
    if is_alone.any():
        dots = base.mark_circle(color=color, opacity=1, size=50)
        chart += dots.properties(data=base.data[is_alone])
    show(chart, height, rows.rename(columns={"value": title}))


def ranking(
    rows: pd.DataFrame, name: str, value: str, title: str, color: str, top: int = 10
) -> None:
    """Draw horizontal bars of the `top` largest totals. The download has all totals."""
    totals = rows.groupby(name, as_index=False)[[value]].sum()
    totals = totals.sort_values(value, ascending=False, kind="stable")
    largest = totals[value].clip(lower=0).max() or 1
    # In HTML a long name wraps, where a chart would cut it or the figure short.
    bars = (
        f'<div class="bar" style="--share: {max(total, 0) / largest:.1%}; --color: {color}">'
        f"<span>{escape(str(label))}</span><b>{total:,.0f}</b></div>"
        for label, total in totals.head(top).itertuples(index=False)
    )
    st.html(f'<div class="ranking"><div class="muted">{escape(title)}</div>{"".join(bars)}</div>')
    download(totals)
