"""What a run prints: a line for each task that did something, and errors as plain sentences."""

import contextlib
import logging
import os
import shutil
import signal
import sys
import traceback
from types import TracebackType
from typing import NoReturn

import luigi
from luigi.task_register import TaskClassException

from etl.core import history
from etl.core.build import FINISHED, Outcome
from etl.core.disk import log
from etl.core.errors import EtlError, explained, printable
from etl.core.targets import File
from etl.core.task import PROGRESS, REFUSED, Task

_ERASE_LINE = "\r\x1b[K"
_EXPECTED = (EtlError, TaskClassException, luigi.parameter.ParameterException, luigi.RPCError)

_HELD_ELSEWHERE = (
    "Not finished: luigid has given some of these tasks to another worker. Run again when that "
    "one is done. If it was killed, luigid frees its tasks within two minutes."
)
_WENT_STALE = "An input went out of date during this run, by an edit or another run. Run again."


def counted(rows: int, fate: str) -> str:
    """As in `1 row quarantined`."""
    return f"{rows:,} {'row' if rows == 1 else 'rows'} {fate.replace('_', ' ')}".rstrip()


def _write(text: str) -> None:
    """A reader that has left, as `head` does, is no reason for a run to fail."""
    with contextlib.suppress(BrokenPipeError):
        sys.stderr.write((_ERASE_LINE if sys.stderr.isatty() else "") + text)
        sys.stderr.flush()


class Console(logging.Handler):
    """Takes the place of Luigi's log, which has a dozen lines for each task."""

    def __init__(self, *, quiet: bool = False, owns_exit_code: bool = False) -> None:
        """A `quiet` console shows only progress, warnings and errors."""
        super().__init__(logging.WARNING if quiet else logging.INFO)
        self._owns_exit_code = owns_exit_code
        self._errors: set[str] = set()
        self._root: luigi.Task | None = None
        self._had_work = False

    def install(self) -> None:
        logger = logging.getLogger("luigi-interface")
        logger.setLevel(logging.INFO)
        logger.addHandler(self)
        logger.propagate = False
        luigi.Task.event_handler(FINISHED)(self._finished)
        luigi.Task.event_handler(REFUSED)(self._failed)
        luigi.Task.event_handler(luigi.Event.FAILURE)(self._failed)
        luigi.Task.event_handler(luigi.Event.PROCESS_FAILURE)(self._failed)
        luigi.Task.event_handler(luigi.Event.DEPENDENCY_PRESENT)(self._present)
        luigi.Task.event_handler(luigi.Event.DEPENDENCY_DISCOVERED)(self._discovered)
        if sys.stderr.isatty():
            luigi.Task.event_handler(PROGRESS)(self._progress)
        sys.excepthook = self._uncaught

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == log.name:
            prefix = "warning   " if record.levelno >= logging.WARNING else ""
            self._say(prefix + record.getMessage())
        elif "Luigi Execution Summary" in str(record.msg):
            self._conclude(record.getMessage())
        elif record.exc_info and record.exc_info[1]:
            # A task's own failure arrives as an event too.
            if "failed    " not in str(record.msg):
                self._failed(None, record.exc_info[1])
        elif record.levelno >= logging.WARNING:
            text = record.getMessage()
            if not any(error in text for error in self._errors):
                self._say(text)

    def _finished(self, task: Task, outcome: Outcome) -> None:
        if outcome.error:
            self._failed(task, outcome.error)
        elif self.level > logging.INFO or (
            outcome.status == "skipped" and not self._is_wanted(task)
        ):
            _write("")
        else:
            counts = [
                counted(count, name.removeprefix("rows").lstrip("_"))
                for name, count in outcome.facts.items()
                if name.startswith("rows")
            ]
            details = ", ".join([*counts, f"{outcome.seconds:.1f} s"])
            self._say(f"{outcome.status:<9} {task.label}  {details}")
            self._list_reports(task)

    def _failed(self, task: luigi.Task | None, error: BaseException | str) -> None:
        text = describe_error(error)
        if text not in self._errors:
            self._errors.add(text)
            self._say(f"failed    {task}\n{text}" if task else text)

    def _present(self, task: luigi.Task) -> None:
        self._root = self._root or task

    def _discovered(self, task: luigi.Task, needed: luigi.Task) -> None:
        self._root, self._had_work = self._root or task, True

    def _conclude(self, summary: str) -> None:
        if "another worker" in summary or "not granted run permission" in summary:
            if not history.finished_its_root():
                self._say(_HELD_ELSEWHERE)
            elif self._owns_exit_code:
                # Luigi would exit non-zero because another worker did some of the tasks.
                sys.exit(0)
        elif "Did not run any tasks" in summary and self._root and not self._had_work:
            self._say(f"Nothing to do: {self._root} is up to date.")
            self._list_reports(self._root)
        self._errors.clear()
        self._root, self._had_work = None, False

    def _is_wanted(self, task: Task) -> bool:
        """Whoever asks for a report should learn where it is, even if it was up to date."""
        return task == self._root and bool(task.targets())

    def _list_reports(self, task: luigi.Task) -> None:
        for target in luigi.task.flatten(task.output()):
            if isinstance(target, File) and target.is_report:
                self._say(f"          {target}")

    def _progress(self, task: Task, fraction: float | None, message: str) -> None:
        bar = "" if fraction is None else f"[{'#' * round(20 * fraction):<20}] {fraction:4.0%} "
        _write(printable(f"{bar}{task.label} {message}")[: shutil.get_terminal_size().columns - 1])

    def _say(self, text: str) -> None:
        _write(f"{printable(text)}\n")

    def _uncaught(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            exit_interrupted()
        self._failed(None, error)


def exit_interrupted() -> NoReturn:
    """Leave at once: after Ctrl-C, Python may wait for ever for the thread of Luigi's queue."""
    history.settle(2)
    print("Interrupted. Finished tasks are kept: run again to go on.", file=sys.stderr, flush=True)
    os._exit(128 + signal.SIGINT)


def describe_error(error: BaseException | str) -> str:
    """A sentence for a user's mistake or a source's fault; a traceback for a bug."""
    if isinstance(error, str) or isinstance(error := explained(error), _EXPECTED):
        return str(error)
    if str(error).startswith(("Unfulfilled dependenc", "Task finished running, but complete()")):
        return f"{error}\n{_WENT_STALE}" if "Unfulfilled" in str(error) else str(error)
    frames = traceback.extract_tb(error.__traceback__)
    if any(frame.name == "_get_task_kwargs" for frame in frames):
        return f"An option has a bad value: {error}. See --help."
    return "".join(traceback.format_exception(error)).rstrip()
