"""A large edition is hashed and flushed while it is being checked."""

import errno
import hashlib

import pytest

import etl
from etl.storage import disk, raw
from tests.support.running import build


class FetchNote(etl.Fetch):
    def output(self):
        return self.raw("note.txt")

    def request(self):
        return "note"

    def fetch(self):
        self.output().draft.write_text("first")


@pytest.fixture(autouse=True)
def _all_are_large(monkeypatch):
    monkeypatch.setattr(raw, "_LARGE_BYTES", 0)


def test_the_receipt_has_the_hash_of_what_was_published(monkeypatch):
    monkeypatch.setattr(FetchNote, "verify", lambda _, path: path.write_text("mended"))
    build(FetchNote())
    assert FetchNote().output().receipt().digest == hashlib.sha256(b"mended").hexdigest()


def test_a_failed_flush_publishes_nothing(monkeypatch):
    """The system reports a lost write only once, so a second flush would succeed."""
    faults, flush = [OSError(errno.EIO, "Input/output error")], disk.flush

    def failing_once(path):
        if path.name == ".edition.tmp" and faults:
            raise faults.pop()
        flush(path)

    monkeypatch.setattr(disk, "flush", failing_once)
    with pytest.raises(etl.EtlError, match="Input/output error"):
        build(FetchNote())
    assert not FetchNote().output().editions()
