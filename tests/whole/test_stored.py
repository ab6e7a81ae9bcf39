"""Data folders that earlier releases wrote open whole."""

import json
import tarfile
from pathlib import Path

import pytest
import time_machine

from etl.core import run
from etl.core.registry import installed_pipelines
from etl.operate import verify
from etl.operate.pipelines import Job
from etl.operate.runs import past_runs
from tests.support.forking import succeeds
from tests.support.running import build
from tests.whole.make_stored import row_counts


def archives(pattern):
    found = sorted(Path(__file__).with_name("stored").glob(pattern))
    assert found
    return pytest.mark.parametrize("archive", found, ids=lambda path: path.name)


def unpacked(archive):
    with tarfile.open(archive) as packed:
        packed.extractall(filter="data")
    return json.loads(Path("data/made.json").read_text())


def damage():
    """What `etl verify` finds, but for partitions whose code has been edited since."""
    with run.pinned(run.RunOptions(offline=True, ignore_imports=True)):
        findings = list(verify.inspect())
    assert findings
    return [each for each in findings if each.problem not in (None, verify.STALE)]


@archives("formats-*")
def test_its_tables_history_and_raw_layer_are_read(archive, monkeypatch):
    made = unpacked(archive)
    offline = {"ETL_OFFLINE": "1", "ETL_MLB__TEAM": "Alder Bay Herons", "ETL_INVENTED": "1"}
    for name, value in (made["env"] | offline).items():
        monkeypatch.setenv(name, value)

    assert row_counts() == made["rows"]
    assert damage() == []
    runs = list(past_runs())
    assert {(each.pipeline, each.status) for each in runs} == {
        (p, "succeeded") for p in installed_pipelines()
    }

    Path("data/warehouse.duckdb").unlink()
    with time_machine.travel(runs[0].ended):
        succeeds("verify", "--repair")
    assert {t: n for t, n in row_counts().items() if t in made["rows"]} == made["rows"]

    Path("data/warehouse.duckdb").unlink()
    with time_machine.travel(runs[0].ended):
        for name in installed_pipelines():
            build(Job(name).task())
    rebuilt = row_counts()
    assert {table: rebuilt[table] for table in made["rows"]} == made["rows"]


@archives("shop-*")
def test_a_project_with_sources_models_and_an_export_goes_on(archive, monkeypatch):
    made = unpacked(archive)
    monkeypatch.setenv("ETL_OFFLINE", "1")
    monkeypatch.setenv("ETL_SHOP__ORDERS_URL", "http://127.0.0.1:9")

    assert row_counts() == made["rows"]
    succeeds("verify")
    runs = list(past_runs())
    assert [each.status for each in runs] == ["succeeded"] * 3

    Path("data/warehouse.duckdb").unlink()
    with time_machine.travel(runs[0].ended):
        succeeds("run", "shop")
    assert row_counts() == made["rows"]
