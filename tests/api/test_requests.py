"""Logins, POST, limits, resumption, and the replies that are refused."""

import base64
import itertools
import json
from pathlib import Path
from urllib.parse import parse_qsl

import pytest

from etl.demo.server import Response, Server
from etl.sources.rate_limit import RateLimiter
from tests.api.service import CURSOR, PAGINGS
from tests.support.forking import fails, forked, succeeds
from tests.support.running import attempt, build

SECRET = "s3cret-K3y/42"


def ids(fetch):
    return sorted(map(int, fetch.output().to_arrow()["id"].to_pylist()))


def auth(expression):
    return f"def auth(self):\n    return {expression}"


def address(path):
    return f'def address(self):\n    return os.environ["SHOP_URL"] + "{path}"'


def stored():
    files = [path for path in Path("data").rglob("*") if path.is_file()]
    return b"".join(path.read_bytes() for path in files)


@pytest.fixture
def fetching(declare):
    return lambda *lines: declare(*lines).requires()


@pytest.mark.parametrize(
    ("login", "carried"),
    [
        (auth(f"api.bearer(SecretStr('{SECRET}'))"), lambda r: r.headers["Authorization"][7:]),
        (auth(f"api.key('{SECRET}', header='X-Key')"), lambda r: r.headers["X-Key"]),
        (auth(f"api.key('{SECRET}', parameter='k')"), lambda r: r.query["k"]),
        (address(f"/orders?api_key={SECRET}"), lambda r: r.query["api_key"]),
        (
            auth(f"api.basic('me', '{SECRET}')"),
            lambda r: base64.b64decode(r.headers["Authorization"][6:]).decode()[3:],
        ),
    ],
    ids=["bearer", "header", "parameter", "address", "basic"],
)
def test_a_secret_goes_with_each_page_and_is_stored_nowhere(service, fetching, login, carried):
    service.fill(12, url=f"/orders/1?key={SECRET}")
    fetch = fetching(PAGINGS["next_link"], CURSOR, login)
    service.before_request(3, lambda: Response(f"{SECRET} is wrong".encode(), 401))
    error = attempt(fetch).error
    assert "answered 401: *** is wrong. The login is missing, wrong or expired" in error
    assert b"s3cret" not in stored()
    build(fetch)
    assert ids(fetch) == [*range(1, 13)]
    assert {carried(request) for request in service.requests} == {SECRET}
    assert "s3cret" not in str(fetch.output().to_arrow().to_pylist())


def test_credentials_follow_no_link_or_redirect_to_another_origin(service, fetching):
    with Server(lambda request: Response.json({"data": {"items": [{"id": 2}]}})) as other:
        page = {"data": {"items": [{"id": 1}]}, "links": {"next": f"{other.url}/more"}}
        service.meddle = lambda request: Response.json(page)
        login = auth(f"api.key('{SECRET}')")
        assert "credentials go only to" in attempt(fetching(PAGINGS["next_link"], login)).error
        service.meddle = lambda request: Response(status=307, headers={"Location": other.url})
        post = fetching(login, "def body(self):\n    return {}")
        assert "A POST follows no redirect" in attempt(post).error
        assert other.requests == []

        build(fetching(login))
        assert other.requests[0].headers["X-Api-Key"] is None
        service.meddle = lambda request: Response.json(page)
        build(public := fetching(PAGINGS["next_link"]))
    assert ids(public) == [1, 2]


class Authority:
    """Grants tokens that last for two requests, and takes each refresh token once."""

    def __init__(self):
        self.forms, self.refresh_token, self.uses = [], "refresh-0", 0

    def __call__(self, request):
        if request.path != "/token":
            self.uses += 1
            is_valid = request.headers["Authorization"] == f"Bearer access-{len(self.forms)}"
            return None if is_valid and self.uses <= 2 else Response(status=401)
        form = dict(parse_qsl(request.body.decode()))
        client = form.get("client_secret") or base64.b64decode(request.headers["Authorization"][6:])
        is_fresh = form.get("refresh_token", self.refresh_token) == self.refresh_token
        if client not in ("right-1234", b"me:right-1234") or not is_fresh:
            return Response.json({"error": f"invalid_grant {client}"}, 400)
        self.forms.append(form)
        self.refresh_token, self.uses = f"refresh-{len(self.forms)}", 0
        grant = {"access_token": f"access-{len(self.forms)}", "refresh_token": self.refresh_token}
        return Response.json(grant)


