"""What a fetch can override, and what a fetch() of its own can call."""

import re
from dataclasses import replace

import pytest

from etl.demo.server import Response, Server
from tests.api.service import CURSOR, PAGINGS
from tests.support.running import attempt, build

FILTER = """
def encode_parameters(self, parameters):
    return {"$filter": " and ".join(f"{name} gt {value}" for name, value in parameters.items())}
"""
LAGGING = """
def check_reply(self, reply):
    if "Lagging" in reply.headers:
        raise api.Stale(reply)
"""
OWN_FETCH = """
def fetch(self):
    version = self.get(os.environ["VERSION_URL"], parse=lambda reply: int(reply.body))
    rows = self.read_records({}, ["id", "absent"], version=version)
    with etl.duck.connect() as db:
        self.record(rows=db.execute(rows).fetchall())

def auth(self):
    return api.bearer("invented-42")
"""


def test_paging_and_cursor_can_share_one_expression(declare, service):
    def decoded(request):
        if "$filter" not in request.query:
            return None
        asked = dict(re.findall(r"(\w+) gt (\S+)", request.query["$filter"]))
        return service(replace(request, query=asked))

    service.fill(7)
    service.meddle = decoded
    load = declare(PAGINGS["keyset"], CURSOR, FILTER)
    build(load)
    service.put(8)
    build(load)
    assert load.output().count() == 8
    assert re.fullmatch(r"since gt \S+ and after gt 8", service.requests[-1].query["$filter"])


def test_a_stale_reply_is_asked_for_again_and_never_stored(declare, service):
    service.fill(3)
    stale = [Response.json({"data": {"items": []}}, Lagging="yes")] * 31
    service.meddle = lambda request: stale and stale.pop()
    load = declare(PAGINGS["keyset"], LAGGING)
    assert "answers from an older version" in attempt(load).error
    build(load)
    assert load.output().count() == 3


def test_a_read_of_ones_own_resumes_only_within_a_version(declare, service, monkeypatch):
    fetch = declare(PAGINGS["keyset"], OWN_FETCH).requires()
    monkeypatch.setenv("VERSION_URL", f"{service.url}/version")
    service.fill(7)

    def pages_asked(version, failing=None):
        def meddle(request):
            if request.path == "/version":
                return Response.json(version)
            return request.query.get("after", "0") == failing and Response(status=503)

        service.meddle = meddle
        service.requests.clear()
        assert attempt(fetch).ok == (failing is None)
        return sorted({r.query.get("after", "0") for r in service.requests if r.path == "/orders"})

    assert pages_asked(1, failing="5") == pages_asked(2, failing="5") == ["0", "5"]
    assert pages_asked(2) == ["5", "7"]
    assert fetch.output().facts["rows"] == [[str(n), None, n] for n in range(1, 8)]
    assert pages_asked(2) == ["0", "5", "7"]


@pytest.mark.parametrize("extra", [{"meta": {"total": 2}}, {"meta": {"total": 1}, "errors": ["x"]}])
def test_a_read_of_ones_own_is_whole_or_fails(declare, service, monkeypatch, extra):
    monkeypatch.setenv("VERSION_URL", f"{service.url}/version")
    page = {"data": {"items": [{"id": 1}]}, **extra}
    service.meddle = lambda request: Response.json(1 if request.path == "/version" else page)
    fetch = declare(OWN_FETCH, 'total = "meta.total"').requires()
    assert "some may be missing" in attempt(fetch).error


def test_a_request_of_ones_own_takes_the_login_to_no_other_origin(declare, monkeypatch):
    with Server(lambda request: Response.json(1)) as other:
        monkeypatch.setenv("VERSION_URL", other.url)
        assert "Credentials go only to" in attempt(declare(OWN_FETCH).requires()).error
    assert other.requests == []
