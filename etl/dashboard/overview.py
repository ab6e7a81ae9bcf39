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
from etl.dashboard import layout, live, run_parts
from etl.dashboard.live import Lagging
from etl.engine.console import counted
from etl.operate import actions, processes, schedule
from etl.operate.pipelines import Pipeline, configured, is_last_task
from etl.operate.runs import RunSummary, summaries
from etl.operate.status import Status, ago, known_pipelines, package_of, quarantined_rows, status_of
from etl.warehouse import catalog
from etl.warehouse.base import Warehouse

RUNS_EACH = 15
_LISTED_EACH, _LISTED = 5, 20
_LOOK_SECONDS = 5
# Slow figures are worked out again after a run, or after this long.
_KEPT_SECONDS = 600
_PATIENCE_SECONDS = 0.15


def draw() -> None:
    layout.heading("Overview", "Times are in UTC.")
    quarantined, warnings = _slow_figures(data_dir())
    version = _newest_runs(), time.time() // _KEPT_SECONDS
    quarantined.refresh(version, _PATIENCE_SECONDS)
    with live.following(lambda: (_newest_runs(), quarantined.value, warnings.value), _LOOK_SECONDS):
        _pipelines(quarantined.value, warnings.value)
    warnings.refresh(version)


def _pipelines(quarantined: dict[str, int | None], warnings: dict[str, list[str]]) -> None:
    place, tiles, recent = st.container(), {}, []
    known, settings = known_pipelines(), configured()
    for name, pipeline in known.items():
        # One pipeline's damaged history leaves the others in view.
        with layout.section():
            status, runs = status_of(name, pipeline), list(islice(summaries(name), RUNS_EACH))
            notes = [*_freshness(status), *_next_run(status, pipeline)]
            if (rows := quarantined.get(name, 0)) is None:
                layout.warning(f"{name}: a quarantine file is damaged. `etl verify` names it.")
            notes += [counted(rows, "quarantined")] if rows else []
            notes += ["not in the settings"] if settings and name not in settings else []
            tiles[not status.needs_attention, name] = _tile(status, notes, runs)
            # The newest of each, so that a frequent pipeline does not crowd out the rest.
            recent += runs[:_LISTED_EACH]
            _notices(status, warnings.get(name, []))
    place.html(f'<div class="pipelines">{"".join(tiles[key] for key in sorted(tiles))}</div>')
    if recent:
        with layout.panel("Recent runs"):
            _recent(sorted(recent, key=lambda run: run.started, reverse=True)[:_LISTED], known)
    else:
        layout.no_data("etl run" if settings else "etl run PIPELINE")
    if actions.startable():
        layout.link("Plan, run, force or backfill a pipeline", "actions")


def _tile(status: Status, notes: list[str], runs: list[RunSummary]) -> str:
    label = f"{status.pipeline}, running" if status.running else status.pipeline
    tile = layout.tile(label, status.health, "\n".join(notes), run_parts.color(status.health))
    return f"{tile.removesuffix('</div>')}{run_parts.outcomes(runs)}</div>"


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


def _recent(runs: list[RunSummary], known: dict[str, Pipeline]) -> None:
    def is_whole(run: RunSummary) -> bool:
        pipeline = known.get(run.pipeline, Pipeline())
        return not run.other_options and is_last_task(run.pipeline, pipeline, run.family)

    run_parts.listing(runs, is_whole)
    columns = ["started", "pipeline", "task", "status", "seconds", "built", "rows_loaded", "error"]
    layout.download(pd.DataFrame([[getattr(r, c) for c in columns] for r in runs], columns=columns))


def _newest_runs() -> tuple[object, ...]:
    """Changes when a run begins or ends."""
    newest: list[object] = []
    for name in known_pipelines():
        try:
            newest += [(run.id, run.status) for run in islice(summaries(name), _LISTED_EACH)]
        # The pipeline's own section says what is wrong.
        except Exception:
            newest.append(None)
    return tuple(newest)


@functools.cache
def _slow_figures(
    folder: Path,
) -> tuple[Lagging[dict[str, int | None]], Lagging[dict[str, list[str]]]]:
    """Both open a file or more for each partition."""
    return Lagging(_count_quarantined, {}), Lagging(_find_warnings, {}, pause_seconds=60)


def _count_quarantined() -> dict[str, int | None]:
    """None for a pipeline with a file that cannot be read."""
    counts: dict[str, int | None] = dict.fromkeys(pipelines := known_pipelines())
    for name, pipeline in pipelines.items():
        with contextlib.suppress(EtlError, OSError, ValueError):
            counts[name] = quarantined_rows(name, pipeline)
    return counts


def _find_warnings() -> dict[str, list[str]]:
    found = _find_stale()
    for name, pipeline in known_pipelines().items():
        # The Tables page says why a warehouse cannot be reached.
        with contextlib.suppress(EtlError):
            if lost := _lost_tables(package_of(name, pipeline)):
                warning = f"The warehouse has lost {', '.join(lost)}. `etl verify` tells more."
                found.setdefault(name, []).append(warning)
    return found


def _lost_tables(package: str) -> list[str]:
    """Health does not tell, since it comes from past runs."""
    listed = {table for owner, table in catalog.tables() if owner == package}
    return sorted(listed.difference(Warehouse.of(package).tables())) if listed else []


def _find_stale() -> dict[str, list[str]]:
    has_partitions = any(catalog.is_partitioned(*table) for table in catalog.tables())
    return {k: v for k, v in processes.stale_warnings().items() if v} if has_partitions else {}
