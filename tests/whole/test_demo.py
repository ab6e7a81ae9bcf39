import json
import re
from pathlib import Path

from tests.support.running import command


def test_the_demo_runs_every_pipeline_once_and_leaves_real_data_alone(monkeypatch):
    monkeypatch.setenv("ETL_WAREHOUSE", "duckdb:///real.duckdb")
    monkeypatch.setenv("ETL_DATA_DIR", "real")
    first, second = command("etl", "demo", fresh=True), command("etl", "demo")

    sections = re.split(r"^== ", first, flags=re.MULTILINE)[1:]
    assert [section.split()[0] for section in sections] == [
        "mlb",
        "taxi",
        "sfgov",
        "logs",
        "weather",
    ]
    assert all("invented" in section.lower() for section in sections)
    assert "Left-handed batters (6)" in sections[0]
    assert len(list(Path("data/demo/reports/logs").glob("*/error_stats.csv"))) == 7
    assert re.findall(r"(\d+) built", second) == ["0"] * 5
    assert [str(path) for path in Path().glob("*/*")] == ["data/demo"]


def test_the_demo_does_not_move_into_a_folder_of_real_data():
    Path("data/demo/raw").mkdir(parents=True)
    assert "did not make" in command("etl", "demo", code=1)


def test_doctor_and_plan_know_every_pipeline_and_write_nothing(sources):
    diagnoses = json.loads(command("etl", "doctor", "--json"))
    assert {each["pipeline"] for each in diagnoses} == {
        "",
        "mlb",
        "taxi",
        "sfgov",
        "logs",
        "weather",
    }
    assert "0 complete" in command("etl", "plan")
    assert not Path("data").exists()
