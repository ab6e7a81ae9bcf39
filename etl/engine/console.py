"""What a run prints: a line for each task that did something, and errors as plain sentences."""

import logging
import os
import shutil
import signal
import sys
import threading
import traceback
from types import TracebackType
from typing import NoReturn

import luigi

from etl.core import events, luigi_internals
from etl.core.errors import explained, printable
from etl.core.log import log
from etl.core.masking import hide_secrets
from etl.engine import error_text, journal
from etl.engine.capture.streams import print_unlogged
from etl.engine.definition import TaskDefinition, label
from etl.storage.files import File

_ERASE_LINE = "\r\x1b[K"

HELD_ELSEWHERE = (
    "Not finished: luigid has given some of these tasks to another worker. Run again when that "
    "one is done. If it was killed, luigid frees its tasks within two minutes."
)
_WENT_STALE = "An input went out of date during this run, by an edit or another run. Run again."


def counted(rows: float, outcome: str) -> str:
    """Return a count of rows as text, such as `1 row quarantined`."""
    return f"{rows:,} {'row' if rows == 1 else 'rows'} {outcome.replace('_', ' ')}".rstrip()


def _write(text: str) -> None:
    print_unlogged((_ERASE_LINE if sys.stderr.isatty() else "") + text)


class Console(logging.Handler):
    """Takes the place of Luigi's log, which has a dozen lines for each task."""

    def __init__(self, *, quiet: bool = False) -> None:
        """A `quiet` console shows only progress, warnings and errors."""
        super().__init__(logging.WARNING if quiet else logging.INFO)
        self._quiet = quiet
        self._errors: set[str] = set()
        self._root: luigi.Task | None = None

    def install(self) -> None:
        logger = logging.getLogger("luigi-interface")
        logger.setLevel(logging.WARNING)
        logger.addHandler(self)
        logger.propagate = False
        log.setLevel(logging.INFO)
        events.subscribe(self.show)
        sys.excepthook = self._uncaught
        sys.unraisablehook = _repeat_lost_interrupt

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == log.name:
            prefix = "warning   " if record.levelno >= logging.WARNING else ""
            self._say(prefix + record.getMessage())
        elif luigi_internals.repeats_an_event(record):
            return
        elif record.exc_info and record.exc_info[1]:
            self._failed(None, record.exc_info[1])
        else:
            self._say(record.getMessage())

    def show(self, event: events.Event) -> None:
        self._root = self._root or event.task
        match event:
            case events.TaskFinished() if isinstance(event.task, TaskDefinition):
                self._finished(event)
            case events.TaskFailed(task, error):
                self._failed(task, error)
            case events.TaskProgressed(task, fraction, message) if sys.stderr.isatty():
                self._progress(task, fraction, message)
            case events.RunEnded():
                self._conclude(event)

    def _finished(self, event: events.TaskFinished) -> None:
        # Whoever asks for a report should learn where it is, even if it was up to date.
        is_wanted = event.task == self._root and event.task.output()
        if self._quiet or (event.status == "skipped" and not is_wanted):
            _write("")
            return
        counts = [
            counted(count, name.removeprefix("rows").lstrip("_"))
            for name, count in event.facts.items()
            if name.startswith("rows") and isinstance(count, int | float)
        ]
        details = ", ".join([*counts, f"{event.seconds:.1f} s"])
        self._say(f"{event.status:<9} {label(event.task)}  {details}")
        self._list_reports(event.task)

    def _failed(self, task: luigi.Task | None, error: BaseException | str) -> None:
        text = describe_error(error)
        if text not in self._errors:
            self._errors.add(text)
            self._say(f"failed    {task}\n{text}" if task else text)

    def _conclude(self, ended: events.RunEnded) -> None:
        if ended.status == "unfinished" and not self._errors:
            self._say(HELD_ELSEWHERE)
        elif ended.status == "succeeded" and not (ended.had_work or self._quiet):
            self._say(f"Nothing to do: {ended.task} is up to date.")
            self._list_reports(ended.task)
        self._errors.clear()
        self._root = None

    def _list_reports(self, task: luigi.Task) -> None:
        for target in luigi.task.flatten(task.output()):
            if isinstance(target, File) and target.is_report:
                self._say(f"          {target}")

    def _progress(self, task: luigi.Task, fraction: float | None, message: str) -> None:
        bar = "" if fraction is None else f"[{'#' * round(20 * fraction):<20}] {fraction:4.0%} "
        _write(printable(f"{bar}{label(task)} {message}")[: shutil.get_terminal_size().columns - 1])

    def _say(self, text: str) -> None:
        _write(f"{printable(text)}\n")

    def _uncaught(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            exit_interrupted()
        self._failed(None, error)


def _repeat_lost_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python drops the exception of a Ctrl-C that comes while a destructor runs. Send another."""
    if isinstance(unraisable.exc_value, KeyboardInterrupt):
        # A moment later, or it would be dropped in this hook.
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
    else:
        sys.__unraisablehook__(unraisable)


def exit_interrupted() -> NoReturn:
    """Exit at once. After Ctrl-C, Python may wait for ever for the thread of Luigi's queue."""
    journal.wait_until_closed(2)
    print("Interrupted. Finished tasks are kept: run again to go on.", file=sys.stderr, flush=True)
    os._exit(128 + signal.SIGINT)


def describe_error(error: BaseException | str) -> str:
    """Return an expected error's message, or the traceback of any other."""
    if isinstance(error, str):
        return error
    error = explained(error)
    if isinstance(error, error_text.EXPECTED):
        return str(error)
    if luigi_internals.is_failed_check(error):
        # A requirement was not complete, or else the task itself.
        return f"{error}\n{_WENT_STALE}" if isinstance(error, RuntimeError) else str(error)
    if luigi_internals.is_bad_option(error):
        return f"An option has a bad value: {error}. See --help."
    return hide_secrets("".join(traceback.format_exception(error)).rstrip())
