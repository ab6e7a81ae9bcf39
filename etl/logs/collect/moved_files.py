"""Finds out whether a new file was moved or copied from another log.

Only the fetch can tell, because it can look whether the original is still there. It records the
original in the batch, and `parse.duplicates` then counts their common lines once.
"""

import contextlib
import functools
from dataclasses import dataclass
from pathlib import Path

import etl
from etl.logs.collect import discovery, matching, raw_layer, rotation, unpacking
from etl.logs.collect.discovery import Machine
from etl.logs.collect.raw_layer import Stream
from etl.logs.collect.unpacking import Content

# A search for a trimmed copy reads a whole stream, so only the newest few are searched.
_MAX_SEARCHED = 5


@dataclass
class MovedFiles:
    """Searches the logs that a file could come from.

    Those are the logs of the same name in the machine's other folders and, if this log is new, the
    older logs in its own folder.
    """

    machine: Machine
    place: str
    log: str
    is_new: bool
    scratch: Path

    def origin_of(self, text: Content) -> tuple[str, Content]:
        """Return the identity of the stream that the file comes from, or "", and the file.

        If the file is a trimmed copy, it is returned with its start put back.
        """
        for batches, stream in self._streams:
            if matching.agrees(batches, stream, text) and self._can_be_original(stream):
                return stream.identity(batches), text
        if not self.is_new:
            return "", text
        for batches, stream in self._streams[:_MAX_SEARCHED]:
            if cut := matching.find_trim_offset(batches, stream, text, min_lines=2):
                return stream.identity(batches), matching.with_start_restored(
                    batches, stream, cut, text
                )
        return "", text

    def _can_be_original(self, stream: Stream) -> bool:
        # Two programs in different folders may write the same line at the same time.
        return stream.place == self.place or not self._is_still_there(stream)

    @functools.cached_property
    def _streams(self) -> list[tuple[etl.Batches, Stream]]:
        """The streams of the candidate logs, the most recently modified first."""
        found = [
            (batches, stream)
            for batches in raw_layer.all_logs()
            if (last := batches.last()) and self._is_candidate(batches, Stream.from_batch(last))
            for stream in rotation.streams_of(batches)
        ]
        return sorted(found, key=lambda pair: pair[1].modified, reverse=True)

    def _is_candidate(self, batches: etl.Batches, other: Stream) -> bool:
        if other.place == self.place:
            return self.is_new and other.log != self.log and batches[1].added_at < etl.started()
        return other.log == self.log and other.place.startswith(f"{self.machine.host}/")

    def _is_still_there(self, stream: Stream) -> bool:
        """Whether a file in the stream's own folder still holds that stream."""
        scratch = self.scratch / "original"
        scratch.mkdir(exist_ok=True)
        try:
            for name in self.machine.files_of(stream.place, stream.log):
                with contextlib.ExitStack() as stack:
                    file = stack.enter_context(self.machine.opener(stream.place)(name))
                    if discovery.COMPRESSED.search(name):
                        file, _ = stack.enter_context(unpacking.unpacked(file, name, scratch))
                    file = stack.enter_context(unpacking.as_utf8(file, scratch))
                    if matching.continues(unpacking.skip_leading_nuls(file, ()), stream):
                        return True
        except (FileNotFoundError, NotADirectoryError):
            return False
        except PermissionError:
            return True
        return False
