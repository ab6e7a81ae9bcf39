"""Runs pipelines when they are due, and raises an alert when one's health changes."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Self

from etl.core.errors import EtlError
from etl.core.settings import data_dir
from etl.engine import journal
from etl.operate.pipelines import Pipeline
from etl.operate.runs import record_failure
from etl.operate.status import Status, last_run, status_of
from etl.storage import disk
from etl.storage.batches import Batches
from etl.storage.outbox import Message, Outbox, Subject
from etl.storage.state import StateFile

FORMAT = 1
# A retry that is overdue by this long will not come: the scheduler has stopped.
_LATEST_RETRY_SECONDS = 900

log = logging.getLogger("etl.schedule")

# Runs a pipeline to its end, and returns why it failed, if it did.
Launch = Callable[[str, Pipeline], str | None]


@dataclass
class _State:
    """What the scheduler remembers of a pipeline. Times are seconds since 1970."""

    # When the last scheduled run began. That one run covers all earlier cron times.
    began: float | None = None
    retry_at: float | None = None
    retries_left: int = 0
    failures_in_a_row: int = 0
    # What release 0.1.0 last told each destination, by its position in `alerts.urls`. 0 is the log.
    alerted: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def _file(name: str) -> StateFile:
        path = data_dir() / "state/schedule" / f"{disk.safe_name(name)}.json"
        return StateFile(path, FORMAT, durable=True)

    @classmethod
    def load(cls, name: str, pipeline: Pipeline) -> Self:
        with contextlib.suppress(TypeError):
            if stored := cls._file(name).read():
                state = cls(**stored)
                # A wrong clock saved a time in the future. Waiting for it would stall the runs.
                if (state.began or 0) > journal.latest_credible_time().timestamp():
                    return cls(alerted=state.alerted)
                # Someone has run it by hand since, and nothing is left to retry.
                if state.retry_at and _has_succeeded(name, pipeline, since=state.began or 0):
                    return cls(state.began, alerted=state.alerted)
                return state
        # The state is missing or damaged, so start from the history.
        last = last_run(name, pipeline)
        return cls(last.started.timestamp() if last and last.status == "succeeded" else None)

    def save(self, name: str) -> None:
        self._file(name).write(**asdict(self))


def tick(name: str, pipeline: Pipeline, launch: Launch | None = None) -> bool:
    """Run the pipeline if it is due, then alert if its health has changed.

    Without `launch` it only alerts. Returns False if the run or an alert failed.
    """
    with disk.try_lock(f"schedule {name}") as ours:
        if not ours:
            return True
        state = _State.load(name, pipeline)
        succeeded = _run_if_due(name, pipeline, state, launch) if launch else True
        return _alert_on_change(status_of(name, pipeline), pipeline, state) and succeeded


def _run_if_due(name: str, pipeline: Pipeline, state: _State, launch: Launch) -> bool:
    """Run the pipeline if a cron time or a retry is due. Returns False if it ran and failed."""
    if pipeline.paused or pipeline.cron is None:
        return True
    now = datetime.now(UTC)
    began = None if state.began is None else datetime.fromtimestamp(state.began, UTC)
    due = pipeline.next_time(began) if began else now
    on_time = due is not None and due <= now
    is_retry = state.retry_at is not None and state.retry_at <= now.timestamp()
    if not (on_time or is_retry) or status_of(name, pipeline).running:
        return True

    log.info("%s: %s", name, "starting" if on_time else "trying again")
    failure = launch(name, pipeline)
    # Whoever cancelled it wants no retry, and needs no alert.
    if failure and _was_cancelled(name, pipeline, now):
        log.info("%s: cancelled", name)
        failure = None
    state.began = now.timestamp()
    state.retries_left = pipeline.retries if on_time else state.retries_left - 1
    state.failures_in_a_row = state.failures_in_a_row + 1 if failure else 0
    state.retry_at = None
    if failure:
        record_failure(name, now, failure)
        if state.retries_left > 0:
            state.retry_at = time.time() + 60 * pipeline.retry_minutes
    state.save(name)
    log.info("%s: %s", name, failure or "finished")
    return not failure


def _has_succeeded(name: str, pipeline: Pipeline, since: float) -> bool:
    last = last_run(name, pipeline)
    return last is not None and last.status == "succeeded" and last.started.timestamp() > since


def _was_cancelled(name: str, pipeline: Pipeline, since: datetime) -> bool:
    last = last_run(name, pipeline)
    return last is not None and last.started >= since and last.status == "cancelled"


def pending_retry(name: str, pipeline: Pipeline) -> datetime | None:
    """Return when the scheduler will retry a failed run, or None if it will not."""
    if pipeline.paused or pipeline.cron is None:
        return None
    retry_at = _State.load(name, pipeline).retry_at
    is_pending = retry_at is not None and time.time() < retry_at + _LATEST_RETRY_SECONDS
    return datetime.fromtimestamp(retry_at, UTC) if retry_at and is_pending else None


def _alert_on_change(status: Status, pipeline: Pipeline, state: _State) -> bool:
    """Alert each destination that has not been told of the present health.

    Returns False if a delivery failed. Only that destination is tried again next time.
    """
    will_retry = state.retry_at is not None and (
        status.running or time.time() < state.retry_at + _LATEST_RETRY_SECONDS
    )
    if status.health in ("paused", "never run") or (
        will_retry and state.failures_in_a_row <= pipeline.retries
    ):
        return True
    sent = Batches(f"state/alerts/{disk.safe_name(status.pipeline)}", ".txt", FORMAT)
    if status.health == "ok" and not (sent.count() or state.alerted):
        return True

    def new_health(position: int, sent_before: Iterator[Subject]) -> str | None:
        last = next((s["health"] for s in sent_before), state.alerted.get(str(position), "ok"))
        return None if last == status.health else status.health

    if status.health == "ok":
        title, body = f"{status.pipeline} has recovered", "Its last run succeeded."
    else:
        title, body = f"{status.pipeline} is {status.health}", status.reason
    more = f"`etl history {status.pipeline}` has the details."
    message = Message(f"etl: {title}", f"{body}\n\n{more}")
    outbox = Outbox(sent, lambda _: log.warning("%s. %s", title, body), spares_newcomers=False)
    try:
        faults = outbox.send(new_health, lambda health: (message, {"health": health}))
    except EtlError as error:
        faults = [str(error)]
    for fault in faults:
        log.error("%s: the alert will be tried again. %s", title, fault)
    if status.health == "ok" and not faults:
        # All destinations know of the recovery, so the record of sent alerts need not grow.
        state.alerted = {}
        state.save(status.pipeline)
        outbox.empty()
    return not faults


def limit_own_time(name: str, pipeline: Pipeline) -> None:
    """End this run at its time limit, even if the scheduler that would do so has been killed."""
    began = datetime.now(UTC)

    def end() -> None:
        try:
            record_failure(name, began, _out_of_time(pipeline))
        finally:
            kill = os.killpg if os.getpgrp() == os.getpid() else os.kill
            kill(os.getpid(), signal.SIGKILL)

    timer = threading.Timer(60 * pipeline.time_limit_minutes, end)
    timer.daemon = True
    timer.start()


def _out_of_time(pipeline: Pipeline) -> str:
    return f"It was killed at its time limit of {pipeline.time_limit_minutes:g} minutes."


class ChildProcesses:
    """Launches each run as `etl run NAME`, in a process group that a time limit can end whole."""

    def __init__(self) -> None:
        self.stopping = threading.Event()

    def __call__(self, name: str, pipeline: Pipeline) -> str | None:
        command = [sys.executable, "-P", "-m", "etl.cli", "run", name, "--unattended"]
        limit = timedelta(minutes=pipeline.time_limit_minutes)
        deadline = time.monotonic() + limit.total_seconds()
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
        while child.poll() is None and time.monotonic() < deadline:
            if self.stopping.wait(0.1):
                _kill(child)
                # Nothing is recorded, so the run is still due when the scheduler comes back.
                raise SystemExit
        if child.poll() is None:
            _kill(child)
            return _out_of_time(pipeline)
        if child.returncode < 0:
            _kill(child)
            return f"It was killed by {signal.Signals(-child.returncode).name}."
        return f"It failed with exit code {child.returncode}." if child.returncode else None


def _kill(child: subprocess.Popen[bytes]) -> None:
    # Every task is safe under SIGKILL, so there is nothing to gain from asking first.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()
