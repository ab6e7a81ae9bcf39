"""The pipeline on real replies of the Stats API."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import etl
from etl.demo import Response, Server
from etl.mlb import api
from tests.support.running import command


@pytest.fixture
def reply(recordings):
    return lambda name: json.loads((recordings / "mlb" / f"{name}.json").read_bytes())


@pytest.fixture
def teams(reply):
    return api.read_teams(reply("teams_2024_sport1"))


def test_the_real_command_gives_every_clubs_first_ten_home_games(reply, expected, monkeypatch):
    # The only recorded roster with batting sides is Pittsburgh's of 2025, of type fullSeason.
    # This server relabels it as a 40-man roster and serves it for every club.
    replies = {
        "teams": Response.json(reply("teams_2024_sport1")),
        "2024": Response.json(reply("season_2024")),
        "schedule": Response.json(reply("schedule_league_2024")),
        "roster": Response.json(reply("roster_134_2025_hydrated") | {"rosterType": "40Man"}),
    }
    clubs = expected["mlb/schedule_league_2024.json"]["by_team"]
    roster = expected["mlb/roster_134_2025_hydrated.json"]

    def write_report(club):
        command(
            "luigi", "--module", "etl.mlb", "WriteReport", "--team", club["name"], "--season", 2024
        )

    with Server(lambda request: replies[request.path.rpartition("/")[2]]) as server:
        monkeypatch.setenv("ETL_MLB__URL", server.url)
        with ThreadPoolExecutor(2) as two_at_once:
            list(two_at_once.map(write_report, clubs.values()))

    reports = [json.loads(p.read_bytes()) for p in Path("data/reports/mlb").rglob("report.json")]
    assert len(reports) == 30
    assert len(server.requests) == 2 + 2 * 30
    assert {r.query["date"] for r in server.requests if "roster" in r.path} == {"2024-09-30"}
    for report in reports:
        first_ten = clubs[str(report["team_id"])]["first_ten"]
        assert [(g["date"], g["opponent"], g["id"]) for g in report["home_games"]] == [
            (g["date"], g["opponent"], g["gamePk"]) for g in first_ten
        ]
        assert [player["name"] for player in report["left_handed_batters"]] == roster["bats_left"]
        assert [player["name"] for player in report["switch_hitters"]] == roster["bats_switch"]
    assert len(roster["bats_left"]) == 18


def test_every_game_of_a_season_counts_once(reply, teams, expected):
    schedule = reply("schedule_league_2024")
    clubs = expected["mlb/schedule_league_2024.json"]["by_team"]
    counts = {str(team.id): len(api.read_home_games(schedule, team)) for team in teams}
    assert counts == {club: facts["home_games"] for club, facts in clubs.items()}


@pytest.mark.parametrize(
    ("name", "club", "status"),
    [
        ("schedule_134_2025", "PIT", "played"),
        ("schedule_141_2025_before_season_SLICE", "TOR", "scheduled"),
    ],
)
def test_spring_games_are_left_out_and_future_ones_marked(
    name, club, status, reply, teams, expected
):
    games = api.read_home_games(reply(name), api.find_team(teams, club))
    assert [g.id for g in games[:10]] == [
        g["gamePk"] for g in expected[f"mlb/{name}.json"]["first_ten"]
    ]
    assert [game.status for game in games] == [status] * 81


@pytest.mark.parametrize(
    ("wanted", "club"),
    [
        ("TORONTO  blue jays", 141),
        ("Blue Jays", 141),
        ("jays", 141),
        ("tor", 141),
        ("141", 141),
        ("D-backs", 109),
        ("diamondbacks", 109),
        ("St Louis", 138),
        ("Washington", 120),
    ],
)
def test_a_club_by_any_of_its_names(wanted, club, teams):
    assert api.find_team(teams, wanted).id == club


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ("Chicago", "any of: Chicago Cubs, Chicago White Sox."),
        ("new york", "any of: New York Mets, New York Yankees."),
        ("Sox", "any of: Boston Red Sox, Chicago White Sox."),
        ("Expos", "There are: Arizona Diamondbacks, Atlanta Braves"),
    ],
)
def test_an_unclear_club_gets_the_candidates(wanted, message, teams):
    with pytest.raises(etl.EtlError, match=message):
        api.find_team(teams, wanted)


def test_minor_league_clubs_are_left_out(reply):
    assert len(api.read_teams(reply("teams_2022_all_sports"))) == 30


def test_replies_that_would_make_a_wrong_report_are_errors(reply, teams):
    with pytest.raises(etl.EtlError, match="fullSeason roster"):
        api.read_roster(reply("roster_134_2025_hydrated"))
    with pytest.raises(etl.EtlError, match="which side"):
        api.read_roster(reply("roster_147_2024_unhydrated") | {"rosterType": "40Man"})
    with pytest.raises(etl.EtlError, match="no home games"):
        api.read_home_games(reply("schedule_empty"), teams[0])
