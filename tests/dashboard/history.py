"""An invented year of runs."""

import json
from datetime import UTC, datetime, timedelta

from etl.engine import journal


def a_year(pipeline, task="Load()", runs=365 * 24, fails=lambda number: False):
    """Journals of runs of `task` that are evenly spread. The newest is number 0."""
    folder, now = journal.folder(pipeline), datetime.now(UTC)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(runs):
        started = now - timedelta(minutes=1) - timedelta(365) * number / runs
        outcome = {"status": "failed", "error": "Down"} if fails(number) else {"status": "built"}
        lines = [
            journal.header(pipeline, task, started),
            {"task": task, "status": "running", "started": started.isoformat()},
            {"task": task, "seconds": 1.5, **outcome},
            {} if fails(number) else {"done": task},
            {"ended": (started + timedelta(seconds=2)).isoformat()},
        ]
        text = "".join(f"{json.dumps(line)}\n" for line in lines)
        (folder / journal.journal_name(started, 1)).write_text(text)
