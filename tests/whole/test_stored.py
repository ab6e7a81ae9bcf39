"""Data folders that earlier releases wrote open whole."""

import json
import tarfile
from pathlib import Path

import pytest
import time_machine

from etl.core.registry import installed_pipelines
from etl.operate.pipelines import Job
from etl.operate.runs import past_runs
from tests.support.forking import forked, succeeds
from tests.support.running import build
from tests.whole.make_stored import row_counts


@pytest.mark.parametrize(
    "archive", sorted(Path(__file__).with_name("stored").glob("*.tar.xz")), ids=lambda p: p.name
)
def test_its_tables_history_and_raw_layer_are_read(archive, monkeypatch):
    with tarfile.open(archive) as packed:
        packed.extractall(filter="data")
    made = json.loads(Path("data/made.json").read_text())
    offline = {"ETL_OFFLINE": "1", "ETL_MLB__TEAM": "Alder Bay Herons", "ETL_INVENTED": "1"}
    for name, value in (made["env"] | offline).items():
        monkeypatch.setenv(name, value)

    assert row_counts() == made["rows"]
    # An edit to a pipeline since the archive was made leaves its partitions stale, and no more.
    code, output = forked("verify")
    differing = [line for line in output.splitlines() if line.startswith("DIFFERS")]
    assert all(line.endswith(": Older code built it.") for line in differing), output
    assert f" {len(differing)} differed" in output
    assert code == (1 if differing else 0)
    runs = list(past_runs())
    assert {(run.pipeline, run.status) for run in runs} == {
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