@pytest.mark.parametrize(
    ("options", "grant"),
    [
        ("scope='read'", "client_credentials"),
        ("refresh_token='refresh-0', login_in_body=True", "refresh_token"),
    ],
)
def test_an_oauth_token_is_renewed_when_it_is_refused(service, fetching, options, grant):
    def logged_in(secret):
        login = f"api.oauth('{service.url}/token', 'me', '{secret}', {options})"
        return fetching(PAGINGS["token"], auth(login))

    service.fill(22)
    service.meddle = authority = Authority()
    build(fetch := logged_in("right-1234"))
    build(fetch)
    assert ids(fetch) == [*range(1, 23)]
    assert [form["grant_type"] for form in authority.forms] == [grant] * 6
    assert b"access-" not in stored() and b"right-1234" not in stored()
    error = attempt(logged_in("wrong-1234")).error
    assert "The OAuth login failed" in error and "wrong-1234" not in error


def test_an_oauth_token_is_renewed_before_it_expires_and_once_for_a_401(service, fetching):
    def answer(request):
        grant = Response.json({"access_token": "t", "expires_in": 0})
        return grant if request.path == "/token" else refusal

    service.fill(7)
    service.meddle, refusal = answer, None
    build(fetch := fetching(PAGINGS["token"], auth(f"api.oauth('{service.url}/token', 'a', 'b')")))
    refusal = Response(status=401)
    assert "Check auth()" in attempt(fetch).error
    assert [request.path for request in service.requests] == ["/token", "/orders"] * 4


def test_a_post_carries_the_page_and_the_cursor_in_its_body(service, fetching):
    service.fill(7)
    fetch = fetching(
        'paging = api.token("meta.token", "variables.after")',
        'cursor = api.since("updated_at", "variables.since", format="%Y-%m-%d")',
        'def body(self):\n    return {"query": "{ orders }"}',
    )
    build(fetch)
    build(fetch)
    first, second, third = (json.loads(request.body) for request in service.requests)
    assert (first, second) == ({"query": "{ orders }"}, first | {"variables": {"after": 5}})
    assert len(third["variables"]["since"]) == 10


def test_paging_by_a_function(service, fetching):
    service.fill(12)
    step = '{"after": page.records[-1]["id"]} if page.get("meta.token") else None'
    build(fetch := fetching(f"paging = api.custom(lambda page: {step})"))
    assert ids(fetch) == [*range(1, 13)]


def test_a_counter_is_a_cursor_too(service, fetching):
    service.meddle = lambda request: Response.json({"data": {"items": [{"id": 500}]}})
    build(fetch := fetching('cursor = api.since("id", "from", unit="counter")'))
    build(fetch)
    assert service.requests[-1].query["from"] == "400"


def test_workers_share_a_rate_limit(service, declare, shop, monkeypatch):
    # The server's times would also show how long a busy worker takes to send its request.
    wait_for_turn = RateLimiter._wait_for_turn

    def record_turn(limiter):
        wait_for_turn(limiter)
        with Path("turns").open("a") as file:
            file.write(f"{limiter._last_call[0]}\n")

    monkeypatch.setattr(RateLimiter, "_wait_for_turn", record_turn)
    service.fill(12)
    limit = "rate_limit = api.at_most(2, per=timedelta(seconds=0.2))"
    declare(PAGINGS["token"], limit, "part = luigi.IntParameter(0)")
    build(*map(shop().Get, range(3)), workers=3)
    moments = sorted(map(float, Path("turns").read_text().split()))
    assert len(moments) == len(service.requests) == 9
    assert min(late - early for early, late in zip(moments, moments[2:], strict=False)) > 0.19


def test_a_limit_too_long_to_wait_for_keeps_the_pages_for_the_next_run(service, fetching):
    service.fill(12)
    error = attempt(
        fetching(PAGINGS["token"], "rate_limit = api.at_most(2, per=timedelta(1))")
    ).error
    assert "is reached. What was fetched is kept: run again after" in error
    build(fetch := fetching(PAGINGS["token"]))
    assert (ids(fetch), len(service.requests)) == ([*range(1, 13)], 3)


@pytest.mark.parametrize("cursor", [[], [CURSOR]], ids=["no cursor", "cursor"])
def test_a_killed_read_goes_on_from_its_last_page(service, fetching, cursor):
    service.fill(300)
    fetch = fetching(PAGINGS["keyset"], *cursor)
    assert forked("run", "shop:Get", kill_at=60)[0] == -9
    read = len(service.requests)
    assert 10 < read < 60
    service.put(1, amount=-1)
    assert "resuming" in succeeds("run", "shop:Get")
    assert len([request for request in service.requests if "since" not in request.query]) <= 62
    # With a cursor it then catches up on the pages from before the kill.
    assert ids(fetch) == [1] * len(cursor) + [*range(1, 301)]


