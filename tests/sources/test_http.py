import contextlib
import functools
import gzip
import itertools
import os
import random
import socket
import ssl
import subprocess
import threading
from base64 import b64encode
from datetime import timedelta
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import luigi
import pytest

import etl
from etl.demo.server import Response, Server
from etl.sources import urls
from etl.sources.http import Http, Refused, Transient, Unreachable
from etl.sources.http.session import Session
from tests.support.running import attempt, build, free_port, program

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


@pytest.fixture
def stalling(monkeypatch):
    """Makes a server that never answers the given requests, counted from 0.

    Only those requests get a short timeout, so a busy machine cannot make another one fail.
    """
    monkeypatch.setattr("etl.sources.http.client._UNREACHABLE_SECONDS", 0)
    send, count, has_ended = Session.request, itertools.count(), threading.Event()

    def answer(request):
        if request.headers["X-Stall"]:
            has_ended.wait()
        return Response.json(1)

    @contextlib.contextmanager
    def serve(*turns):
        def request(session, method, url, **options):
            if next(count) in turns:
                options |= {"timeout": (30, 0.05), "headers": {"X-Stall": "yes"}}
            return send(session, method, url, **options)

        monkeypatch.setattr(Session, "request", request)
        with Server(answer) as server:
            try:
                yield server
            finally:
                has_ended.set()

    return serve


def test_a_first_reply_that_stalls_is_asked_for_again(stalling):
    with stalling(0) as server:
        assert Http().json(server.url) == 1


def test_a_host_that_has_answered_any_task_of_the_run_gets_every_attempt(stalling):
    with stalling(1, 2) as server:
        assert len(build(*(GetFile(server.url, name) for name in "abc")).built) == 3


def test_a_request_that_fails_does_not_write_off_a_host_that_has_answered(stalling, monkeypatch):
    monkeypatch.setenv("ETL_HTTP__ATTEMPTS", "1")
    with stalling(1) as server:
        result = attempt(*(GetFile(server.url, name) for name in "abc"))
    assert "did not answer in time" in result.error
    assert len(result.built) == 2


