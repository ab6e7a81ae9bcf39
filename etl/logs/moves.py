"""Recognises a file that has moved here from another folder, so that it is not counted again."""

import contextlib
import functools
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from etl.logs import content, names, streams
from etl.logs.content import Content
from etl.logs.folders import Folders
from etl.logs.rotation import Follower, continues
from etl.logs.streams import Stream


@dataclass
class Namesakes:
    """The logs of one name in the other folders of a machine."""

    machine: Folders
    place: str
    log: str
    scratch: Path

    def origin_of(self, text: Content) -> str:
        """The identity of a stream that `text` continues and that has left its folder, or ""."""
        matches: dict[str, list[Stream]] = defaultdict(list)
        for identity, stream in self._streams:
            if continues(text, stream):
                matches[identity].append(stream)
        # While the original is there too, this is a log of its own that happens to be alike.
        gone = (identity for identity, seen in matches.items() if not any(map(self._stays, seen)))
        return next(gone, "")

    @functools.cached_property
    def _streams(self) -> list[tuple[str, Stream]]:
        found = []
        for batches in streams.every_log():
            other = (last := batches.last()) and Stream.after(last)
            if other and other.log == self.log and self._is_beside(other.place):
                held = Follower(batches, other.place, other.log, self.scratch).streams.values()
                found += [(stream.identity(batches), stream) for stream in held]
        return found

    def _is_beside(self, place: str) -> bool:
        return place != self.place and place.startswith(f"{self.machine.host}/")

    def _stays(self, stream: Stream) -> bool:
        (scratch := self.scratch / "namesake").mkdir(exist_ok=True)
        try:
            for name in self.machine.files_of(stream.place, stream.log):
                with contextlib.ExitStack() as stack:
                    file = stack.enter_context(self.machine.opener(stream.place)(name))
                    if names.COMPRESSED.search(name):
                        file, _ = stack.enter_context(content.unpacked(file, name, scratch))
                    file = stack.enter_context(content.in_utf8(file, scratch))
                    if continues(content.past_hole(file, ()), stream):
                        return True
        except (FileNotFoundError, NotADirectoryError):
            return False
        except PermissionError:
            return True
        return False