@pytest.mark.parametrize("spoil", ["the token expires", "the pages are damaged"])
def test_a_read_that_cannot_go_on_starts_again(service, fetching, spoil):
    service.fill(12)
    fetch = fetching(PAGINGS["token"], CURSOR)
    service.before_request(3, lambda: Response(status=403))
    assert "answered 403" in attempt(fetch).error
    if spoil == "the token expires":
        service.before_request(1, lambda: Response(status=400))
    else:
        next(Path("data").rglob("records.jsonl")).write_text("{}\n")
    build(fetch)
    assert ids(fetch) == [*range(1, 13)]


def page(items, **others):
    return Response.json({"data": {"items": items}, **others})


def endless(size):
    counter = itertools.count(1)
    return lambda request: page([{"id": (n := next(counter))}][:size], meta={"token": n})


@pytest.mark.parametrize(
    ("lines", "answer", "message"),
    [
        (['records = "items"'], None, 'no list at records = "items". Try records = "data.items".'),
        ([PAGINGS["token"], 'primary_key = "ID"'], None, "No record has a value for ID"),
        ([], None, "seems to point to a next page, in the header Link"),
        (['paging = api.next_link("next")'], None, "has no next, yet seems to point"),
        (['paging = api.page_number("p")'], None, "repeats a page"),
        (['paging = api.offset("skip")'], None, "repeats a page"),
        (
            ['paging = api.keyset("updated_at", "after")'],
            lambda r: page([{"id": 1}]),
            "no two share",
        ),
        (['paging = "page"'], None, "must come from etl.sources.api"),
        ([PAGINGS["token"]], lambda r: page([], meta={"token": "x"}), "repeats a page"),
        ([PAGINGS["token"], "max_pages = 20"], endless(1), "no last page after 20 pages"),
        ([PAGINGS["token"]], endless(0), "the last 201 were empty"),
        (["paging = api.single_page()", 'total = "meta.total"'], None, "advertises 7 records"),
        ([PAGINGS["token"], 'total = "count"'], None, "no whole number in count"),
        (
            [PAGINGS["token"], 'cursor = api.since("amount", "x")'],
            None,
            "give api.since() its unit",
        ),
        ([PAGINGS["token"], 'cursor = api.since("edited", "x")'], None, "has a value in edited"),
        ([], lambda r: page(None, errors=["Too complex"]), 'with an error: ["Too complex"]'),
        ([], lambda r: Response(b"<html><title>Sign in</title>"), 'a web page, "Sign in"'),
        ([], lambda r: Response(b"[", headers={"Content-Length": "99999999999"}), "than the limit"),
        ([], lambda r: Response(status=404), "answered 404. Check address()."),
        ([auth("api.bearer(None)")], None, "token is empty"),
        (['def address(self):\n    return "orders"'], None, "not a valid URL"),
    ],
)
def test_a_mistake_is_named_and_stores_nothing(service, fetching, lines, answer, message):
    service.fill(7)
    service.meddle = answer or service.meddle
    assert message in attempt(fetch := fetching(*lines)).error
    assert fetch.output().count() == 0
    assert not list(Path("data").rglob("records.jsonl"))


@pytest.mark.parametrize("end", [{"nextSyncToken": "x"}, {"paging": {"cursors": {"after": "x"}}}])
def test_an_only_page_may_have_other_tokens_than_the_next_pages(service, fetching, end):
    service.meddle = lambda request: page([{"id": 1}], **end)
    build(fetch := fetching(PAGINGS["next_link"]))
    assert ids(fetch) == [1]


def test_a_new_query_reads_everything_and_a_new_path_is_another_source(service, fetching):
    service.fill(3)
    build(fetching(CURSOR))
    build(fetching(CURSOR, address("/orders?status=any")))
    assert "since" not in service.requests[-1].query
    assert "--same-source Get" in attempt(fetching(CURSOR, address("/refunds"))).error


def test_doctor_asks_for_one_page_and_stores_nothing(service, declare):
    service.fill(7)
    declare(PAGINGS["token"])
    assert "has 5 records on its first page" in succeeds("doctor", "shop:Load")
    assert len(service.requests) == 1 and not Path("data/raw").exists()
    service.meddle = lambda request: Response(status=401)
    assert "Check auth()" in fails("doctor", "shop:Load")
