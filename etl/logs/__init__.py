"""Collects the errors in application logs into a table, with daily reports and an alert.

Start with tasks.py. The work is done in `collect`, `parse` and `report`, in that order.
"""

import functools
import textwrap
from collections.abc import Callable

from etl.logs.collect import discovery
from etl.logs.fetches import FetchLog, ListLogs
from etl.logs.settings import LogSettings
from etl.logs.tasks import (
    DayErrors,
    ErrorReport,
    LoadErrorGroups,
    LoadErrors,
    SendErrorAlert,
    UnreadLines,
)

__all__ = [
    "DayErrors",
    "ErrorReport",
    "FetchLog",
    "ListLogs",
    "LoadErrorGroups",
    "LoadErrors",
    "SendErrorAlert",
    "UnreadLines",
    "probes",
]


def probes() -> dict[str, Callable[[], str]]:
    """Return a check for `etl doctor` that lists each source."""
    return {source: functools.partial(_probe, source) for source in LogSettings.load().source}


def _probe(source: str) -> str:
    settings = LogSettings.load()
    with discovery.connect(source, settings.ssh) as machine:
        listing = machine.listing(settings.files, settings.exclude, lambda *_: False)
    for place, log in listing.logs():
        listing.files_of(place, log)
    return textwrap.shorten(", ".join(log for _, log in listing.logs()), 60, placeholder=" ...")
