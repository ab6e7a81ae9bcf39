"""Application logs over SFTP: each error once in a table, daily reports, and an alert."""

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
    """For `etl doctor`: each source is listed."""
    return {source: functools.partial(_probe, source) for source in LogSettings.load().source}


def _probe(source: str) -> str:
    settings = LogSettings.load()
    with discovery.reach(source, settings.ssh) as machine:
        listing = machine.listing(settings.files, settings.exclude, lambda *_: False)
    for place, log in listing.logs():
        listing.files_of(place, log)
    return textwrap.shorten(", ".join(log for _, log in listing.logs()), 60, placeholder=" ...")
