"""Notes that all workers share for the rest of a run, such as that a host is down."""

import json
from datetime import datetime
from pathlib import Path

from etl.core import run
from etl.core.digests import digest
from etl.core.environment import own_dir
from etl.storage import disk


def record(key: str, messages: list[str]) -> None:
    """Keep messages under a key until this run ends. Outside a run, this does nothing."""
    if run.current().pid:
        text = json.dumps([run.current().now().isoformat(), messages])
        with disk.lock("faults"):
            disk.write_atomically(_path(key), text, durable=False)


def recall(key: str) -> list[str]:
    """Return the messages that this run has recorded under a key, if any."""
    try:
        moment, messages = json.loads(_path(key).read_bytes())
    except (OSError, ValueError):
        return []
    this_run = run.current()
    return messages if this_run.started <= datetime.fromisoformat(moment) <= this_run.now() else []


def _path(key: str) -> Path:
    return own_dir() / "state/faults" / digest(key)
