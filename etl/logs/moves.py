"""Carries a log's raw layer over when its folder has moved, so that nothing is counted again."""

from collections.abc import Collection
from pathlib import Path

import etl
from etl.logs import streams
from etl.logs.folders import Folders
from etl.logs.rotation import Follower


def adopt(
    new: etl.Batches, machine: Folders, place: str, log: str, files: Collection[str], scratch: Path
) -> None:
    """Give a log with no batches those of a namesake whose folder is gone, if they share a file."""
    for old in [] if new.count() else streams.every_log():
        if not (last := old.last()) or (stream := streams.Stream.after(last)).log != log:
            continue
        follower = Follower(old, stream.place, log, scratch)
        shared = (follower.knows(name, machine.opener(place)) for name in files)
        if machine.has_lost(follower.last_place) and any(shared):
            # A twin of this log may be adopting it too.
            with etl.disk.try_lock(old.key) as ours:
                if ours and old.count():
                    new.take_over(old)
                    etl.log.info("moved     %s, from %s to %s", log, follower.last_place, place)
                    return
