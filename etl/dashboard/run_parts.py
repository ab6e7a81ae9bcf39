"""How the Overview and the Runs page show a run's status, times and tasks."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from html import escape
from urllib.parse import urlencode

import pandas as pd
import streamlit as st

from etl.core.errors import printable
from etl.dashboard import charts, layout
from etl.engine.console import counted
from etl.operate.checks import CheckResult
from etl.operate.runs import PastRun, RunSummary, TaskRun

MOST_BARS = 40
_COLORS = {
    charts.GREEN: ("ok", "succeeded", "built"),
    charts.BLUE: ("running",),
    charts.AMBER: ("overdue", "killed"),
    charts.RED: ("failing", "failed"),
}


def color(state: str) -> str:
    """Return the colour of a pipeline's health, or of the status of a run or a task."""
    return next((color for color, states in _COLORS.items() if state in states), charts.GREY)


def moment(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def text(value: str) -> str:
    """Mask secrets in a text, and escape it for HTML."""
    return escape(printable(value))


def address(run: RunSummary) -> str:
    return escape(f"runs?{urlencode({'pipeline': run.pipeline, 'run': run.id})}")


def outcomes(runs: Sequence[RunSummary]) -> str:
    """Return the HTML of a square for each run, linked to it. The newest is on the right."""
    squares = (
        f'<a href="{address(run)}" style="background: {color(run.status)}" '
        f'title="{moment(run.started)}: {run.status}"></a>'
        for run in reversed(runs)
    )
    return f'<div class="outcomes">{"".join(squares)}</div>'


def listing(runs: Sequence[RunSummary], is_whole: Callable[[RunSummary], bool]) -> None:
    """Draw a list of runs. One that is not of the whole pipeline also shows its task."""

    def result(run: RunSummary) -> str:
        return _result(run) if is_whole(run) else f"{run.task[:100]}: {_result(run)}".rstrip(": ")

    rows = (
        f'<div><a href="{address(run)}">{moment(run.started)}</a><b>{text(run.pipeline)}</b>'
        f'<span style="color: {color(run.status)}">{run.status}</span>'
        f'<span class="muted">{text(result(run))}</span></div>'
        for run in runs
    )
    st.html(f'<div class="runs">{"".join(rows)}</div>')


def _result(run: RunSummary) -> str:
    if run.error:
        return run.error.partition("\n")[0][:200]
    built = f"{run.built:,} built" if run.built else ""
    loaded = counted(run.rows_loaded, "loaded") if run.rows_loaded else ""
    offline = "offline" if run.offline else ""
    return ", ".join(filter(None, [duration(run.seconds), built, loaded, offline]))


def checks(results: Sequence[CheckResult]) -> None:
    """Draw a table of the results of checks."""
    columns = {"check": "Check", "outcome": "Result", "rows": layout.count("Rows"), "task": "Task"}
    rows = [(each.check, each.outcome, each.rows, each.task) for each in results]
    layout.table(pd.DataFrame(rows, columns=list(columns)), columns)


def timeline(run: PastRun) -> None:
    """Draw a bar for each task. If there are too many, keep the unfinished and the longest."""
    spans = [(task, *_span(run, task)) for task in run.tasks if task.started]
    total = max((start + length for _, start, length in spans), default=0) or 1
    spans.sort(key=lambda span: (span[0].status in ("built", "unchanged", "skipped"), -span[2]))
    bars = [
        f'<div><span>{text(task.task)}</span><span class="track" title="{text(task.status)}">'
        f'<i style="left: {start / total:.1%}; width: {length / total:.1%}; '
        f'background: {color(task.status)}"></i></span>'
        f'<span class="muted">{text(task.status)} {duration(length or None)}</span></div>'
        for task, start, length in sorted(spans[:MOST_BARS], key=lambda span: span[1])
    ]
    st.html(f'<div class="timeline">{"".join(bars)}</div>')


def _span(run: PastRun, task: TaskRun) -> tuple[float, float]:
    """Return a task's start within the run and its length, in seconds. A killed task's is 0."""
    started = datetime.fromisoformat(task.started or "")
    end = datetime.now(UTC) if run.status == "running" else run.ended or started
    length = (end - started).total_seconds() if task.seconds is None else task.seconds
    return max((started - run.started).total_seconds(), 0), max(length, 0)
