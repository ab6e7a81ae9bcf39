"""The statements that we send to Spark's server, replayed on Apache Hive's own compiler."""

import re
from datetime import date, datetime

import pytest
from impala.error import Error

from etl import Table, Warehouse
from etl.demo.server import Server
from etl.taxi import TaxiReport
from etl.taxi.demo import Host
from etl.warehouse.hive.session import _SETTINGS, HiveSession
from tests.support.hive_cli import HiveCli
from tests.support.running import build
from tests.warehouse.loading import load, rebuild

pytestmark = [pytest.mark.hive, pytest.mark.timeout(900)]

SETTINGS = [
    f"SET {name.removeprefix('set:hiveconf:')}={value}"
    for name, value in _SETTINGS.items()
    if name.startswith("set:hiveconf:")
]


@pytest.fixture
def apache_hive(tmp_path):
    return HiveCli(tmp_path / "hive")


@pytest.fixture
def script(monkeypatch):
    """What Hive would be sent from here on. Queries, which would start a job, are explained."""
    statements, start, send = [], HiveSession.__init__, HiveSession.run

    def start_session(*arguments):
        statements.append("USE default")
        start(*arguments)

    def record(session, sql):
        try:
            send(session, sql)
        except Error:
            # The other statements that fail are looks at what is not there yet.
            if sql.endswith(" CASCADE"):
                statements.append(sql)
            raise
        if statements[-1] != f"{sql} CASCADE":
            statements.append(f"EXPLAIN {sql}" if re.search(r"\bSELECT\b", sql) else sql)

    monkeypatch.setattr(HiveSession, "__init__", start_session)
    monkeypatch.setattr(HiveSession, "run", record)
    return statements


def test_the_taxi_report_compiles_with_hives_defaults(
    apache_hive, hive_url, script, tmp_path, monkeypatch
):
    monkeypatch.setenv("ETL_WAREHOUSE", hive_url)
    with Server(Host(tmp_path, trips=200)) as tlc:
        monkeypatch.setenv("ETL_TAXI__URL", tlc.url)
        build(TaxiReport(date(2020, 12, 1)))
    # One builds each of the four summaries, and the report reads each with another.
    assert sum("GROUP BY" in statement for statement in script) == 8
    apache_hive.run(script)


def test_hive_reads_what_loads_and_rebuilds_leave(apache_hive, hive_server, script):
    warehouse = Warehouse.at(hive_server.url("compiled"))
    table, whole = Table(warehouse, "things"), Table(warehouse, "whole")
    load(table.partition(p=3), {"old": ["x"]})
    rebuild(table, {1: {"n": [1]}, 2: {"n": [2]}})
    load(table.partition(p=1), {"n": [10], "added": ["later"]})
    load(whole, {"a": [1]})
    load(whole, {"b": ["other"]})
    load(whole, {"b": ["other"], "c": [datetime(2021, 7, 1, 12, 30)]})
    warehouse.checksum("things")
    warehouse.query("SELECT p, count(*) AS c FROM things GROUP BY 1")
    warehouse.keep_copy("things", "kept")
    scans = [
        "SELECT 'row', p, n, added FROM compiled.things",
        "SELECT 'row', b, c FROM compiled.whole",
    ]
    printed = apache_hive.run([*SETTINGS, *script, *scans])
    rows = [line.split("\t")[1:] for line in printed if line.startswith("row\t")]
    assert rows == [["1", "10", "later"], ["2", "2", "NULL"], ["other", "2021-07-01 12:30:00"]]
