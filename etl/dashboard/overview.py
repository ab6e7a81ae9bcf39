"""The first page: how each pipeline is doing."""

import contextlib
import functools
import time
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

import pandas as pd
import streamlit as st

from etl.core.errors import EtlError
from etl.core.settings import data_dir
from etl.dashboard import layout, live, run_parts, stale
from etl.dashboard.live import Background
from etl.engine.console import counted
from etl.operate import actions, runs, schedule, stored
from etl.operate.pipelines import Pipeline, configured, is_last_task
from etl.operate.quarantined import DAMAGED, count_rows
from etl.operate.runs import RunSummary, summaries
from etl.operate.status import Status, ago, known_pipelines, package_of, status_of

RUNS_EACH = 15
_LISTED_EACH, _LISTED = 5, 20
_POLL_SECONDS = 5
# Slow figures are worked out again after a run, or after this long.
_KEPT_SECONDS = 600
_PATIENCE_SECONDS = 0.15


def draw() -> None:
    layout.heading("Overview", "Times are in UTC.")
    quarantined, lost = _slow_figures(data_dir())
    version = runs.activity(), time.time() // _KEPT_SECONDS
    quarantined.refresh(_count_quarantined, version, _PATIENCE_SECONDS)

    def state() -> object:
        return runs.activity(), quarantined.value, lost.value, stale.warnings()

    with live.following(state, _POLL_SECONDS):
        _pipelines(quarantined.value, lost.value)
    # These start last, so that they do not slow the drawing.
    lost.refresh(_find_lost, version)
    stale.refresh()


def _pipelines(quarantined: dict[str, int | None], lost: dict[str, list[str]]) -> None:
    place, tiles, recent = st.container(), {}, []
    known, settings = known_pipelines(), configured()
    for name, pipeline in known.items():
        # One pipeline's damaged history leaves the others in view.
        with layout.section():
            status, newest = status_of(name, pipeline), list(islice(summaries(name), RUNS_EACH))
            notes = [*_freshness(status), *_next_run(status, pipeline)]
            if (rows := quarantined.get(name, 0)) is None:
                layout.warning(f"{name}: {DAMAGED}")
            notes += [counted(rows, "quarantined")] if rows else []
            notes += ["not in the settings"] if settings and name not in settings else []
            tiles[not status.needs_attention, name] = _tile(status, notes, newest)
            # The newest of each, so that a frequent pipeline does not crowd out the rest.
            recent += newest[:_LISTED_EACH]
            stale_warnings = stale.warnings().get(package_of(name, pipeline), [])
            _notices(status, [*stale_warnings, *lost.get(name, [])])
    place.html(f'<div class="pipelines">{"".join(tiles[key] for key in sorted(tiles))}</div>')
    if recent:
        with layout.panel("Recent runs"):
            _recent(sorted(recent, key=lambda run: run.started, reverse=True)[:_LISTED], known)
    else:
        layout.no_data("etl run" if settings else "etl run PIPELINE")
    if actions.startable():
        layout.link("Plan, run, force or backfill a pipeline", "actions")


def _tile(status: Status, notes: list[str], newest: list[RunSummary]) -> str:
    label = f"{status.pipeline}, running" if status.running else status.pipeline
    tile = layout.tile(label, status.health, "\n".join(notes), run_parts.color(status.health))
    return f"{tile.removesuffix('</div>')}{run_parts.outcomes(newest)}</div>"


def _freshness(status: Status) -> list[str]:
    success = f"succeeded {ago(status.last_success)}" if status.last_success else "no success yet"
    return [success, f"new data {ago(status.new_data)}"] if status.new_data else [success]


def _next_run(status: Status, pipeline: Pipeline) -> list[str]:
    retry = None if status.running else schedule.pending_retry(status.pipeline, pipeline)
    times = {"retry": retry, "next run": status.next_run}
    return [f"{what} {_day_and_time(at)}" for what, at in times.items() if at]


def _day_and_time(at: datetime) -> str:
    year = "" if at.year == datetime.now(UTC).year else f" {at.year}"
    return f"{at:%a} {at.day} {at:%b}{year}, {at:%R}"


def _notices(status: Status, more_warnings: list[str]) -> None:
    name = status.pipeline
    if status.health == "overdue":
        layout.warning(f"{name}: {status.reason}")
    elif status.health == "failing":
        layout.fault(f"{name}: {status.reason[:1000]}")
        layout.link(
            f"See why {name} failed, and retry", "runs", pipeline=name, run=status.failed_run or ""
        )
    if warnings := [*status.warnings, *more_warnings]:
        layout.warning("\n".join(f"{name}: {warning}" for warning in warnings))


def _recent(recent: list[RunSummary], known: dict[str, Pipeline]) -> None:
    def is_whole(run: RunSummary) -> bool:
        pipeline = known.get(run.pipeline, Pipeline())
        return not run.other_options and is_last_task(run.pipeline, pipeline, run.family)

    run_parts.listing(recent, is_whole)
    columns = ["started", "pipeline", "task", "status", "seconds", "built", "rows_loaded", "error"]
    rows = [[getattr(run, column) for column in columns] for run in recent]
    layout.download(pd.DataFrame(rows, columns=columns))


@functools.cache
def _slow_figures(
    folder: Path,
) -> tuple[Background[dict[str, int | None]], Background[dict[str, list[str]]]]:
    """Return the quarantined rows and the lost tables. The latter may have to wait for a load."""
    return Background({}), Background({})


def _count_quarantined() -> dict[str, int | None]:
    return {name: count_rows(package_of(name, each)) for name, each in known_pipelines().items()}


def _find_lost() -> dict[str, list[str]]:
    found = {}
    for name, pipeline in known_pipelines().items():
        # The Tables page says why a warehouse cannot be reached.
        with contextlib.suppress(EtlError):
            if warnings := stored.describe_lost(package_of(name, pipeline)):
                found[name] = warnings
    return found
