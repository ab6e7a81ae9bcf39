"""Works out from a run's events whether it succeeded, failed or was left unfinished."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

import luigi

from etl.core import events, run
from etl.engine import journal, luigid
from etl.engine.definition import TaskDefinition, label
from etl.engine.walk import Walk


@dataclass
class _Tally:
    """The events of the scheduling process. Those of its workers are in the journal."""

    root: luigi.Task | None = None
    scheduled: set[str] = field(default_factory=set)
    completed: set[str] = field(default_factory=set)
    # Whether a task is isolated may depend on its output, so all etl tasks are kept.
    etl_tasks: set[TaskDefinition] = field(default_factory=set)
    has_failure: bool = False
    had_work: bool = False


def count(event: events.Event) -> None:
    """Add an event to the run's tally."""
    tally = run.current().once(_Tally, _Tally)
    tally.root = tally.root or event.task
    match event:
        case events.TaskScheduled():
            tally.scheduled.add(label(event.task))
            if isinstance(event.task, TaskDefinition):
                tally.etl_tasks.add(event.task)
        case events.TaskCompleted():
            tally.completed.add(label(event.task))
        case events.TaskFailed():
            tally.has_failure = True
        case events.TaskStarted():
            tally.had_work = True


def conclude(ended_run: run.Run) -> events.RunEnded | None:
    """Emit and return `RunEnded` for a run that Luigi has finished. None if too little is known."""
    tally = ended_run.once(_Tally, _Tally)
    lines = journal.lines(Path(ended_run.journal)) if ended_run.journal else []
    tally.completed.update(line["done"] for line in lines if "done" in line)
    if (root := tally.root) is None:
        return None
    had_work = tally.had_work or bool(tally.scheduled - tally.completed)
    had_work = had_work or any("task" in line for line in lines)
    if tally.has_failure or any("error" in line for line in lines):
        ended = events.RunEnded(root, "failed", had_work)
        luigid.show_isolated_failures(ended_run, tally.etl_tasks)
    elif label(root) in tally.completed or _was_done_elsewhere(ended_run, root):
        ended = events.RunEnded(root, "succeeded", had_work)
    elif lines:
        ended = events.RunEnded(root, "unfinished", had_work)
    else:
        return None
    events.emit(ended)
    return ended


def shared_its_tasks(ended_run: run.Run) -> bool:
    """Whether other runs, through luigid, did some of the tasks that this run scheduled."""
    tally = ended_run.once(_Tally, _Tally)
    return bool(tally.scheduled - tally.completed)


def _was_done_elsewhere(ended_run: run.Run, root: luigi.Task) -> bool:
    with run.resumed(ended_run), contextlib.suppress(OSError):
        if Walk().evaluate(root).is_done:
            events.emit(events.TaskCompleted(root))
            return True
    return False
