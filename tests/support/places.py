"""A folder of each kind, with ways for a test to change it behind etl's back."""

import itertools
import os
import time
from pathlib import Path

import pytest

KINDS = ["local", "sftp", "s3"]


class OnDisk:
    def __init__(self, path, address):
        self.path, self.address = path, address
        self._clock = itertools.count(int(time.time()) - 86_400)
        path.mkdir()

    def put(self, name, content):
        """The file is dated yesterday, and after all that were put before it."""
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        os.utime(path, (moment := next(self._clock), moment))

    def get(self, name):
        return (self.path / name).read_bytes()

    def delete(self, name):
        (self.path / name).unlink()


class InBucket:
    def __init__(self, bucket):
        self._bucket, self.address = bucket, f"{bucket.address}/shared"
        bucket.put("shared/", b"")

    def put(self, name, content):
        self._bucket.put(f"shared/{name}", content)

    def get(self, name):
        return self._bucket.get(f"shared/{name}")

    def delete(self, name):
        self._bucket.delete(f"shared/{name}")


def place_of(kind, request):
    path = Path("shared").absolute()
    if kind == "s3":
        return InBucket(request.getfixturevalue("bucket"))
    if kind == "local":
        return OnDisk(path, str(path))
    sshd, monkeypatch = map(request.getfixturevalue, ("sshd", "monkeypatch"))
    monkeypatch.setenv("ETL_SSH__FOLDER", str(sshd.client))
    monkeypatch.setenv("ETL_SSH__AGENT", "false")
    return OnDisk(path, sshd.url(path))


@pytest.fixture(params=KINDS)
def place(request):
    return place_of(request.param, request)


@pytest.fixture
def local(request):
    return place_of("local", request)
