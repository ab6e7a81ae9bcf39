"""`etl status` and `etl history`"""

import contextlib
import itertools
from dataclasses import asdict
from typing import Annotated

import typer

from etl.cli.environments import Env
from etl.cli.output import Json, local, print_json, print_table
from etl.core import run
from etl.core.errors import EtlError, printable
from etl.engine.console import counted
from etl.engine.definition import pipeline_of
from etl.operate import environments, runs, schedule, stored
from etl.operate.pipelines import Pipeline
from etl.operate.status import Status, ago, known_pipelines, quarantined_rows, status_of

_NO_RUNS = "Nothing has run in this data folder yet. Try `etl run PIPELINE`, or `etl demo`."


def status(
    alert: Annotated[bool, typer.Option("--alert", help="Alert on a change of health.")] = False,
    env: Env = None,
    as_json: Json = False,
) -> None:
    """Show each pipeline's health. Exits 1 if one is failing or overdue.

    Example: etl status --json
    """
    with run.pinned() as this_run:
        environments.require_known()
        if alert and this_run.options.env:
            raise EtlError("An environment sends no alert. Leave out --alert, or the environment.")
        pipelines = known_pipelines()
        found = [(_status(*each), quarantined_rows(*each)) for each in pipelines.items()]
        delivered = [schedule.tick(*each) for each in pipelines.items() if alert]
    if as_json:
        print_json([{**asdict(state), "rows_quarantined": rows} for state, rows in found])
    elif not found:
        print(_NO_RUNS)
    else:
        print_table(
            ["pipeline", "health", "last success", "new data", "quarantined", "next run"],
            [
                [
                    state.pipeline,
                    f"{state.health}, running" if state.running else state.health,
                    ago(state.last_success),
                    ago(state.new_data),
                    f"{rows:,}",
                    local(state.next_run),
                ]
                for state, rows in found
            ],
        )
        for state, _ in found:
            if state.reason:
                print(printable(f"\n{state.pipeline}: {state.reason}"))
            if state.warnings:
                lines = (f"\n{state.pipeline}: warning: {warning}" for warning in state.warnings)
                print(printable("".join(lines)))
    if any(state.needs_attention for state, _ in found) or not all(delivered):
        raise typer.Exit(1)


def _status(name: str, pipeline: Pipeline) -> Status:
    """With its stale partitions, which the scheduler spares itself looking for."""
    found = status_of(name, pipeline)
    owner = pipeline_of(pipeline.task.partition(":")[0]) if pipeline.task else name
    # A warehouse that is down has made the last run fail already.
    with contextlib.suppress(EtlError):
        found.stale.extend(stored.describe_stale(stored.stale_partitions(owner)))
    found.warnings.extend(found.stale)
    return found


def history(
    pipelines: Annotated[list[str] | None, typer.Argument(help="Default: all.")] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="How many runs. Default: 10, or 1 with --logs.")
    ] = None,
    logs: Annotated[
        bool, typer.Option("--logs", help="With each task's output and traceback.")
    ] = False,
    env: Env = None,
    as_json: Json = False,
) -> None:
    """List past runs with their tasks, newest first.

    Example: etl history taxi --logs
    """
    usual_limit = 1 if logs else 10
    with run.pinned():
        environments.require_known()
        if unknown := set(pipelines or []) - known_pipelines().keys():
            raise EtlError(f"No pipeline {min(unknown)} has run here. `etl status` lists them.")
        found = list(itertools.islice(runs.past_runs(*pipelines or []), limit or usual_limit))
        if as_json:
            print_json([_as_json(past, logs=logs) for past in found])
            return
        for number, past in enumerate(found):
            print("\n" * bool(number) + printable(_describe(past)))
            if logs:
                _print_logs(past)
    if not found:
        print(_NO_RUNS)


def _as_json(past: runs.PastRun, *, logs: bool) -> dict[str, object]:
    fields = asdict(past)
    for task in fields["tasks"] if logs else ():
        task["log"] = runs.log_of(past, task["task"])
    return {**fields, "seconds": past.seconds}


def _print_logs(past: runs.PastRun) -> None:
    """Those of failed tasks come last, where the terminal leaves them in view."""
    tasks = sorted(runs.tasks_with_logs(past), key=lambda task: task.status == "failed")
    for task in tasks:
        log = runs.log_of(past, task.task).rstrip()
        print(printable(f"\n--- {task.task}, {task.status} ---\n{log}"))
    if not tasks:
        print("\nThis run has no logs. `--limit 10` shows those of earlier runs too.")


def _describe(past: runs.PastRun) -> str:
    took = "" if past.seconds is None else f" in {past.seconds:.1f} s"
    lines = [f"{local(past.started)}  {past.pipeline}  {past.status}{took}  {past.task}"]
    lines[0] += "  (offline)" if past.offline else ""
    for task in past.tasks:
        details = [counted(count, kind) for kind, count in task.rows.items()]
        checks = task.checks or []
        if checks:
            details.append(f"{sum(c['passed'] for c in checks)} of {len(checks)} checks passed")
        if task.seconds is not None:
            details.append(f"{task.seconds:.1f} s")
        lines.append(f"  {task.status:<9} {task.task}  {', '.join(details)}".rstrip())
        notes = [
            f"{c['check']}: {c['failed']:,} failed ({c['action']})"
            for c in checks
            if not c["passed"]
        ]
        lines += [f"            {line}" for line in notes + (task.error or "").splitlines()]
    if not past.tasks and past.status == "succeeded":
        lines.append("  nothing to do")
    return "\n".join(lines)
