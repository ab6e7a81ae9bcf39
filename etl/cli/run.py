"""`etl run`"""

import contextlib
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import luigi
import typer
from luigi.task import flatten

from etl.cli.environments import Env
from etl.cli.output import Json, print_json
from etl.cli.targets import Force, Targets, known_tasks, parse
from etl.core.errors import EtlError, printable
from etl.core.log import log
from etl.core.run import Run, RunOptions, pinned
from etl.engine import command, error_text, journal, run_result
from etl.engine.console import HELD_ELSEWHERE, counted, describe_error, exit_interrupted
from etl.engine.walk import Walk
from etl.operate import environments, runs
from etl.operate.pipelines import Job
from etl.operate.schedule import limit_own_time
from etl.operate.status import is_whole_pipeline
from etl.storage.files import File
from etl.warehouse.table import Table

_OUTCOMES = ("built", "unchanged", "skipped")


def run(
    targets: Targets = None,
    force: Force = None,
    allow_shrink: Annotated[
        list[str] | None,
        typer.Option(metavar="TASK", help="Accept a sharp drop in this task's rows, this once."),
    ] = None,
    same_source: Annotated[
        list[str] | None,
        typer.Option(metavar="TASK", help="Keep this fetch's cursor: its source has only moved."),
    ] = None,
    start_over: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TASK",
            help="Start this task afresh. Its old batches and tables are kept under dated names.",
        ),
    ] = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Build from the raw layer, and contact no source.")
    ] = False,
    workers: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="How many tasks to run at once.")
    ] = None,
    unattended: Annotated[
        bool, typer.Option("--unattended", help="Run as `etl schedule` does, with the time limit.")
    ] = False,
    env: Env = None,
    as_json: Json = False,
) -> None:
    """Run pipelines through Luigi, and sum up what they did.

    Example: etl run mlb --team Mets --season 2024 --force FetchRoster
    """
    jobs, options = parse(targets, unattended=unattended, env=env)
    run_options = RunOptions.given(
        force=known_tasks(force, jobs),
        allow_shrink=known_tasks(allow_shrink, jobs),
        same_source=known_tasks(same_source, jobs),
        start_over=known_tasks(start_over, jobs),
        offline=offline,
    )
    if unattended:
        limit_own_time(jobs[0].name, jobs[0].settings)
    command.configure()
    summaries = [run_job(job, options, workers, run_options) for job in jobs]
    if as_json:
        print_json(summaries)
    else:
        print("\n".join(["", *map(_as_text, summaries)]))
    succeeded = all(summary["status"] == "succeeded" for summary in summaries)
    ran = {task.task.partition("(")[0] for summary in summaries for task in summary["tasks"]}
    if succeeded and (absent := set(force or []) - ran):
        raise EtlError(f"{min(absent)} was not forced: it is not among the tasks of this run.")
    raise typer.Exit(0 if succeeded else 1)


def run_job(
    job: Job,
    options: dict[str, str] | None = None,
    workers: int | None = None,
    run_options: RunOptions | None = None,
) -> dict[str, Any]:
    """Run one pipeline, and return its summary."""
    with pinned(replace(run_options or RunOptions.given(), pipeline=job.name)) as this_run:
        return _run_job(this_run, job, options, workers)


def _run_job(
    this_run: Run, job: Job, options: dict[str, str] | None, workers: int | None
) -> dict[str, Any]:
    began = this_run.started
    graph: list[luigi.Task] = []
    fault = None
    try:
        task = job.task(options)
        # With --force, this would drop what an earlier pipeline of this command has just built.
        if this_run.options.env and not this_run.options.force:
            environments.drop_needless_copies()
        luigi.build([task], workers=workers or job.settings.workers)
        ended = run_result.conclude(this_run)
        succeeded = bool(ended and ended.status == "succeeded")
        if succeeded:
            graph = Walk.of_run().graph(task)
        elif ended and ended.status == "unfinished":
            fault = HELD_ELSEWHERE
    except KeyboardInterrupt:
        exit_interrupted()
    # Whatever is wrong with one pipeline, even its syntax, the others still run.
    except Exception as error:
        fault = error_text.summary(error)
        log.error("%s", describe_error(error))
        # A typing mistake on the command line says nothing about the pipeline's health.
        if not (options or this_run.options.offline) and is_whole_pipeline(job):
            with contextlib.suppress(OSError):
                runs.record_failure(job.name, began, fault, error_text.trace(error))
        succeeded = False
    journal.wait_until_closed()
    recorded = runs.read(Path(this_run.journal)) if this_run.journal else None
    tasks = recorded.tasks if recorded else []
    built, unchanged, skipped = (sum(t.status == s for t in tasks) for s in _OUTCOMES)
    outputs = map(_describe_output, flatten([task.output() for task in graph]))
    return {
        "pipeline": job.name,
        "status": "succeeded" if succeeded else "failed",
        "built": built,
        "unchanged": unchanged,
        "skipped": max(skipped, len(graph) - built - unchanged),
        "rows_loaded": recorded.rows("loaded") if recorded else 0,
        "rows_quarantined": recorded.rows("quarantined") if recorded else 0,
        "seconds": round((datetime.now(UTC) - began).total_seconds(), 3),
        "outputs": list(dict.fromkeys(filter(None, outputs))),
        "error": next((task.error for task in tasks if task.error), fault),
        "tasks": tasks,
    }


def _describe_output(target: object) -> str | None:
    """Name a table or a report for the summary. Returns None for any other output."""
    if isinstance(target, Table):
        warehouse = target.warehouse if target.is_own else target.warehouse.production
        return f"{target.name} in {warehouse}"
    return str(target) if isinstance(target, File) and target.is_report else None


def heading(summary: dict[str, Any]) -> str:
    """Return the first line of a run's summary."""
    counts = [f"{summary[outcome]} {outcome}" for outcome in _OUTCOMES]
    counts += [
        counted(summary[f"rows_{kind}"], kind)
        for kind in ("loaded", "quarantined")
        if summary[f"rows_{kind}"]
    ]
    outcome = f"{summary['pipeline']} {summary['status']} in {summary['seconds']:.1f} s"
    return f"{outcome}: {', '.join(counts)}"


def _causes(summary: dict[str, Any]) -> list[str]:
    """The first lines of a run's error or, if several tasks failed, of each one's."""
    named = [f"{task.task}: {task.error}" for task in summary["tasks"] if task.error]
    errors = named if len(named) > 1 else [summary["error"] or ""]
    return [line for error in errors for line in error.splitlines()[:2] if line]


def _as_text(summary: dict[str, Any]) -> str:
    details = summary["outputs"] or _causes(summary)
    if len(details) > 12:
        details = [*details[:11], f"and {len(details) - 11} more"]
    return printable("\n  ".join([heading(summary), *details]))
