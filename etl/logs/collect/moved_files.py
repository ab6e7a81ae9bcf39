"""Sees, while it still can be seen, that a new file is another log's: moved, copied or trimmed.

`copies` then counts their common bytes once, even if they are only a line.
"""

import contextlib
import functools
from dataclasses import dataclass
from pathlib import Path

import etl
from etl.logs.collect import discovery, matching, raw_layer, rotation, unpacking
from etl.logs.collect.discovery import Folders
from etl.logs.collect.raw_layer import Stream
from etl.logs.collect.unpacking import Content

# A search for a trimmed copy reads a whole stream, so it keeps to those that grew last.
_MOST_SEARCHED = 5


@dataclass
class Relatives:
    """The logs of one name in a machine's other folders, and a new log's older neighbours."""

    machine: Folders
    place: str
    log: str
    is_new: bool
    scratch: Path

    def origin_of(self, text: Content) -> tuple[str, Content]:
        """The identity of the stream that `text` comes from or "", and `text` with its start."""
        for batches, stream in self._streams:
            if matching.agrees(batches, stream, text) and self._is_no_twin(stream):
                return stream.identity(batches), text
        for batches, stream in self._streams[:_MOST_SEARCHED] if self.is_new else ():
            if cut := matching.find_cut(batches, stream, text, least_lines=2):
                return stream.identity(batches), matching.restored(batches, stream, cut, text)
        return "", text

    def _is_no_twin(self, stream: Stream) -> bool:
        """Two programs may write the same line at the same time, each in a folder of its own."""
        return stream.place == self.place or not self._stays(stream)

    @functools.cached_property
    def _streams(self) -> list[tuple[etl.Batches, Stream]]:
        """Those that grew last come first."""
        found = [
            (batches, stream)
            for batches in raw_layer.every_log()
            if (last := batches.last()) and self._is_relative(batches, Stream.after(last))
            for stream in rotation.streams_of(batches)
        ]
        return sorted(found, key=lambda pair: pair[1].modified, reverse=True)

    def _is_relative(self, batches: etl.Batches, other: Stream) -> bool:
        if other.place == self.place:
            return self.is_new and other.log != self.log and batches[1].added_at < etl.started()
        return other.log == self.log and other.place.startswith(f"{self.machine.host}/")

    def _stays(self, stream: Stream) -> bool:
        (scratch := self.scratch / "namesake").mkdir(exist_ok=True)
        try:
            for name in self.machine.files_of(stream.place, stream.log):
                with contextlib.ExitStack() as stack:
                    file = stack.enter_context(self.machine.opener(stream.place)(name))
                    if discovery.COMPRESSED.search(name):
                        file, _ = stack.enter_context(unpacking.unpacked(file, name, scratch))
                    file = stack.enter_context(unpacking.in_utf8(file, scratch))
                    if matching.continues(unpacking.past_hole(file, ()), stream):
                        return True
        except (FileNotFoundError, NotADirectoryError):
            return False
        except PermissionError:
            return True
        return False
