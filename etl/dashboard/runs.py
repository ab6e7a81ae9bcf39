"""The page of one run: what was asked, what each task did and why, its checks and its logs."""

import shlex
import time
from datetime import UTC, datetime

import pandas as pd
import streamlit as st

from etl.core.errors import EtlError, printable
from etl.core.settings import flag
from etl.core.words import plural
from etl.dashboard import choices, layout, live, run_parts, starting
from etl.operate import actions, processes, runs
from etl.operate.runs import PastRun, TaskRun

_LATEST_RUNS = 30
_MOST_ERRORS = 3
# A browser is slow to lay out more.
_LOG_CHARACTERS = 100_000
_LIVE_SECONDS = 2
# The statuses that no task's error explains.
_MEANINGS = {
    "killed": (
        "Its process died: by a kill, a crash, a lack of memory, a restart of the machine or the "
        "scheduler's time limit. The logs have what was written until then."
    ),
    "stopped": "It ended unfinished: by Ctrl-C, or because luigid gave its tasks to another run.",
    "cancelled": "It was cancelled in the dashboard. The tasks that had finished are kept.",
}


def draw() -> None:
    layout.heading("Runs", "Times are in UTC.")
    ids = {name: runs.run_ids(name) for name in runs.recorded_pipelines()}
    if not (ids := {name: own for name, own in ids.items() if own}):
        layout.no_data("etl run PIPELINE")
        return
    with layout.row():
        name = choices.one("Pipeline", "pipeline", ids, max(ids, key=lambda name: ids[name][0]))
        run_id = _choose_run(name, ids[name])
    if (run := runs.read(runs.journal_of(name, run_id))) is None:
        raise EtlError("This run's journal is empty or damaged. Choose another run.")
    with live.following(time.monotonic, _LIVE_SECONDS if run.status == "running" else None):
        _figures(run)
        _outcome(run)
        if run.tasks:
            _tasks(run)
        else:
            layout.note("No task had to run." if run.status == "succeeded" else "No task started.")


def _choose_run(pipeline: str, ids: list[str]) -> str:
    """Offer the latest runs, or those of a chosen day. A run's id starts with its day."""
    days = dict.fromkeys(run_id[:8] for run_id in ids)
    day = choices.optional("Day", "day", days, "Latest", name=lambda d: f"{d[:4]}-{d[4:6]}-{d[6:]}")
    if day:
        offered = [run_id for run_id in ids if run_id.startswith(day)]
    else:
        offered = ids[:_LATEST_RUNS]
        if (linked := st.query_params.get("run", "")) in ids:
            offered.append(linked)
    described = offered[:_LATEST_RUNS]

    def name(run_id: str) -> str:
        try:
            run = runs.summary_of(pipeline, run_id) if run_id in described else None
            started = datetime.strptime(run_id[:15], "%Y%m%dT%H%M%S")
        # It can be chosen all the same, and then the page says what is wrong with it.
        except Exception:
            return run_id
        return f"{started}, {run.status}" if run else str(started)

    return choices.one("Run", "run", offered, name=name)


def _figures(run: PastRun) -> None:
    is_running = run.status == "running"
    took = (datetime.now(UTC) - run.started).total_seconds() if is_running else run.seconds
    others = (f"{n:,} {s}" for s in ("failed", "unchanged", "skipped") if (n := run.count(s)))
    quarantined = f"{rows:,} quarantined" if (rows := run.rows("quarantined")) else ""
    layout.tiles(
        layout.tile("Status", run.status, f"on {run.host}", run_parts.color(run.status)),
        layout.tile(
            "Running for" if is_running else "Took",
            run_parts.duration(took) or "?",
            f"from {run_parts.moment(run.started)}",
        ),
        layout.tile("Tasks built", f"{run.count('built'):,}", ", ".join(others)),
        layout.tile("Rows loaded", f"{run.rows('loaded'):,}", quarantined),
    )


def _outcome(run: PastRun) -> None:
    if meaning := _MEANINGS.get(run.status):
        layout.warning(meaning)
    failed = [task for task in run.tasks if task.error]
    for task in failed[:_MOST_ERRORS]:
        layout.fault(f"{task.task}\n{task.error}"[:2000])
    if len(failed) > _MOST_ERRORS:
        more = plural(len(failed) - _MOST_ERRORS, "more task")
        layout.note(f"{more} failed. The table has them all.")
    if run.status == "succeeded":
        with layout.panel("Command"):
            _command(run)
        return
    left, right = st.columns(2)
    with left, layout.panel("Command"):
        _command(run)
    with right:
        if run.status == "running":
            _cancel(run)
        else:
            _retry(run)


