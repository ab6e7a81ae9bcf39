"""What is fetched and rebuilt, and when, against the demo's invented league."""

import shutil
from datetime import timedelta
from pathlib import Path

import pytest
import time_machine

from etl.demo import Response, Server
from etl.mlb import FetchRoster, WriteReport, api
from etl.mlb.demo import stats_api
from tests.support.kills import KILLS, Killer
from tests.support.running import REPOSITORY, attempt, build, command

FETCHES = ["FetchHomeGames", "FetchRoster", "FetchSeason"]
LUIGI = ("luigi", "--module", "etl.mlb", "WriteReport")


@pytest.fixture(autouse=True)
def server(monkeypatch):
    with Server(stats_api) as server:
        monkeypatch.setenv("ETL_MLB__URL", f"{server.url}/api/v1")
        monkeypatch.setenv("ETL_MLB__TEAM", "Herons")
        yield server


def report():
    return WriteReport().output()["json"].read_json()


def test_a_finished_season_is_fetched_once(server):
    assert build(WriteReport()).built == [*FETCHES, "WriteReport"]
    with time_machine.travel("2040-01-01"):
        assert build(WriteReport("HERONS")).built == []
    assert len(server.requests) == 4
    assert report()["roster_date"] == "2021-09-28"
    assert (
        "2021-04-03  Copper Falls Miners (game 2)\n" in WriteReport().output()["text"].read_text()
    )


def test_a_deleted_report_or_a_changed_setting_rebuilds_only_the_report(monkeypatch):
    build(WriteReport())
    WriteReport().output()["text"].path.unlink()
    assert build(WriteReport()).built == ["WriteReport"]
    monkeypatch.setenv("ETL_INVENTED", "true")
    assert build(WriteReport()).built == ["WriteReport"]
    assert "INVENTED" in WriteReport().output()["text"].read_text()
    assert build(WriteReport(games=3)).built == ["WriteReport"]


def test_an_edit_to_the_code_fetches_nothing(server):
    shutil.copytree(REPOSITORY / "etl", "copy/etl")
    copy = {"PYTHONPATH": Path("copy").absolute()}
    command(*LUIGI, env=copy)
    for name, old, new in [("report", "Switch hitters", "Both"), ("api", "Stats API does", "API")]:
        path = Path(f"copy/etl/mlb/{name}.py")
        path.write_text(path.read_text().replace(old, new))
    assert command(*LUIGI, env=copy).startswith("built     WriteReport")
    assert "Both (2)" in WriteReport().output()["text"].read_text()
    assert len(server.requests) == 4


def test_a_season_in_progress_expires_until_it_is_over():
    with time_machine.travel("2021-04-02 14:00+00:00") as clock:
        build(WriteReport())
        assert report()["roster_date"] == "2021-04-02"
        assert [game["status"] for game in report()["home_games"][:2]] == ["played", "scheduled"]
        assert "Owls (scheduled)" in WriteReport().output()["text"].read_text()
        clock.shift(timedelta(hours=1))
        assert build(WriteReport()).built == []
        clock.shift(timedelta(hours=6))
        assert build(WriteReport()).built == FETCHES
        clock.shift(timedelta(days=200))
        assert build(WriteReport()).built == [*FETCHES, "WriteReport"]
        assert report()["roster_date"] == "2021-09-28"
        clock.shift(timedelta(days=200))
        assert build(WriteReport()).built == []


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (Response.json({"roster": []}), "empty roster"),
        (Response.json({"roster": [{}], "rosterType": "40Man"}), "did not answer as the Stats API"),
        (Response(b"<html>"), "cut off or malformed"),
    ],
)
def test_a_bad_reply_is_not_kept(answer, message, server):
    server.service = lambda request: answer if "roster" in request.path else stats_api(request)
    assert message in attempt(WriteReport()).error
    assert not FetchRoster().output().editions()
    assert not Path("data/reports").exists()


def test_a_player_listed_twice_counts_once_and_one_with_no_side_is_shown():
    def row(number, **more):
        return {"person": {"id": number, "fullName": f"Player {number}", **more}}

    rows = [row(1, batSide={"code": "L"}), row(2), row(1, batSide={"code": "L"})]
    players = api.read_roster({"rosterType": "40Man", "roster": rows})
    assert [(player.id, player.bats) for player in players] == [(1, "L"), (2, None)]


@pytest.mark.parametrize("kills", KILLS)
def test_a_killed_run_ends_as_an_undisturbed_one(kills):
    def contents():
        kept = [path for layer in ("raw", "reports") for path in Path("data", layer).rglob("*.*")]
        return sorted(path.read_bytes() for path in kept if not path.name.endswith(".receipt"))

    killer = Killer()
    killer.undisturbed(*LUIGI)
    clean = contents()
    for _ in killer.turns(kills):
        shutil.rmtree("data")
        killer.kill(*LUIGI)
        build(WriteReport())
        assert contents() == clean
