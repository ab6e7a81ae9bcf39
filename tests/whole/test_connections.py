"""A connection that drops or stalls halfway is named, and the next run ends exact."""

import os
import re
import tomllib
from pathlib import Path

import pytest

from tests.support.relay import Relay
from tests.support.running import command

pytestmark = [pytest.mark.soak, pytest.mark.parametrize("stalls", [False, True])]


def port_of(url):
    return int(re.search(r"127\.0\.0\.1:(\d+)", url)[1])


def through(relay, url):
    return url.replace(f":{port_of(url)}", f":{relay.port}")


def fails_then_succeeds(relay, *arguments, env):
    output = command("etl", "run", *arguments, env=env, code=1)
    assert f"127.0.0.1:{relay.port}" in output and "Traceback" not in output
    assert re.search("cut off|Cannot reach|connection broke|did not answer", output), output
    relay.limit = float("inf")
    command("etl", "run", *arguments, env=env)


@pytest.mark.parametrize(
    ("pipeline", "setting", "limit"),
    [
        ("mlb", "url", 4000),
        ("taxi", "url", 100_000),
        ("sfgov", "url", 100_000),
        ("weather", "archive_url", 20_000),
    ],
)
def test_to_a_source(pipeline, setting, limit, stalls, heals):
    url = tomllib.loads(Path(os.environ["ETL_CONFIG"]).read_text())[pipeline][setting]
    with Relay(port_of(url), limit=limit, stalls=stalls) as relay:
        env = {f"ETL_{pipeline}__{setting}".upper(): through(relay, url)}
        impatient = {"ETL_HTTP__TIMEOUT_SECONDS": 3, "ETL_HTTP__ATTEMPTS": 2}
        fails_then_succeeds(relay, pipeline, env=env | impatient)
    heals()


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
@pytest.mark.parametrize("limit", [300_000, 1_500_000])
def test_to_a_warehouse(kind, limit, stalls, heals, request, monkeypatch):
    url = request.getfixturevalue(f"{kind}_url")
    with Relay(port_of(url), limit=limit, stalls=stalls) as relay:
        fails_then_succeeds(
            relay, "taxi", env={"ETL_WAREHOUSE": f"{through(relay, url)}?timeout=4"}
        )
    monkeypatch.setenv("ETL_WAREHOUSE", url)
    heals()
