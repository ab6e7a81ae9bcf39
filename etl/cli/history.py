"""`etl history`"""

import itertools
from dataclasses import asdict
from typing import Annotated

import typer

from etl.cli.environments import Env
from etl.cli.output import Json, local, print_json
from etl.cli.status import NO_RUNS
from etl.core import run
from etl.core.errors import EtlError, printable
from etl.core.words import plural
from etl.engine.console import counted
from etl.operate import environments, runs
from etl.operate.status import known_pipelines


def history(
    pipelines: Annotated[
        list[str] | None, typer.Argument(help="The pipelines whose runs to list. Default: all.")
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="How many runs to list. Default: 10, or 1 with --logs."
        ),
    ] = None,
    logs: Annotated[
        bool, typer.Option("--logs", help="Also print each task's output and traceback.")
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
            if number:
                print()
            print(printable(_describe(past)))
            if logs:
                _print_logs(past)
    if not found:
        print(NO_RUNS)


def _as_json(past: runs.PastRun, *, logs: bool) -> dict[str, object]:
    fields = asdict(past)
    for task in fields["tasks"] if logs else ():
        task["log"] = runs.log_of(past, task["task"])
    return {**fields, "seconds": past.seconds}


def _print_logs(past: runs.PastRun) -> None:
    """Print each task's log. Failed tasks come last, so that they stay on the screen."""
    tasks = sorted(runs.tasks_with_logs(past), key=lambda task: task.status == "failed")
    for task in tasks:
        log = runs.log_of(past, task.task).rstrip()
        print(printable(f"\n--- {task.task}, {task.status} ---\n{log}"))
    if not tasks:
        print("\nThis run has no logs. `--limit 10` shows those of earlier runs too.")


def _describe(past: runs.PastRun) -> str:
    took = "" if past.seconds is None else f" in {past.seconds:.1f} s"
    offline = "  (offline)" if past.offline else ""
    lines = [f"{local(past.started)}  {past.pipeline}  {past.status}{took}  {past.task}{offline}"]
    for task in past.tasks:
        lines += _describe_task(task)
    if not past.tasks and past.status == "succeeded":
        lines.append("  nothing to do")
    return "\n".join(lines)


def _describe_task(task: runs.TaskRun) -> list[str]:
    details = [counted(count, kind) for kind, count in task.rows.items()]
    results = task.check_results()
    broken = [result for result in results if not result.passed]
    # A task may publish and then fail, as a folder's load does for a bad file. Its results are then
    # those of the published rows, and a count of them would hide the check that failed.
    if results and task.status != "failed":
        details.append(f"{len(results) - len(broken)} of {plural(len(results), 'check')} passed")
    if task.seconds is not None:
        details.append(f"{task.seconds:.1f} s")
    notes = [f"{result.check}: {result.rows:,} failed ({result.action})" for result in broken]
    notes += (task.error or "").splitlines()
    heading = f"  {task.status:<9} {task.task}  {', '.join(details)}".rstrip()
    return [heading, *(f"            {note}" for note in notes)]
