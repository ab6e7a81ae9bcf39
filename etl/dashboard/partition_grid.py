"""The grid of a table's partitions, on the Tables page."""

import itertools
from collections import Counter
from collections.abc import Iterator
from html import escape
from typing import get_args

import pandas as pd
import streamlit as st

from etl.core.errors import printable
from etl.core.words import plural
from etl.dashboard import choices, layout, stale, starting
from etl.operate.partition_states import DAY, HOUR, MONTH, YEAR, Partition, Partitions, State
from etl.operate.tables import StoredTable

# More would slow the browser. The download has them all.
MOST_SQUARES = 5000
# For each length of period: the length of the text that names a line, and the squares in a line.
_LINES = {YEAR: (3, 10), MONTH: (YEAR, 12), DAY: (MONTH, 31), HOUR: (DAY, 24)}


def show(table: StoredTable, found: Partitions) -> None:
    """Draw the grid, list the partitions that are not present, and offer to build them."""
    stale_loads = stale.partitions_of((table.pipeline, table.name))
    partitions = found.with_stale(stale_loads or {})
    counts = Counter(each.state for each in partitions)
    figures = {state: f"{counts[state]:,}" for state in get_args(State)}
    if stale_loads is None:
        figures["stale"] = "?"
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
    """Draw the error of the last partition that has failed, with a link to its run."""
    failure = next((each.failure for each in reversed(partitions) if each.failure), None)
    if failure:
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
    """Yield the HTML of a calendar for each series. A line is a month of days, for example."""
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
            title = f"{line}0s" if length == YEAR else line
            yield f"<div><span>{title}</span>"
            for each in reversed(list(squares)):
                column = int(each.period[cut:].lstrip("-T")) + shift
                yield f'<i {_attributes(each)} style="grid-column: {column}"></i>'
            yield "</div>"
        yield "</div>"


def _chip(partition: Partition) -> str:
    return f'<span class="chip"><i {_attributes(partition)}></i> {escape(partition.name)}</span>'


def _attributes(partition: Partition) -> str:
    rows = "" if partition.rows is None else f", {plural(partition.rows, 'row')}"
    return f'class="{partition.state}" title="{escape(partition.name)}: {partition.state}{rows}"'
