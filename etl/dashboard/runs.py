"""The Runs page: what `etl status` and `etl history` print."""

from itertools import islice

import altair as alt
import pandas as pd
import streamlit as st

from etl.core.errors import printable
from etl.dashboard import charts, layout
from etl.operate.pipelines import Pipeline
from etl.operate.runs import PastRun, past_runs
from etl.operate.status import Status, ago, known_pipelines, quarantined_rows, status_of

RUNS_EACH = 20

_HEALTH = {"ok": charts.GREEN, "failing": charts.RED, "overdue": charts.AMBER}
_ENDINGS = {
    "succeeded": charts.GREEN,
    "running": charts.BLUE,
    "stopped": charts.GREY,
    "killed": charts.AMBER,
    "failed": charts.RED,
}
_SECONDS = st.column_config.NumberColumn("Took", format="%.1f s")


def draw() -> None:
    pipelines = known_pipelines()
    statuses = [status_of(name, pipeline) for name, pipeline in pipelines.items()]
    layout.heading("Runs", "Times are in UTC.")
    if statuses:
        layout.tiles(*(_tile(status, pipelines[status.pipeline]) for status in statuses))
    for status in statuses:
        if status.needs_attention:
            layout.fault(f"{status.pipeline}: {status.reason[:1000]}")
        for warning in status.warnings:
            st.text(printable(f"{status.pipeline}: warning: {warning}"))
    # The newest of each pipeline, so that a frequent one does not crowd out the rest.
    runs = [run for name in pipelines for run in islice(past_runs(name), RUNS_EACH)]
    if not runs:
        layout.no_data("etl run PIPELINE")
        return
    runs.sort(key=lambda run: run.started, reverse=True)
    rows = pd.DataFrame(map(_summary, runs))
    left, right = st.columns([3, 2])
    with left, layout.panel("Recent runs"):
        columns = {
            "started": st.column_config.DatetimeColumn("Started", format="YYYY-MM-DD HH:mm:ss"),
            "pipeline": "Pipeline",
            "status": "Status",
            "seconds": _SECONDS,
            "built": "Tasks built",
            "loaded": layout.count("Rows loaded"),
        }
        layout.table(rows, columns, height=215)
    with right, layout.panel("Outcomes", "newest on the right"):
        _outcomes(rows)
    with layout.panel("Tasks of a run"):
        _tasks(runs)


def _tile(status: Status, pipeline: Pipeline) -> str:
    notes = [f"succeeded {ago(status.last_success)}" if status.last_success else "no success yet"]
    if status.new_data:
        notes.append(f"new data {ago(status.new_data)}")
    if quarantined := quarantined_rows(status.pipeline, pipeline):
        notes.append(f"{quarantined:,} in quarantine")
    if status.next_run:
        notes.append(f"next run {status.next_run:%a %R}")
    label = f"{status.pipeline}, running" if status.running else status.pipeline
    return layout.tile(
        label, status.health, "\n".join(notes), _HEALTH.get(status.health, charts.GREY)
    )


def _summary(run: PastRun) -> dict[str, object]:
    return {
        "started": run.started.replace(tzinfo=None),
        "pipeline": run.pipeline,
        "status": run.status,
        "seconds": run.seconds,
        "built": run.count("built"),
        "loaded": run.rows("loaded"),
    }


def _outcomes(rows: pd.DataFrame) -> None:
    rows = rows.assign(back=rows.groupby("pipeline").cumcount())
    scale = alt.Scale(domain=list(_ENDINGS), range=list(_ENDINGS.values()))
    squares = (
        alt.Chart(rows)
        .mark_square(size=200, opacity=1)
        .encode(
            alt.X("back:O", axis=None).scale(domain=[*range(RUNS_EACH)], reverse=True),
            alt.Y("pipeline:N", title=None),
            alt.Color("status:N", title=None, scale=scale).legend(orient="bottom", columns=3),
            tooltip=["pipeline", "status", alt.Tooltip("started:T", format="%Y-%m-%d %H:%M")],
        )
    )
    charts.show(squares, 215)


def _tasks(runs: list[PastRun]) -> None:
    by_id = {f"{run.pipeline}, started {run.started:%F %T.%f}"[:-3]: run for run in runs}
    busy = next((index for index, run in enumerate(by_id.values()) if run.tasks), 0)
    run = by_id[st.selectbox("Run", list(by_id), busy, label_visibility="collapsed")]
    if not run.tasks:
        st.text("No task had to run." if run.status == "succeeded" else "No task has started.")
        return
    rows = pd.DataFrame(
        [
            (t.task, t.status, t.seconds, t.rows.get("loaded"), t.rows.get("quarantined"))
            for t in run.tasks
        ],
        columns=["task", "status", "seconds", "loaded", "quarantined"],
    )
    columns = {
        "task": "Task",
        "status": "Status",
        "seconds": _SECONDS,
        "loaded": layout.count("Rows loaded"),
        "quarantined": layout.count("Quarantined"),
    }
    layout.table(rows, columns, placeholder="")
    for task in [task for task in run.tasks if task.error][:10]:
        layout.fault(f"{task.task}\n{task.error}")
