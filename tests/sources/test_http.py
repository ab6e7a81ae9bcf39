import gzip
import socket
import time
from datetime import timedelta
from pathlib import Path

import luigi
import pytest

import etl
from etl.demo.server import Response, Server
from etl.sources.http import Http, Refused, Transient, Unreachable
from tests.support.running import attempt, build, free_port

BODY = bytes(range(256)) * 1000


@pytest.fixture
def pauses(monkeypatch):
    slept = []
    monkeypatch.setattr("tenacity.nap.time.sleep", slept.append)
    monkeypatch.delenv("ETL_HTTP__BACKOFF_SECONDS")
    return slept


def in_turn(*responses):
    queue = list(responses)
    return Server(lambda request: queue.pop(0) if len(queue) > 1 else queue[0])


@pytest.mark.parametrize(
    "fault",
    [
        Response(status=503),
        Response(b"<html>Please log in</html>"),
        Response(b'{"a": '),
        Response(b"[1]", headers={"Content-Length": "99"}),
        Response(b"[" * 100_000),
        Response(b"not gzip", headers={"Content-Encoding": "gzip"}),
    ],
)
def test_a_passing_fault_is_retried_and_a_lasting_one_fails(fault, pauses):
    with in_turn(fault, Response.json([2])) as server:
        assert Http().json(server.url) == [2]
    assert server.requests[0].headers["User-Agent"].startswith("luigi-etl/")
    pauses.clear()
    with in_turn(fault) as server, pytest.raises(Transient, match=server.url):
        Http().json(server.url)
    assert pauses == [0.5, 1, 2, 4]


def test_retry_after_is_obeyed_up_to_a_bound(pauses):
    with in_turn(Response(status=429, headers={"Retry-After": "7"}), Response.json(1)) as server:
        Http().json(server.url)
    with in_turn(Response(status=429, headers={"Retry-After": "3600"})) as server:  # noqa: SIM117
        with pytest.raises(Transient, match="in 3600 s"):
            Http().json(server.url)
    assert pauses == [7]


def test_a_refusal_is_not_retried_and_its_message_has_no_query():
    with in_turn(Response(b"No such club", 404)) as server, pytest.raises(Refused) as caught:
        Http().json(f"{server.url}/teams", {"apikey": "hunter2"})
    assert str(caught.value) == f"{server.url}/teams answered 404: No such club"
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "large", [Response(BODY), Response(gzip.compress(BODY), headers={"Content-Encoding": "gzip"})]
)
def test_the_size_limit_counts_unpacked_bytes(large):
    with in_turn(large) as server, pytest.raises(etl.EtlError, match="limit of 100,000 bytes"):
        Http().json(server.url, limit=100_000)


def test_a_secret_header_does_not_follow_a_redirect_elsewhere():
    with (
        in_turn(Response.json(1)) as other,
        in_turn(Response(status=301, headers={"Location": other.url})) as first,
    ):
        Http(secrets={"X-Token": "hunter2"}).json(first.url)
    assert [s.requests[0].headers["X-Token"] for s in (first, other)] == ["hunter2", None]


def test_a_silent_server_times_out(monkeypatch):
    monkeypatch.setenv("ETL_HTTP__TIMEOUT_SECONDS", "0.05")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        host = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(Unreachable, match=f"{host}: timed out.*make demo"):
            Http().json(f"http://{host}")


def test_a_slow_answer_of_a_host_that_is_there_is_asked_for_again(monkeypatch):
    monkeypatch.setenv("ETL_HTTP__TIMEOUT_SECONDS", "0.5")
    monkeypatch.setattr("etl.sources.http._UNREACHABLE_SECONDS", 0)
    delays = [0, 1]
    with Server(lambda _: time.sleep(delays.pop(0) if delays else 0) or Response.json(1)) as server:
        http = Http()
        assert http.json(server.url) == http.json(server.url) == 1


@pytest.mark.parametrize("sign", "/?#[")
def test_no_part_of_an_unescaped_password_is_shown(sign):
    with pytest.raises(etl.EtlError, match=r"not a valid URL|Cannot reach") as caught:
        Http().json(f"http://me:hunter{sign}gatherer@127.0.0.1:{free_port()}")
    assert "hunter" not in str(caught.value) and "gatherer" not in str(caught.value)


class Archive:
    """Serves one file with ranges and validators, and can cut replies short."""

    def __init__(self, body, cuts=0):
        self.body, self.cuts = body, cuts

    def __call__(self, request):
        headers = {"ETag": f'"{hash(self.body)}"'}
        if request.headers["If-None-Match"] == headers["ETag"]:
            return Response(status=304)
        body, status = self.body, 200
        if request.headers["If-Range"] == headers["ETag"]:
            start = int(request.headers["Range"][6:-1])
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
            body, status = body[start:], 206
        headers["Content-Length"] = len(body)
        self.cuts -= 1
        return Response(body[:70_000] if self.cuts >= 0 else body, status, headers)


class GetFile(etl.Download):
    url = luigi.Parameter()
    name = luigi.Parameter("a")

    def address(self):
        return self.url

    def output(self):
        return self.raw("file.bin")


@pytest.mark.parametrize("later", [BODY, BODY[::-1]], ids=["same", "replaced"])
def test_a_download_resumes_in_a_later_run_unless_the_file_was_replaced(later, monkeypatch):
    monkeypatch.setenv("ETL_HTTP__ATTEMPTS", "2")
    with Server(archive := Archive(BODY, cuts=2)) as server:
        task = GetFile(server.url)
        assert "was cut off" in attempt(task).error
        assert not task.output().editions()
        archive.body = later
        build(task)
    assert int(server.requests[-1].headers["Range"][6:-1]) > 70_000
    assert task.output().path.read_bytes() == later
    assert len(list(task.output().location.iterdir())) == 2


def test_an_unchanged_file_is_not_sent_again_unless_forced(monkeypatch):
    monkeypatch.setattr(GetFile, "max_age", lambda self: timedelta(0))
    with Server(archive := Archive(b"one")) as server:
        for archive.body in (b"one", b"one", b"two"):
            build(task := GetFile(server.url))
        monkeypatch.setenv("ETL_FORCE", "GetFile")
        build(task)
    assert [bool(r.headers["If-None-Match"]) for r in server.requests] == [False, True, True, False]
    assert [path.read_bytes() for path in task.output().editions()] == [b"one", b"two"]


def test_a_local_file_is_copied_when_it_changes():
    assert "neither a file nor" in attempt(GetFile("mine.csv")).error
    for text, built in [("one", ["GetFile"]), ("one", []), ("two", ["GetFile"])]:
        Path("mine.csv").write_text(text)
        assert build(GetFile("mine.csv")).built == built


def test_a_run_waits_for_an_unreachable_host_only_once(pauses):
    url = f"http://127.0.0.1:{free_port()}"
    result = attempt(*(GetFile(url, name) for name in "abc"))
    assert result.error.count(f"Cannot reach {url[7:]}: Connection refused") == 3
    assert pauses == [0.5, 1, 2, 4]
