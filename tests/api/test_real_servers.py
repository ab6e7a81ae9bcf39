"""Against servers that others wrote, on loopback: Datasette, Django REST framework and Kinto."""

import contextlib
import sqlite3
import subprocess
from pathlib import Path

import pytest
import requests

from tests.api.service import stamp
from tests.support.running import BIN, build, free_port, is_listening, wait_until
from tests.warehouse.loading import held

pytestmark = pytest.mark.xdist_group("api servers")

KINTO = """
[app:main]
use = egg:kinto
kinto.storage_backend = kinto.core.storage.memory
kinto.cache_backend = kinto.core.cache.memory
kinto.permission_backend = kinto.core.permission.memory
kinto.userid_hmac_secret = invented
kinto.bucket_create_principals = system.Authenticated
multiauth.policies = basicauth

[server:main]
use = egg:waitress#main
listen = 127.0.0.1:{port}
"""


@contextlib.contextmanager
def serving(port, program, *arguments):
    with subprocess.Popen([BIN / program, *map(str, arguments)]) as process:
        try:
            wait_until(lambda: is_listening(port) or process.poll() is not None)
            assert process.poll() is None
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """Two servers of one SQLite file, and a connection to that."""
    file, ports = tmp_path_factory.mktemp("sites") / "shop.db", (free_port(), free_port())
    site = Path(__file__).with_name("drf_site.py")
    with contextlib.closing(sqlite3.connect(file, isolation_level=None)) as db:
        db.execute("CREATE TABLE items (id INTEGER PRIMARY KEY, price REAL, updated_at TEXT)")
        with (
            serving(ports[0], "datasette", file, "-h", "127.0.0.1", "-p", ports[0]) as datasette,
            serving(ports[1], "python", site, file, ports[1]) as drf,
        ):
            yield {"datasette": datasette, "drf": drf}, db


DATASETTE = "{datasette}/shop/items.json?_shape=objects&_size=50"
ROWS = 'records, total = "rows", "filtered_table_rows_count"'
RESULTS = 'records, total = "results", "count"'
SINCE = 'cursor = api.since("updated_at", "updated_at__gte")'


@pytest.mark.parametrize(
    ("address", "lines"),
    [
        (DATASETTE, [ROWS, 'paging = api.token("next", "_next")', SINCE]),
        (DATASETTE, [ROWS, "paging = api.link_header()"]),
        (DATASETTE, [ROWS, 'paging = api.keyset("id", "id__gte")']),
        ("{drf}/page", [RESULTS, 'paging = api.page_number("page")']),
        ("{drf}/offset?limit=100", [RESULTS, 'paging = api.offset("offset")']),
        ("{drf}/cursor", ['records = "results"', 'paging = api.next_link("next")']),
    ],
    ids=["token", "link_header", "keyset", "page_number", "offset", "next_link"],
)
def test_the_table_follows_a_database(sites, declare, address, lines):
    urls, db = sites
    db.execute("DELETE FROM items")
    items = [(n, n / 4, stamp(days=200 - n)) for n in range(1, 121)]
    db.execute(f"INSERT INTO items VALUES {', '.join(map(str, items))}")
    task = declare(*lines, f"def address(self):\n    return {address.format(**urls)!r}")
    build(task)
    db.execute("UPDATE items SET price = 9.99, updated_at = ? WHERE id = 7", [stamp()])
    db.execute("INSERT INTO items VALUES (121, 1, ?)", [stamp()])
    if SINCE not in lines:
        db.execute("DELETE FROM items WHERE id = 60")
    fetch, _ = build(task).tasks
    found = {number: float(price) for number, price in held(task.output(), "id, price")}
    assert found == dict(db.execute("SELECT id, price FROM items"))
    assert fetch.facts["rows_changed"] == 2
    assert fetch.facts["rows_read"] == (3 if SINCE in lines else 120)


def test_kintos_tombstones_delete_rows_with_no_sweep(declare):
    Path("kinto.ini").write_text(KINTO.format(port=(port := free_port())))
    with serving(port, "pserve", "kinto.ini") as url, requests.Session() as admin:
        admin.auth, notes = ("me", "invented-42"), f"{url}/v1/buckets/shop/collections/notes"
        for place in (f"{url}/v1/buckets/shop", notes):
            admin.put(place).raise_for_status()
        for n in range(12):
            admin.put(f"{notes}/records/r{n}", json={"data": {"n": n}}).raise_for_status()
        task = declare(
            'records, tombstone = "data", "deleted"',
            'paging = api.next_link(api.header("Next-Page"))',
            'cursor = api.since("last_modified", "_since", unit="milliseconds")',
            f'def address(self):\n    return "{notes}/records?_limit=5"',
            'def auth(self):\n    return api.basic("me", "invented-42")',
        )
        build(task)
        admin.delete(f"{notes}/records/r3").raise_for_status()
        admin.put(f"{notes}/records/r4", json={"data": {"n": 40}}).raise_for_status()
        build(task)
        assert sorted(n for (n,) in held(task.output(), "n")) == [0, 1, 2, *range(5, 12), 40]
        assert build(task).built == ["Get"]
