"""Connects the engine to Luigi and to Python, once, when `etl` is imported."""

import sys

from etl.core import events
from etl.engine import command, journal, luigi_events, project_files, ranges, run_result, task_logs


def install() -> None:
    project_files.watch()
    luigi_events.listen()
    events.subscribe(journal.record)
    events.subscribe(task_logs.record)
    events.subscribe(run_result.count)
    if command.is_luigi_command(sys.argv):
        ranges.lift_limits(sys.argv)
        command.configure(sys.argv)
    else:
        ranges.lift_limits()
