"""The parts that pages are made of.

Streamlit reads labels and captions as Markdown. Text from the data goes only to these functions,
which escape it, or into a table, a select box, a chart, `st.text` or `st.code`.
"""

import contextlib
from collections.abc import Iterator, Mapping
from html import escape
from typing import Any

import pandas as pd
import streamlit as st

from etl.core.errors import printable
from etl.core.settings import Settings
from etl.dashboard.reading import Frames, Reader
from etl.operate.status import ago

STYLE = """<style>
[data-testid="stMainBlockContainer"] { padding: 4.2rem clamp(1rem, 2.5vw, 3rem) 1.5rem; }
.heading { display: flex; flex-wrap: wrap; gap: .3rem 1rem; align-items: baseline; }
.heading h1 { font-size: 2rem; margin: 0; padding: 0; overflow-wrap: anywhere; }
.muted { color: #93a4b8; font-size: .9rem; overflow-wrap: anywhere; }
.muted a { color: inherit; }
.invented { margin-left: auto; padding: .1rem .7rem; border-radius: 1rem; font-weight: 600;
  color: #f5a524; border: 1px solid; }
.panel h2 { display: inline; font-size: 1.15rem; margin-right: .5rem; padding: 0; }
.tiles { display: flex; flex-wrap: wrap; gap: 1rem; }
.tile { flex: 1 1 10rem; background: #1a2432; border-radius: .5rem; padding: .6rem 1rem; }
.tile .muted { white-space: pre-line; }
.tile b { display: block; font-size: 1.9rem; line-height: 1.25; font-weight: 600; }
.key { font-size: .9rem; line-height: 1.8; overflow: hidden; text-overflow: ellipsis;
  white-space: nowrap; }
.fault { border-left: 4px solid #f26d6d; background: #2b1f29; padding: .6rem 1rem;
  white-space: pre-wrap; overflow-wrap: anywhere; }
</style>"""


def heading(title: str, detail: str = "") -> None:
    badge = '<span class="invented">Invented data</span>' if Settings.load().invented else ""
    st.html(
        f'<div class="heading"><h1>{escape(title)}</h1>'
        f'<span class="muted">{escape(detail)}</span>{badge}</div>'
    )


def open_page(title: str, reader: Reader) -> Frames:
    """Draw the heading with the data's age, and return the reader's frames."""
    place = st.empty()
    with place, st.spinner("Waiting for the warehouse, which a load is using"):
        snapshot = reader.snapshot()
    detail = f"Last load {ago(snapshot.loaded_at)}." if snapshot.loaded_at else ""
    if snapshot.delay:
        detail += f" {printable(snapshot.delay)} These figures were read {ago(snapshot.read_at)}."
    with place:
        heading(title, detail)
    return snapshot.frames


@contextlib.contextmanager
def panel(title: str, detail: str = "") -> Iterator[None]:
    with st.container(border=True, height="stretch"):
        st.html(
            f'<div class="panel"><h2>{escape(title)}</h2> '
            f'<span class="muted">{escape(detail)}</span></div>'
        )
        yield


def tile(label: str, value: str, note: str = "", color: str = "inherit") -> str:
    return (
        f'<div class="tile"><span class="muted">{escape(label)}</span>'
        f'<b style="color: {color}">{escape(value)}</b>'
        f'<span class="muted">{escape(note)}</span></div>'
    )


def tiles(*each: str) -> None:
    st.html(f'<div class="tiles">{"".join(each)}</div>')


def table(rows: pd.DataFrame, columns: Mapping[str, Any], **options: Any) -> None:
    """The given columns, each under its title or with its `st.column_config`."""
    st.dataframe(rows[list(columns)], column_config=dict(columns), hide_index=True, **options)


def count(title: str) -> object:
    return st.column_config.NumberColumn(title, format="localized")


def legend(colors: Mapping[str, str]) -> None:
    """For names too long for a chart's own legend."""
    lines = (
        f'<div class="key"><span style="color: {color}">■</span> {escape(name)}</div>'
        for name, color in colors.items()
    )
    st.html("".join(lines))


def period(label: str, values: "pd.Series[Any]") -> "pd.Series[bool]":
    """A slider over the range of some years or dates, and which of them it lets through."""
    if pd.api.types.is_datetime64_any_dtype(values):
        values = values.dt.date
        first, last = values.min(), values.max()
    else:
        first, last = int(values.min()), int(values.max())
    if first < last:
        first, last = st.slider(label, first, last, (first, last), label_visibility="collapsed")
    return values.between(first, last)


def no_data(command: str) -> None:
    st.text("Nothing here yet. To make some, run:")
    st.code("etl demo" if Settings.load().invented else command, language=None)


def fault(message: str) -> None:
    st.html(f'<div class="fault">{escape(printable(message))}</div>')


def credit(html: str) -> None:
    made_up = "All of this is invented. With real sources, the credit is: "
    st.html(f'<div class="muted">{made_up if Settings.load().invented else ""}{html}</div>')
