"""The one check for stale partitions that the Overview and the Tables page share.

No page waits for it. Each shows the last result, and is redrawn when a new one comes.
"""

import functools
from pathlib import Path

import streamlit as st

from etl.core.settings import data_dir
from etl.dashboard import layout
from etl.dashboard.live import Background
from etl.operate import stale_check
from etl.operate.stale_check import StaleCheck, TableId

_RETRY_SECONDS = 30


def refresh() -> None:
    """Start a check if the last one is outdated, or if a table has been added since."""
    _refresh(stale_check.partitioned_tables())


def warnings() -> dict[str, list[str]]:
    """Return the last check's warnings, by pipeline."""
    last = _checker(data_dir()).value
    found: dict[str, list[str]] = {}
    for (pipeline, _), result in last.tables.items() if last else ():
        if result.warnings:
            found.setdefault(pipeline, []).extend(result.warnings)
    return found


def partitions_of(table: TableId) -> dict[str, str] | None:
    """Return a table's stale partitions, or None if unknown. Draws a note while a check runs."""
    checker = _checker(data_dir())
    _refresh(stale_check.partitioned_tables() | {table}, retried=table)
    # In this order, a check that ends in between still leads to a redraw.
    is_busy, last = checker.is_busy, checker.value
    result = last.tables.get(table) if last else None
    with st.container():
        if is_busy:
            _redraw_when_done(checker)
        elif result and result.error:
            layout.warning(f"Cannot tell which partitions of {table[1]} are stale. {result.error}")
    return result.stale if result and not result.error else None


@functools.cache
def _checker(folder: Path) -> Background[StaleCheck | None]:
    return Background(None)


def _refresh(tables: set[TableId], retried: TableId | None = None) -> None:
    """Start a check if one is due. An error of the table `retried` makes it due sooner."""
    checker = _checker(data_dir())
    last = checker.value
    if last and tables <= last.tables.keys() and not last.is_outdated():
        has_failed = retried is not None and last.tables[retried].error
        if not (has_failed and last.age_seconds > _RETRY_SECONDS):
            return
    if tables:
        checker.start(lambda: stale_check.check(tables))


@st.fragment(run_every=1)
def _redraw_when_done(checker: Background[StaleCheck | None]) -> None:
    if not checker.is_busy:
        st.rerun()
    layout.note("Looking for stale partitions…")
