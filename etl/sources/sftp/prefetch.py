"""Reads part of a remote file with paramiko's prefetch, which keeps many requests in flight."""

from collections.abc import Iterator
from typing import Any, cast

import paramiko

# Every server must accept reads of the first size. OpenSSH accepts the second.
_SAFE_READ, _LARGE_READ = 32 << 10, 255 << 10
# A prefetch cannot be stopped and is held in memory, so each has only this many requests.
_REQUESTS = 32


def blocks(file: paramiko.SFTPFile, start: int, end: int) -> Iterator[bytes]:
    channel = file.sftp.get_channel()
    assert channel and channel.transport
    size = _LARGE_READ if "OpenSSH" in channel.transport.remote_version else _SAFE_READ
    while start < end:
        first, last = start, min(start + _REQUESTS * size, end)
        reader = _Reader(file.sftp, cast(bytes, file.handle), "rb")
        reader.MAX_REQUEST_SIZE = size
        reader.seek(first)
        reader.prefetch(last)
        while start < last:
            wanted = min(size, last - start)
            if block := reader.read(wanted):
                start += len(block)
                yield block
            if len(block) < wanted:
                # Some request lay past the file's end, but perhaps not this one.
                length = file.stat().st_size or 0
                if start == first and length >= end:
                    return
                end = min(end, length)
                break


class _Reader(paramiko.SFTPFile):
    """Runs one prefetch on another file's handle. Unread replies are dropped with this object."""

    def _start_prefetch(self: Any, chunks: Any, max_concurrent_requests: Any = None) -> None:
        # paramiko asks from a thread. If the reader overtakes it, the rest is fetched twice.
        self._prefetching = True
        self._prefetch_thread(chunks, None)

    def _close(self, async_: bool = False) -> None:
        """The handle stays open for its owner."""
