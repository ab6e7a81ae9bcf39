"""The first page: how each pipeline is doing."""

import functools
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

import pandas as pd
import streamlit as st

from etl.core.settings import data_dir
from etl.dashboard import layout, live, run_parts
from etl.dashboard.reading import in_background
from etl.operate import actions, processes, schedule
from etl.operate.pipelines import Pipeline
from etl.operate.runs import RunSummary, summaries
from etl.operate.status import Status, ago, known_pipelines, quarantined_rows, status_of
from etl.warehouse import catalog

RUNS_EACH = 15
_LISTED_EACH, _LISTED = 5, 20
_LOOK_SECONDS = 5
# Slow figures are worked out again after a run, or after this long.
_KEPT_SECONDS = 600
_STALE_CHECK_PAUSE_SECONDS = 60


def draw() -> None:
    run_parts.add_style()
    layout.heading("Overview", "Times are in UTC.")
    with live.following(lambda: (_newest_runs(), _stale_check(data_dir()).found()), _LOOK_SECONDS):
        _pipelines(known_pipelines())


def _pipelines(pipelines: dict[str, Pipeline]) -> None:
    version = _newest_runs(), int(time.time() // _KEPT_SECONDS)
    stale = _stale_check(data_dir()).refreshed(version)
    place, tiles, recent = st.container(), [], []
    for name, pipeline in pipelines.items():
        # One pipeline's damaged history leaves the others in view.
        with layout.section():
            status, runs = status_of(name, pipeline), list(islice(summaries(name), RUNS_EACH))
            notes = [*_freshness(status), *_next_run(status, pipeline)]
            with layout.section():
                if rows := _quarantined(data_dir(), name, pipeline.task, version):
                    notes.append(f"{rows:,} in quarantine")
            tiles.append(_tile(status, notes, runs))
            # The newest of each, so that a frequent pipeline does not crowd out the rest.
            recent += runs[:_LISTED_EACH]
            _notices(status, stale.get(name, []))
    place.html(f'<div class="pipelines">{"".join(tiles)}</div>')
    if recent:
        with layout.panel("Recent runs"):
            _recent(sorted(recent, key=lambda run: run.started, reverse=True)[:_LISTED])
    else:
        layout.no_data("etl run PIPELINE")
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


def _notices(status: Status, stale: list[str]) -> None:
    name = status.pipeline
    if status.health == "overdue":
        layout.warning(f"{name}: {status.reason}")
    elif status.health == "failing":
        layout.fault(f"{name}: {status.reason[:1000]}")
        layout.link(
            f"See why {name} failed, and retry", "runs", pipeline=name, run=status.failed_run or ""
        )
    if warnings := [*status.warnings, *stale]:
        layout.warning("\n".join(f"{name}: {warning}" for warning in warnings))


def _recent(runs: list[RunSummary]) -> None:
    run_parts.listing(runs)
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


@functools.lru_cache(maxsize=256)
def _quarantined(folder: Path, name: str, task: str | None, version: object) -> int:
    """Counting opens a file for each partition."""
    return quarantined_rows(name, Pipeline(task=task))


@dataclass
class _StaleCheck:
    """Finding stale partitions takes seconds, so the page shows the last answer meanwhile."""

    _version: object = None
    _began: float | None = None
    _checking: Future[dict[str, list[str]]] | None = None
    _found: dict[str, list[str]] = field(default_factory=dict)

    def found(self) -> dict[str, list[str]]:
        if (checking := self._checking) and checking.done():
            self._checking, self._found = None, {} if checking.exception() else checking.result()
        return self._found

    def refreshed(self, version: object) -> dict[str, list[str]]:
        now, found = time.monotonic(), self.found()
        has_paused = self._began is None or now - self._began > _STALE_CHECK_PAUSE_SECONDS
        if has_paused and version != self._version and not self._checking:
            self._version, self._began = version, now
            self._checking = in_background(_find_stale)
        return found


def _find_stale() -> dict[str, list[str]]:
    has_partitions = any(catalog.is_partitioned(*table) for table in catalog.tables())
    return {k: v for k, v in processes.stale_warnings().items() if v} if has_partitions else {}


@functools.cache
def _stale_check(folder: Path) -> _StaleCheck:
    return _StaleCheck()
