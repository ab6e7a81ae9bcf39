"""All five pipelines at once, against the demo's sources."""

import os
import shutil
import time
from pathlib import Path

import pytest

import etl
from tests.support.running import command, start

# Not those whose rows say when they were fetched.
TABLES = {
    "taxi": ["taxi_trips", "taxi_daily"],
    "sfgov": ["sfgov_cases", "sfgov_contracts"],
    "logs": ["log_errors"],
    "weather": ["weather_daily", "weather_hot_days", "weather_hottest_day", "climate_monthly"],
}
_clean = {}


@pytest.fixture(scope="session")
def _demo_settings(tmp_path_factory):
    with start("etl", "demo", "--serve", cwd=tmp_path_factory.mktemp("sources")) as sources:
        [path] = [
            line.partition("=")[2].strip()
            for line in (sources.stdout.readline() for _ in range(2))
            if "=" in line
        ]
        yield path
        sources.terminate()


@pytest.fixture
def sources(_demo_settings, monkeypatch):
    """Settings that reach the invented sources, and a data folder of the test's own."""
    monkeypatch.setenv(
        "ETL_CONFIG", shutil.copy(_demo_settings, Path("etl.toml").absolute()).as_posix()
    )
    monkeypatch.setenv("ETL_DATA_DIR", str(Path("data").absolute()))
    monkeypatch.setenv("ETL_WEATHER__CITIES", '["Bern"]')


def _contents():
    found = {}
    for pipeline, tables in TABLES.items():
        for table in tables:
            rows = etl.Warehouse.of(pipeline).query(f"SELECT * FROM {table}")
            lasting = sorted(name for name in rows.column_names if name[0] != "_")
            found[table] = rows.select(lasting).sort_by([(name, "ascending") for name in lasting])
    reports = Path(os.environ["ETL_DATA_DIR"], "reports")
    for path in [
        *reports.glob("mlb/*/report.txt"),
        *reports.glob("taxi/*/report.txt"),
        *reports.rglob("*.csv"),
    ]:
        found[str(path.relative_to(reports))] = path.read_text()
    return found


@pytest.fixture
def contents():
    """A function that gives what the tables and reports hold, to compare with another run's."""
    return _contents


@pytest.fixture
def clean(sources, contents, monkeypatch, tmp_path_factory):
    """The data folder of an undisturbed run, how long that took, and what it holds."""
    if not _clean:
        folder = tmp_path_factory.mktemp("clean")
        with monkeypatch.context() as elsewhere:
            elsewhere.setenv("ETL_DATA_DIR", str(folder))
            began = time.monotonic()
            command("etl", "run")
            _clean.update(folder=folder, seconds=time.monotonic() - began, contents=contents())
    return _clean


@pytest.fixture
def heals(clean, contents):
    def heals():
        output = command("etl", "run")
        assert contents() == clean["contents"]
        assert not list(Path("data").rglob("*.tmp*")) + list(Path("data").glob("state/scratch/*"))
        command("etl", "verify")
        return output

    return heals
