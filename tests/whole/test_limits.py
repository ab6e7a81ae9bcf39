"""Input past a stated limit is refused with a message, in little memory and time."""

import gzip
import json
import resource
from datetime import UTC, datetime
from pathlib import Path

import pytest

from etl.demo.server import Response, Server
from etl.sfgov.demo import CASE_COLUMNS
from etl.sfgov.demo_portal import Dataset
from tests.support.running import command

pytestmark = pytest.mark.fault

MIB = 1 << 20
HEADER = b"id,day,item,amount\n"


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (1536 * MIB,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


def refusal(*arguments, **env):
    output = command("etl", "run", *arguments, env=env, preexec_fn=capped, code=1)
    assert "Traceback" not in output
    return output


def bomb(start, line, mib=2048):
    """Gzip members may follow one another, so one packed block is repeated."""
    return gzip.compress(start) + gzip.compress(line * (16 * MIB // len(line))) * (mib // 16)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: bomb(HEADER, b"1,2026-01-05,Mug,1\n"), "unpack"),
        (lambda: HEADER + b"1,2026-01-05," + b"x" * 50 * MIB + b",1\n", "2 MiB"),
        (
            lambda: HEADER[:-1] + b"".join(b",c%d" % n for n in range(50_000)) + b"\n1\n",
            "50,004 fields, which is past the limit",
        ),
        (lambda: b'[{"id": ' + b"[" * 100_000 + b"]" * 100_000 + b"}]", "64"),
    ],
    ids=["unpacked size", "row", "columns", "nesting"],
)
def test_a_table_file(content, message):
    command("etl", "new", "orders")
    Path("orders/sample.csv").write_bytes(content())
    assert message in refusal("orders")


def test_a_log_archive():
    Path("logs").mkdir()
    Path("logs/app.log.1.gz").write_bytes(bomb(b"2026-01-05 10:00:00,000 - INFO - a - b\n", b"\n"))
    assert "unpack" in refusal("logs", "--source", "logs")


def test_a_reply():
    reply = Response(bomb(b"[", b" "), headers={"Content-Encoding": "gzip"})
    with Server(lambda request: reply) as server:
        assert "larger than the limit" in refusal("mlb", ETL_MLB__URL=server.url)


def test_a_download():
    command("etl", "new", "orders")
    with Server(lambda request: Response(headers={"Content-Length": 5000 * MIB})) as server:
        assert "larger than the limit" in refusal("orders", ETL_ORDERS__SOURCE=server.url)


def test_the_settings_file():
    with Path("huge.toml").open("wb") as file:
        file.truncate(8192 * MIB)
    assert "larger than 1 MiB" in refusal("mlb", ETL_CONFIG="huge.toml")


def test_nested_settings():
    Path("deep.toml").write_text("a = " + "[" * 400_000 + "]" * 400_000)
    assert "Cannot read the settings file" in refusal("mlb", ETL_CONFIG="deep.toml")


@pytest.mark.parametrize("task", ["etl.taxi:LoadTrips", "etl.sfgov:LoadDataset"])
def test_a_file_to_import(task):
    with Path("huge.csv").open("wb") as file:
        file.truncate(65 * 1024 * MIB)
    assert "larger than 64 GiB" in refusal(task, "--source", "huge.csv")


def test_a_portals_page(monkeypatch):
    cases = Dataset(CASE_COLUMNS, modified=datetime(2026, 1, 5, tzinfo=UTC))
    page = Response(bomb(b"[", b" "), headers={"Content-Encoding": "gzip"})

    def portal(request):
        return Response.json(cases.metadata()) if request.path.startswith("/api/views") else page

    with Server(portal) as server:
        output = refusal("etl.sfgov:LoadDataset", ETL_SFGOV__URL=server.url)
    assert "larger than the limit" in output


def test_the_cities():
    cities = json.dumps([f"{n / 100},8" for n in range(5000)])
    assert "at most 500" in refusal("weather", "--cities", cities, ETL_OFFLINE=1)


def test_a_log_line_is_cut():
    Path("logs").mkdir()
    start = b"2026-01-05 10:00:00,000 - ERROR - a - "
    Path("logs/app.log.gz").write_bytes(bomb(start, b"xy", 800) + gzip.compress(b"\n" + start))
    assert "2 rows loaded" in command("etl", "run", "logs", "--source", "logs", preexec_fn=capped)
