"""`etl status`"""

import contextlib
from dataclasses import asdict
from typing import Annotated

import typer

from etl.cli.environments import Env
from etl.cli.output import Json, local, print_json, print_table
from etl.core import run
from etl.core.errors import EtlError, printable
from etl.operate import environments, quarantined, schedule, stored
from etl.operate.status import Status, ago, known_pipelines, package_of, status_of

NO_RUNS = "Nothing has run in this data folder yet. Try `etl run PIPELINE`, or `etl demo`."


def status(
    alert: Annotated[
        bool, typer.Option("--alert", help="Send an alert if a pipeline's health has changed.")
    ] = False,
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
        states = [status_of(name, pipeline) for name, pipeline in pipelines.items()]
        is_any_running = any(state.running for state in states)
        found = []
        for state in states:
            package = package_of(state.pipeline, pipelines[state.pipeline])
            rows = quarantined.count_rows(package)
            _add_warnings(state, package, rows, is_any_running=is_any_running)
            found.append((state, rows))
        delivered = [schedule.tick(*each) for each in pipelines.items() if alert]
    if as_json:
        print_json([{**asdict(state), "rows_quarantined": rows} for state, rows in found])
    elif not found:
        print(NO_RUNS)
    else:
        _print_statuses(found)
    if any(state.needs_attention for state, _ in found) or not all(delivered):
        raise typer.Exit(1)


def _add_warnings(state: Status, package: str, rows: int | None, *, is_any_running: bool) -> None:
    """Add what the history does not tell. The scheduler skips these, since they are slow."""
    if rows is None:
        state.warnings.append(quarantined.DAMAGED)
    # A warehouse that is down has made the last run fail already.
    with contextlib.suppress(EtlError):
        state.warnings.extend(stored.describe_stale(stored.stale_partitions(package)))
        # A load may hold DuckDB's lock for long, and monitoring should not have to wait for it.
        if not is_any_running:
            state.warnings.extend(stored.describe_lost(package))


def _print_statuses(found: list[tuple[Status, int | None]]) -> None:
    print_table(
        ["pipeline", "health", "last success", "new data", "quarantined", "next run"],
        [
            [
                state.pipeline,
                f"{state.health}, running" if state.running else state.health,
                ago(state.last_success),
                ago(state.new_data),
                "?" if rows is None else f"{rows:,}",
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
