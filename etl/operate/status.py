"""How each pipeline is doing."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

from etl.core.registry import installed_pipelines
from etl.core.settings import data_dir
from etl.engine import journal
from etl.engine.definition import pipeline_of
from etl.operate.pipelines import Pipeline, configured, stands_for
from etl.operate.runs import past_runs, recorded_pipelines

Health = Literal["ok", "failing", "overdue", "paused", "never run"]


@dataclass(frozen=True)
class Status:
    pipeline: str
    health: Health
    reason: str
    running: bool
    last_success: datetime | None
    # When a fetch last brought something new.
    new_data: datetime | None
    next_run: datetime | None

    @property
    def needs_attention(self) -> bool:
        return self.health in ("failing", "overdue")


def known_pipelines() -> dict[str, Pipeline]:
    """Those that are configured, and those that have ever run."""
    return {name: Pipeline() for name in recorded_pipelines()} | configured()


def status_of(name: str, pipeline: Pipeline) -> Status:
    now = datetime.now(UTC)
    running, failure, success = False, None, None
    for run in past_runs(name):
        if not stands_for(name, pipeline, run.task):
            continue
        if run.status == "succeeded":
            success = run
            break
        if run.status == "running":
            running = True
        # A run that was stopped says nothing either way.
        elif run.status != "stopped" or run.error:
            failure = failure or run
    new_data = _new_data(name)

    health: Health = "ok" if success else "never run"
    reason = ""
    if pipeline.paused:
        health = "paused"
    elif failure:
        health, reason = "failing", failure.error or f"The last run was {failure.status}."
    elif late := _lateness(pipeline, success.started if success else None, new_data, now, running):
        health, reason = "overdue", late
    next_run = None if pipeline.paused else pipeline.next_time(now)
    return Status(
        name, health, reason, running, success.ended if success else None, new_data, next_run
    )


def _lateness(
    pipeline: Pipeline,
    success: datetime | None,
    new_data: datetime | None,
    now: datetime,
    running: bool,
) -> str | None:
    if pipeline.cron and not success:
        return None if running else "It is scheduled and has never run. Is `etl schedule` running?"
    due = success and pipeline.next_time(success)
    if due and now - due > timedelta(minutes=pipeline.time_limit_minutes):
        return f"The run due at {due.astimezone(pipeline.timezone):%Y-%m-%d %H:%M %Z} is missing."
    hours = pipeline.max_data_age_hours
    if hours and new_data and now - new_data > timedelta(hours=hours):
        return f"The source has sent nothing new for more than {hours:g} hours."
    return None


def _new_data(name: str) -> datetime | None:
    try:
        return datetime.fromisoformat((journal.folder(name) / journal.NEW_DATA).read_text())
    except (FileNotFoundError, ValueError):
        return None


def quarantined_rows(name: str, pipeline: Pipeline) -> int:
    target = pipeline.task or installed_pipelines().get(name, name)
    return sum(map(_row_count, quarantine_files(pipeline_of(target.partition(":")[0]))))


def quarantine_files(pipeline: str = "") -> list[Path]:
    return sorted((data_dir() / "quarantine" / pipeline).rglob("*.parquet"))


def _row_count(path: Path) -> int:
    import pyarrow.parquet

    return int(pyarrow.parquet.read_metadata(path).num_rows)


def ago(moment: datetime | None) -> str:
    if moment is None:
        return "never"
    seconds = (datetime.now(UTC) - moment).total_seconds()
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit} ago"
    return "just now"
