"""Finds the pages of the installed and the configured pipelines.

A page is a module `page` in a pipeline's package, with a function `draw()`. It may also have a
`TITLE`, an `ICON` (a Material symbol), an `ORDER` among the pages, and a `READER` to start early.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import streamlit as st

from etl.core import run
from etl.core.errors import EtlError
from etl.dashboard import actions, downloads, layout, overview, runs, tables
from etl.dashboard.reading import Reader
from etl.operate import pipelines
from etl.operate.status import ago, status_of


@dataclass(frozen=True)
class Page:
    path: str
    draw: Callable[[], None]
    title: str
    icon: str = "table_chart"
    order: float = math.inf
    reader: Reader | None = None
    # The pipeline whose data it shows.
    pipeline: str | None = None

    def show(self) -> None:
        with run.pinned():
            # The page keeps its place, and so its state, when a notice comes or goes.
            notice = st.empty()
            if self.pipeline:
                with notice, layout.section():
                    _health(self.pipeline)
            with downloads.named(self.title), layout.section():
                self.draw()


def _health(name: str) -> None:
    status = status_of(name, pipelines.configured().get(name, pipelines.Pipeline()))
    if status.needs_attention:
        layout.warning(
            f"The {name} pipeline is {status.health}, so these figures may be out of date. "
            f"Last success: {ago(status.last_success)}.\n{status.reason[:500]}"
        )


@functools.cache
def all_pages() -> list[Page]:
    """Return the pages, which are found once, at the start. The first is served at `/`."""
    found = (_page(name, module) for name, module in pipelines.submodules("page").items())
    pages = sorted(filter(None, found), key=lambda page: page.order)
    return [
        Page("overview", overview.draw, "Overview", "monitor_heart"),
        Page("runs", runs.draw, "Runs", "history"),
        Page("tables", tables.draw, "Tables", "database"),
        Page("actions", actions.draw, "Actions", "play_circle"),
        *pages,
    ]


def _page(name: str, module_name: str) -> Page | None:
    try:
        module = pipelines.import_module(module_name)
    except Exception as error:
        # One pipeline's mistake should not take the other pages away.
        cause = str(error) if isinstance(error, EtlError) else f"{module_name}: {error!r}"
        return Page(name, functools.partial(layout.fault, cause), name, "error")
    if not hasattr(module, "draw"):
        return None
    return Page(
        name,
        module.draw,
        title=getattr(module, "TITLE", name),
        icon=getattr(module, "ICON", Page.icon),
        order=getattr(module, "ORDER", Page.order),
        reader=getattr(module, "READER", None),
        pipeline=name,
    )
