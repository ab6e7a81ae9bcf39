"""Every use of Luigi's private names. tests/core/test_luigi_internals.py fails if they change."""

import logging
import sys
import threading
import traceback
from types import FrameType

from luigi.cmdline_parser import CmdlineParser
from luigi.rpc import RemoteScheduler
from luigi.worker import KeepAliveThread, TaskProcess, Worker, check_complete_cached

# The attributes that Luigi itself sets on a task's class.
CLASS_BOOKKEEPING = ("_namespace_at_class_time", "_unconsumed_params")


def heartbeat() -> threading.Thread | None:
    """Return the thread that lives exactly as long as a run. Luigi has no event for either end."""
    threads = threading.enumerate()
    return next((thread for thread in threads if isinstance(thread, KeepAliveThread)), None)


def luigid_of(heartbeat: threading.Thread) -> tuple[RemoteScheduler, str] | None:
    """Return a run's luigid, and its worker id there. None with the local scheduler."""
    assert isinstance(heartbeat, KeepAliveThread)
    scheduler = heartbeat._scheduler
    return (scheduler, heartbeat._worker_id) if isinstance(scheduler, RemoteScheduler) else None


def is_checking_around_a_task() -> bool:
    """Whether the calling `complete()` is asked just before or after a task runs.

    Luigi also asks while it schedules, and anyone else may ask at any time.
    """
    frame: FrameType | None = sys._getframe(1)
    # A wrapper task passes the question on to the tasks that it requires.
    while frame and frame.f_code.co_name in ("complete", "<genexpr>"):
        frame = frame.f_back
    return bool(
        frame
        and frame.f_code is check_complete_cached.__code__
        and frame.f_back
        and frame.f_back.f_code is TaskProcess.run.__code__
    )


def is_collecting_a_result() -> bool:
    """Whether the scheduling process calls the caller because a task has just finished."""
    return sys._getframe(2).f_code is Worker._handle_next_task.__code__


def repeats_an_event(record: logging.LogRecord) -> bool:
    """Whether a log record is the worker's, which reports each of its failures as an event too."""
    return record.pathname == Worker.run.__code__.co_filename


def is_bad_option(error: BaseException) -> bool:
    """Whether the error came from parsing a task's option on the command line."""
    codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    return CmdlineParser._get_task_kwargs.__code__ in codes


def is_failed_check(error: BaseException) -> bool:
    """Whether Luigi itself failed a task, because it or a requirement of it was not complete."""
    frames = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return frames[-1:] == [TaskProcess.run.__code__]