class TlsServer(Server):
    """Has a certificate of its own making, and hangs up on the first `hang_ups` handshakes."""

    def __init__(self, hang_ups=0):
        super().__init__(lambda _: Response.json(1))
        self.url, self.hang_ups, self.handshakes = f"https://127.0.0.1:{self.port}", hang_ups, 0
        options = "req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
        argv = [program("openssl", "openssl"), *options.split()]
        argv += ["-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run(argv, check=True, capture_output=True)
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.load_cert_chain("cert.pem", "key.pem")

    def get_request(self):
        link, address = super().get_request()
        self.handshakes += 1
        if self.handshakes <= self.hang_ups:
            with link:
                link.recv(1 << 16)
            raise OSError
        return self.context.wrap_socket(link, server_side=True), address


@pytest.fixture
def usual_trust(monkeypatch):
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_a_strange_certificate_fails_at_once_with_a_remedy_that_works(
    variable, usual_trust, monkeypatch
):
    with TlsServer() as server:
        with pytest.raises(etl.EtlError, match=r"not trusted: self.signed.*REQUESTS_CA_BUNDLE"):
            Http().json(server.url)
        assert server.handshakes == 1
        monkeypatch.setenv(variable, "cert.pem")
        assert Http().json(server.url) == 1
        monkeypatch.setenv("no_proxy", "localhost")
        with pytest.raises(etl.EtlError, match="not trusted: Hostname mismatch"):
            Http().json(server.url.replace("127.0.0.1", "localhost"))


def test_a_handshake_that_the_server_closes_is_tried_again(usual_trust, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
    with TlsServer(hang_ups=2) as server:
        assert Http().json(server.url) == 1
    assert server.handshakes == 3


def test_a_missing_bundle_of_authorities_is_named(monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", "gone.pem")
    with pytest.raises(etl.EtlError, match=r"gone\.pem\. Check REQUESTS_CA_BUNDLE"):
        Http().json(f"https://127.0.0.1:{free_port()}")


@pytest.mark.parametrize(
    ("secrets", "login", "sent"),
    [
        ({"Authorization": "Bearer mine"}, "", "Bearer mine"),
        ({}, "me:mine@", f"Basic {b64encode(b'me:mine').decode()}"),
        ({}, "", f"Basic {b64encode(b'anyone:netrc').decode()}"),
    ],
)
def test_netrc_is_used_only_if_the_caller_has_no_login(secrets, login, sent, monkeypatch):
    Path("netrc").write_text("default login anyone password netrc\n")
    monkeypatch.setenv("NETRC", "netrc")
    with in_turn(Response(status=302, headers={"Location": "/moved"}), Response.json(1)) as server:
        Http(secrets=secrets).json(server.url.replace("//", f"//{login}"))
    assert [request.headers["Authorization"] for request in server.requests] == [sent, sent]


TOKEN = "Zq81xKfa77TTb0"


@pytest.mark.parametrize("path", [f"/share/{TOKEN}/orders.csv", f"/bot7:{TOKEN}", f"/{TOKEN}.csv"])
@pytest.mark.parametrize(
    "service",
    [
        lambda request: Response(f"Cannot GET {request.path}".encode(), 404),
        lambda request: Response(f"Bad key {request.query['api_key']}".encode(), 503),
        lambda _: Response(b"1", headers={"Content-Length": "99", "ETag": '"1"'}),
        lambda _: Response(headers={"Content-Length": str(1 << 40)}),
    ],
    ids=["refused", "failing", "cut", "large"],
)
def test_a_token_in_the_path_is_neither_shown_nor_stored(path, service, monkeypatch):
    monkeypatch.setenv("ETL_HTTP__ATTEMPTS", "1")
    with Server(service) as server, pytest.raises(etl.EtlError, match=server.url) as caught:
        url = f"{server.url}{path}?api_key=x{TOKEN}"
        Http().download(url, Path("file"), partial=Path("partial"))
    assert TOKEN not in str(caught.value) + "".join(p.read_text() for p in Path().glob("partial*"))


def test_an_ordinary_path_is_shown_whole():
    url = "https://files.example/api/v1/trip-data/yellow_tripdata_2023-01.parquet"
    assert urls.masked(url) == url


@pytest.mark.parametrize("start", ["htps://", "http:/", "http//", "http:", "://", ""])
@pytest.mark.parametrize("rest", [f"me:{TOKEN}@127.0.0.1/a.csv", f"127.0.0.1/{TOKEN}/{'a' * 300}"])
def test_an_address_with_a_mistyped_scheme_is_not_shown(start, rest):
    download = type("Mistyped", (etl.Download,), {"address": lambda _: start + rest})()
    for ask in (download.probe, lambda: Http().json(start + rest)):
        with pytest.raises(etl.EtlError, match=r"start.* with http://|not a valid URL") as caught:
            ask()
        assert TOKEN not in str(caught.value)


@pytest.mark.parametrize("sign", "/?#[")
def test_no_part_of_an_unescaped_password_is_shown(sign):
    with pytest.raises(etl.EtlError, match=r"not a valid URL|Cannot reach") as caught:
        Http().json(f"http://me:hunter{sign}gatherer@127.0.0.1:{free_port()}")
    assert "hunter" not in str(caught.value) and "gatherer" not in str(caught.value)


class Archive:
    """Serves one file with ranges and validators, and can cut replies short."""

    def __init__(self, body, cuts=0, headers=None):
        self.body, self.cuts, self.headers = body, cuts, headers

    def __call__(self, request):
        headers = dict(self.headers or {"ETag": f'"{hash(self.body)}"'})
        if request.headers["If-None-Match"] == headers.get("ETag", ""):
            return Response(status=304)
        body, status = self.body, 200
        if request.headers["If-Range"] in headers.values():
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


LONG_AGO = "Sun, 01 Jan 2023 00:00:00 GMT"
NOISE = random.Random(0).randbytes(200_000)


@pytest.mark.parametrize(
    ("headers", "if_range"),
    [
        ({"ETag": '"1"', "Last-Modified": LONG_AGO}, '"1"'),
        ({"Last-Modified": LONG_AGO}, LONG_AGO),
        ({"ETag": 'W/"1"', "Last-Modified": LONG_AGO}, None),
        ({"Last-Modified": "Fri, 01 Jan 2100 00:00:00 GMT"}, None),
        ({"ETag": '"1"', "Content-Encoding": "gzip"}, None),
    ],
)
def test_a_cut_download_resumes_only_where_that_is_safe(headers, if_range):
    body = gzip.compress(NOISE) if "Content-Encoding" in headers else NOISE
    with Server(Archive(body, cuts=1, headers=headers)) as server:
        Http().download(server.url, Path("file"))
    assert [request.headers["If-Range"] for request in server.requests] == [None, if_range]
    assert Path("file").read_bytes() == NOISE


def test_a_file_is_fetched_whenever_its_date_or_size_differs(tmp_path):
    """Python's file server sends no ETag, and answers 304 for any file that is not newer."""
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    known, fetched = None, []
    versions = [("good", 1000), ("good", 1000), ("poor", 2000), ("good", 1000), ("longer", 1000)]
    with Server(None) as server:
        server.RequestHandlerClass = handler
        for text, modified in versions:
            Path("served").write_text(text)
            os.utime("served", (modified, modified))
            known = Http().download(f"{server.url}/served", copy := Path("copy"), known=known)
            fetched.append(copy.exists() and copy.read_text())
            copy.unlink(missing_ok=True)
    assert fetched == ["good", False, "poor", "good", "longer"]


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