def _command(run: PastRun) -> None:
    if (request := run.request) is None:
        if run.task == run.pipeline:
            layout.note("It failed before it could record its command.")
        else:
            layout.note(f"The history has only its task: {run.task}")
        return
    if request.is_from_a_command:
        layout.command([printable(word) for word in request.command])
    else:
        layout.note(f"luigi.build(), in the program {request.command[0]}")
    given = {**request.parameters, **request.options}
    options = [
        flag(name) if value is True else f"{flag(name)}={shlex.quote(_option_text(value))}"
        for name, value in given.items()
        if value
    ]
    # A backfill's own task only repeats the command.
    if request.task != actions.BACKFILL_TASK:
        layout.note(" ".join(["Task and options:", request.task, *options]))


def _option_text(value: object) -> str:
    return ",".join(value) if isinstance(value, list) else str(value)


def _cancel(run: PastRun) -> None:
    with layout.panel("Cancel", "finished tasks are kept, and nothing half done is published"):
        if reason := processes.why_not_cancellable(run):
            layout.note(reason)
        elif st.button("Cancel this run", key=f"cancel {run.id}"):
            try:
                processes.cancel(run)
            # The page is redrawn within seconds, and the refusal has to outlast that.
            except EtlError as error:
                st.session_state[f"refusal {run.id}"] = str(error)
            st.rerun()
        if refusal := st.session_state.get(f"refusal {run.id}"):
            layout.fault(refusal)


def _retry(run: PastRun) -> None:
    with layout.panel("Retry", "runs what is still missing or out of date"):
        if command := actions.retry(run):
            starting.offer("Retry", command, key=f"retry {run.id}")
        else:
            layout.note("The history does not have all its options. Give the command again.")


def _tasks(run: PastRun) -> None:
    with layout.panel("Log"):
        _log(run)
    if started := sum(bool(task.started) for task in run.tasks):
        detail = f"the unfinished and the longest of {started:,} tasks"
        with layout.panel("Timeline", detail if started > run_parts.MOST_BARS else ""):
            run_parts.timeline(run)
    with layout.panel("Tasks"):
        rows = pd.DataFrame(map(_task_row, run.tasks))
        columns = {
            "task": "Task",
            "status": "Status",
            "reason": "Why it ran",
            "seconds": st.column_config.NumberColumn("Took", format="%.1f s"),
            "loaded": layout.count("Rows loaded"),
            "quarantined": layout.count("Quarantined"),
            "error": "Error",
        }
        layout.table(
            rows, {k: v for k, v in columns.items() if rows[k].notna().any()}, placeholder=""
        )
    if results := [result for task in run.tasks for result in task.check_results()]:
        with layout.panel("Checks", "those that found something come first"):
            run_parts.checks(sorted(results, key=lambda result: result.passed))


def _task_row(task: TaskRun) -> dict[str, object]:
    skipped = "nothing to build" if task.status == "skipped" else None
    return {
        "task": task.task,
        "status": task.status,
        "reason": task.reason or skipped,
        "seconds": task.seconds,
        "loaded": task.rows.get("loaded"),
        "quarantined": task.rows.get("quarantined"),
        "error": task.error.partition("\n")[0] if task.error else None,
    }


def _log(run: PastRun) -> None:
    if not (logged := {task.task: task for task in runs.tasks_with_logs(run)}):
        layout.note("No task has printed or logged anything, or the logs have been pruned.")
        return
    # By default, show the first task that failed, or else the latest.
    by_relevance = [t for t in logged.values() if t.error] or [*reversed(logged.values())]
    chosen = choices.optional("Task", "task", logged, by_relevance[0].task, name=printable)
    task = logged[chosen or by_relevance[0].task]
    log = printable(runs.log_of(run, task.task)).rstrip()
    layout.note(f"Status: {task.status}." + (task.reason and f" Why it ran: {task.reason}."))
    if len(log) > _LOG_CHARACTERS:
        layout.note(f"The log is cut. `etl history {run.pipeline} --logs` prints it whole.")
    shown = log[-_LOG_CHARACTERS:]
    is_long = shown.count("\n") > 20 or len(shown) > 3000
    # Scroll to the end, where a traceback is and new lines come.
    with st.container(height=420 if is_long else "content", border=False, autoscroll=is_long):
        layout.code(shown)
