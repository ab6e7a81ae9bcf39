"""The parts that pages are made of.

Streamlit reads labels and captions as Markdown. Text from the data goes only to these functions,
which escape it, or into a choice or a chart.
"""

import contextlib
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any, Literal, TypeVar

import pandas as pd
import streamlit as st

from etl.core.errors import printable
from etl.core.settings import Settings
from etl.dashboard import choices, downloads
from etl.dashboard.downloads import download as download
from etl.dashboard.notices import fault as fault
from etl.dashboard.notices import note as note
from etl.dashboard.notices import plain as plain
from etl.dashboard.notices import section as section
from etl.dashboard.notices import warning as warning
from etl.dashboard.reading import Frames, Reader, Shared, Snapshot
from etl.demo import session
from etl.operate.status import ago

T = TypeVar("T")

_WAITING = "Waiting for the warehouse, which a load is using"


def heading(title: str, detail: str = "") -> None:
    badge = '<span class="invented">Invented data</span>' if Settings.load().invented else ""
    st.html(
        f'<div class="heading"><h1>{escape(title)}</h1>'
        f'<span class="muted">{escape(detail)}</span>{badge}</div>'
    )


def open_page(title: str, reader: Reader) -> Frames:
    """Draw the heading with the data's age, and return the reader's frames."""
    place = st.empty()
    detail = ""
    try:
        with place, st.spinner(_WAITING):
            snapshot = reader.snapshot()
        loaded = f"Last load {ago(reader.loaded_at)}." if reader.loaded_at else ""
        detail = f"{loaded} {_delay(snapshot)}".strip()
    finally:
        with place:
            heading(title, detail)
    return snapshot.value


def frames(reader: Shared[T]) -> T:
    """Return a reader's data, and draw a note if it could not be refreshed."""
    with st.spinner(_WAITING):
        snapshot = reader.snapshot()
    if snapshot.delay:
        note(_delay(snapshot))
    return snapshot.value


def _delay(snapshot: Snapshot[T]) -> str:
    if not snapshot.delay:
        return ""
    return f"{printable(snapshot.delay)} These figures were read {ago(snapshot.read_at)}."


@contextlib.contextmanager
def panel(title: str, detail: str = "") -> Iterator[None]:
    """A `section` with a frame and a title, after which its downloads are named."""
    with st.container(border=True, height="stretch"), downloads.named(title), section():
        st.html(
            f'<div class="panel"><h2>{escape(title)}</h2> '
            f'<span class="muted">{escape(detail)}</span></div>'
        )
        yield


def row() -> contextlib.AbstractContextManager[object]:
    """Put the block's controls side by side, on as many lines as the screen needs."""
    return st.container(horizontal=True, vertical_alignment="bottom")


def tile(label: str, value: str, note: str = "", color: str = "inherit") -> str:
    """Return the HTML of one figure, for `tiles`."""
    return (
        f'<div class="tile"><span class="muted">{escape(label)}</span>'
        f'<b style="color: {color}">{escape(value)}</b>'
        f'<span class="muted">{escape(note)}</span></div>'
    )


def tiles(*each: str) -> None:
    st.html(f'<div class="tiles">{"".join(each)}</div>')


def table(rows: pd.DataFrame, columns: Mapping[str, Any] | None = None, **options: Any) -> Any:
    """Draw rows with a download. `columns` picks them, and gives each a title or a config."""
    shown = rows if columns is None else rows[list(columns)]
    result = st.dataframe(shown, column_config=dict(columns or {}), hide_index=True, **options)
    download(shown)
    return result


def count(title: str) -> object:
    """Return the config of a table column of whole numbers."""
    return st.column_config.NumberColumn(title, format="localized")


def legend(colors: Mapping[str, str]) -> None:
    """Draw a legend, for names that are too long for a chart's own."""
    lines = (
        f'<div class="key"><span style="color: {color}">■</span> {escape(name)}</div>'
        for name, color in colors.items()
    )
    st.html("".join(lines))


def period(label: str, values: "pd.Series[Any]") -> "pd.Series[bool]":
    """Draw a choice of a range of years or dates. Returns which of the values are within it."""
    is_time = pd.api.types.is_datetime64_any_dtype(values)
    values = values.dt.date if is_time else values
    options = sorted(set(values.dropna() if is_time else values.dropna().astype(int)))
    if len(options) < 2:
        return values.notna()
    return values.between(*choices.span(label, re.sub(r"\W+", "_", label.lower()), options))


def code(text: str, height: int | Literal["content"] = "content") -> None:
    """Draw text in fixed width, such as a log, with a button that copies it."""
    with st.container():
        st.code(text, language=None, wrap_lines=True, height=height)
        # Turning off Streamlit's downloads also removes its copy button. See `browser.js`.
        st.html('<button class="copy" type="button">Copy</button>')


def command(words: str | Sequence[str]) -> None:
    """Draw a command to copy. Give it as a list if any word comes from the data."""
    code(words if isinstance(words, str) else shlex.join(words))


def link(label: str, path: str, **address: str) -> None:
    """Draw a link to the page at `/path`, with these choices in its address."""
    st.page_link(st.session_state["_tabs"][path], label=plain(label), icon="", query_params=address)


def no_data(remedy: str) -> None:
    """Say that there is no data yet, and show the command that makes some."""
    is_demo = Settings.load().invented
    st.text("Nothing here yet. To make some, run:")
    command("etl demo" if is_demo else remedy)
    if not is_demo and session.config_file().exists():
        st.text("To see the demo's data instead, start the dashboard with:")
        command("etl dashboard --demo")


def credit(html: str) -> None:
    """Draw the credit for a page's source. The HTML is not escaped."""
    made_up = "All of this is invented. With real sources, the credit is: "
    st.html(f'<div class="muted">{made_up if Settings.load().invented else ""}{html}</div>')
