"""The grid of a table's partitions, on the Tables page."""

import itertools
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from html import escape
from typing import get_args

import pandas as pd
import streamlit as st

from etl.core.errors import printable
from etl.core.settings import data_dir
from etl.dashboard import choices, layout, starting
from etl.dashboard.reading import UNCHANGED_FOR, in_background
from etl.operate import stale_check
from etl.operate.partition_states import DAY, HOUR, MONTH, YEAR, Partition, Partitions, State
from etl.operate.stale_check import StaleCheck
from etl.operate.tables import StoredTable

# More would slow the browser. The download has them all.
MOST_SQUARES = 5000
# For each length of period: the length of the text that names a line, and the squares in a line.
_LINES = {YEAR: (3, 10), MONTH: (YEAR, 12), DAY: (MONTH, 31), HOUR: (DAY, 24)}
_RETRY_SECONDS = 30


def show(table: StoredTable, found: Partitions) -> None:
    stale = _stale(table)
    partitions = found.with_stale(stale or {})
    counts = Counter(each.state for each in partitions)
    figures = {state: f"{counts[state]:,}" for state in get_args(State)}
    figures |= {"stale": "?"} if stale is None else {}
    keys = (f'<span><i class="{state}"></i> {n} {state}</span>' for state, n in figures.items())
    newest = sorted(partitions, key=lambda each: each.period)[-MOST_SQUARES:]
    grid = "".join(_calendars(newest) if found.parameter else map(_chip, newest))
    st.html(f'<div class="states">{"".join(keys)}</div><div class="partitions">{grid}</div>')
    if len(newest) < len(partitions):
        layout.note(f"The grid has the last {MOST_SQUARES:,}.")
    rows = pd.DataFrame(
        [
            (each.name, each.state, each.rows, each.reason and printable(each.reason))
            for each in partitions
        ],
        columns=["partition", "state", "rows", "reason"],
    ).astype({"rows": "Int64"})
    if len(lacking := rows[rows["state"] != "present"]):
        columns = {"partition": "Partition", "state": "State", "reason": "Why"}
        height = min(38 + 35 * len(lacking), 220)
        st.dataframe(lacking[list(columns)], column_config=columns, hide_index=True, height=height)
    layout.download(rows)
    last_failure(newest)
    if counts["stale"]:
        starting.backfill(found.task, stale=True)
    elif found.parameter and len(lacking):
        _offer_backfill(found, [each for each in partitions if each.state != "present"])


def last_failure(partitions: list[Partition]) -> None:
    for failure in [each.failure for each in partitions if each.failure][-1:]:
        layout.warning(f"{failure.task} failed.\n{failure.error[:1000]}")
        run = {"pipeline": failure.pipeline, "run": failure.run_id, "task": failure.task}
        layout.link("Open that run", "runs", **run)


def _offer_backfill(found: Partitions, lacking: list[Partition]) -> None:
    names = list(dict.fromkeys(each.series for each in lacking))
    series = choices.one("Backfill", "series", names) if len(names) > 1 else names[0]
    lacking = [each for each in lacking if each.series == series]
    options = {k: text for k, text in lacking[0].options.items() if k != found.parameter and text}
    starting.backfill(found.task, first=lacking[0].period, last=lacking[-1].period, options=options)


def _calendars(partitions: list[Partition]) -> Iterator[str]:
    """One for each series, with a line for each month of days, or year of months."""
    length = len(partitions[0].period)
    cut, width = _LINES[length]
    # Days and months count from 1, and hours and years from 0.
    shift = 2 if length in (YEAR, HOUR) else 1
    newest_first = partitions[::-1]
    newest_first.sort(key=lambda each: each.series)
    for series, own in itertools.groupby(newest_first, lambda each: each.series):
        yield f'<div class="calendar" style="--squares: {width}"><h3>{escape(series)}</h3>'
        numbers = (f"<small>{column - shift}</small>" for column in range(2, width + 2))
        yield f"<div><span></span>{''.join(numbers)}</div>"
        for line, squares in itertools.groupby(own, lambda each: each.period[:cut]):
            yield f"<div><span>{line}{'0s' * (length == YEAR)}</span>"
            for each in reversed(list(squares)):
                column = int(each.period[cut:].lstrip("-T")) + shift
                yield f'<i {_attributes(each)} style="grid-column: {column}"></i>'
            yield "</div>"
        yield "</div>"


def _chip(partition: Partition) -> str:
    return f'<span class="chip"><i {_attributes(partition)}></i> {escape(partition.name)}</span>'


def _attributes(partition: Partition) -> str:
    rows = "" if partition.rows is None else f", {partition.rows:,} rows"
    return f'class="{partition.state}" title="{escape(partition.name)}: {partition.state}{rows}"'


@dataclass(frozen=True)
class _Check:
    # The loads that it is of.
    loads: object
    began: float
    result: Future[StaleCheck]
    # What the check before it found.
    earlier: dict[str, str] | None

    def is_outdated(self, loads: object) -> bool:
        if not self.result.done():
            return False
        age = time.monotonic() - self.began
        if self.result.exception():
            return age > _RETRY_SECONDS
        is_old = age > UNCHANGED_FOR.total_seconds()
        return is_old or loads != self.loads or self.result.result().has_code_changed()

    @property
    def stale(self) -> dict[str, str] | None:
        has_answer = self.result.done() and not self.result.exception()
        return self.result.result().stale if has_answer else self.earlier


_checks: dict[object, _Check] = {}


def _stale(table: StoredTable) -> dict[str, str] | None:
    """As far as is known. The page does not wait for a check, and is redrawn when one ends."""
    key, loads = (data_dir(), table.warehouse, table.name), (len(table.receipts), table.loaded_at)
    check, place = _checks.get(key), st.container()
    # While a backfill loads, the answer is outdated as soon as it arrives.
    has_just_ended = st.session_state.pop("stale check ended", False)
    if check is None or (check.is_outdated(loads) and not has_just_ended):
        result = in_background(lambda: stale_check.check(table.pipeline, table.name))
        earlier = check.stale if check else None
        check = _checks[key] = _Check(loads, time.monotonic(), result, earlier)
    with place:
        if not check.result.done():
            _await(check.result)
        elif error := check.result.exception():
            layout.warning(str(error))
    return check.stale


@st.fragment(run_every=1)
def _await(result: Future[StaleCheck]) -> None:
    if result.done():
        st.session_state["stale check ended"] = True
        st.rerun()
    layout.note("Looking for stale partitions…")
