"""Works out each pipeline's health from its history."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Literal

from etl.core import environment
from etl.core.registry import installed_pipelines
from etl.core.words import plural
from etl.engine import journal
from etl.engine.definition import pipeline_of
from etl.operate.pipelines import Job, Pipeline, configured, is_last_task
from etl.operate.runs import RunSummary, recorded_pipelines, summaries

Health = Literal["ok", "failing", "overdue", "paused", "never run"]
_MOST_WARNINGS = 10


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
    # Problems that do not change the health, such as a failed `.warn()` check.
    warnings: list[str] = field(default_factory=list)
    # The id of the run that makes it failing.
    failed_run: str | None = None

    @property
    def needs_attention(self) -> bool:
        return self.health in ("failing", "overdue")


def known_pipelines() -> dict[str, Pipeline]:
    """Return the pipelines that are configured, and those that have ever run."""
    recorded = {name: Pipeline() for name in recorded_pipelines()}
    if not environment.name():
        return recorded | configured()
    # Nothing is scheduled or fetched in an environment, so nothing is late.
    unscheduled = {"cron": None, "paused": False, "max_data_age_hours": None}
    return recorded | {name: p.model_copy(update=unscheduled) for name, p in configured().items()}


def affects_health(run: RunSummary, name: str, pipeline: Pipeline) -> bool:
    """Whether this was an online run of the whole pipeline, with its configured options."""
    if run.offline or run.started > journal.latest_credible_time():
        return False
    # A pipeline that no setting mentions has no options of its own to differ from.
    if run.other_options and (pipeline.task or pipeline.cron or name in configured()):
        return False
    return is_last_task(name, pipeline, run.family)


def last_run(name: str, pipeline: Pipeline) -> RunSummary | None:
    """Return the newest run that affects the pipeline's health."""
    return next((run for run in summaries(name) if affects_health(run, name, pipeline)), None)


def is_whole_pipeline(job: Job) -> bool:
    """Whether a job that could not begin counts as a failure of its pipeline.

    A mistyped `MODULE:Task` does not.
    """
    if job.is_named:
        return True
    last = last_run(job.name, configured().get(job.name, Pipeline()))
    return last is not None and last.family == job.family


def status_of(name: str, pipeline: Pipeline) -> Status:
    now = datetime.now(UTC)
    running, failure, success = False, None, None
    newest_uncounted = None
    for run in summaries(name):
        if not affects_health(run, name, pipeline):
            if not (newest_uncounted or failure):
                newest_uncounted = run
            continue
        if run.status == "succeeded":
            success = run
            break
        if run.status == "running":
            running = True
        # A run that was stopped or cancelled says nothing either way.
        elif run.status not in ("stopped", "cancelled") or run.error:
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
    warnings = _failed_checks(failure, success)
    if newest_uncounted and newest_uncounted.status == "failed" and newest_uncounted.started <= now:
        warnings.append(
            f"{newest_uncounted.task} failed, in a run that does not count for health. "
            "`etl history` has the cause."
        )
    ended = success.ended if success else None
    failed = failure.id if failure else None
    return Status(name, health, reason, running, ended, new_data, next_run, warnings, failed)


def _failed_checks(failure: RunSummary | None, success: RunSummary | None) -> list[str]:
    """Describe the failed `.warn()` checks. For a task that both runs checked, the later counts."""
    rebuilt = failure.checked if failure else frozenset()
    checks = [c for c in success.warnings if c["task"] not in rebuilt] if success else []
    checks += failure.warnings if failure else []
    # A load repeats the results of the task that staged its rows, with the same parameters.
    lines: dict[object, str] = {}
    for check in checks:
        key = check["check"], check["failed"], check["task"].partition("(")[2]
        lines.setdefault(key, f"{check['task']}: {check['check']}: {check['failed']:,} failed")
    shown, left = [*lines.values()][-_MOST_WARNINGS:], len(lines) - _MOST_WARNINGS
    return [*shown, f"and {plural(left, 'more failed check')}"] if left > 0 else shown


def _lateness(
    pipeline: Pipeline,
    success: datetime | None,
    new_data: datetime | None,
    now: datetime,
    running: bool,
) -> str | None:
    """Return why the pipeline is overdue, or None if it is not."""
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
    noted = journal.new_data_time(journal.folder(name))
    return noted if noted and noted <= journal.latest_credible_time() else None


def package_of(name: str, pipeline: Pipeline) -> str:
    """Return the name that a pipeline's files and tables are kept under."""
    target = pipeline.task or installed_pipelines().get(name, name)
    return pipeline_of(target.partition(":")[0])


def ago(moment: datetime | None) -> str:
    """Describe a past time, as in `3 hours ago`."""
    if moment is None:
        return "never"
    seconds = (datetime.now(UTC) - moment).total_seconds()
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit} ago"
    return "just now"
