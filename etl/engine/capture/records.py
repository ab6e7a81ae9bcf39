"""Copies log records from INFO up to the task's log, without changing what other handlers get.

A handler on the root logger would not do. It would miss the loggers that do not propagate, and turn
a task's `logging.basicConfig()` into a call that does nothing.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from etl.core import luigi_internals
from etl.engine.capture import streams

# Lets the same records through as INFO, but differs from an INFO that the task itself sets.
_LOWERED = logging.INFO - 1
_FORMATTER = logging.Formatter("%(levelname)s %(name)s: %(message)s")

# For each open block: the function that gets the lines, and the root logger's earlier level.
_watchers: list[tuple[Callable[[str], None], int]] = []


@contextlib.contextmanager
def watching(keep: Callable[[str], None]) -> Iterator[None]:
    """Give `keep` each record of the block as text, unless a handler prints it anyway."""
    root, make_record = logging.getLogger(), logging.getLogRecordFactory()
    level = root.level

    def make_watched_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        logging.getLogger(record.name).addFilter(_filter)
        return record

    logging.setLogRecordFactory(make_watched_record)
    if level > logging.INFO:
        root.setLevel(_LOWERED)
    _watchers.append((keep, level))
    try:
        yield
    finally:
        _watchers.pop()
        if root.level == _LOWERED:
            root.setLevel(level)
        if logging.getLogRecordFactory() is make_watched_record:
            logging.setLogRecordFactory(make_record)


def _filter(record: logging.LogRecord) -> bool:
    """Copy a record to the log. Drop it if it exists only because the root's level was lowered."""
    if not _watchers:
        return True
    (keep, _), (_, usual_level) = _watchers[-1], _watchers[0]
    logger = logging.getLogger(record.name)
    is_usual = logger.getEffectiveLevel() != _LOWERED or record.levelno >= usual_level
    is_printed = is_usual and any(_prints(handler, record) for handler in _handlers(logger))
    if record.levelno < logging.INFO or is_printed or luigi_internals.repeats_an_event(record):
        return is_usual
    try:
        keep(f"{_FORMATTER.format(record)}\n")
    # A message that does not fit its arguments. The handlers report that in their own way.
    except Exception:
        return is_usual
    if is_usual and not logger.hasHandlers() and logging.lastResort:
        # Python's fallback prints it, and that would be logged a second time.
        if record.levelno >= logging.lastResort.level:
            streams.print_unlogged(f"{logging.lastResort.format(record)}\n")
        return False
    return is_usual


def _handlers(logger: logging.Logger) -> Iterator[logging.Handler]:
    yield from logger.handlers
    if logger.propagate and logger.parent:
        yield from _handlers(logger.parent)


def _prints(handler: logging.Handler, record: logging.LogRecord) -> bool:
    is_stream = isinstance(handler, logging.StreamHandler) and streams.is_logged(handler.stream)
    return is_stream and record.levelno >= handler.level
