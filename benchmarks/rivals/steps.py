"""The MLB pipeline's four steps as bare functions, for the other orchestrators to call."""

import json
import os
from pathlib import Path

import requests

FOLDER = Path(os.environ["ETL_DATA_DIR"])


def _get(path):
    return requests.get(os.environ["ETL_MLB__URL"] + path, timeout=10).json()


def club():
    teams = _get("/teams?sportId=1&season=2021")["teams"]
    last_day = _get("/seasons/2021?sportId=1")["seasons"][0]["regularSeasonEndDate"]
    return {"id": next(t["id"] for t in teams if t["teamName"] == "Herons"), "day": last_day}


def roster(club):
    query = f"rosterType=40Man&season=2021&date={club['day']}&hydrate=person"
    people = [row["person"] for row in _get(f"/teams/{club['id']}/roster?{query}")["roster"]]
    return sorted(person["fullName"] for person in people if person["batSide"]["code"] == "L")


def home_games(club):
    days = _get(f"/schedule?sportId=1&teamId={club['id']}&season=2021")["dates"]
    return sorted(
        [game["officialDate"], game["gameNumber"], game["gamePk"]]
        for day in days
        for game in day["games"]
        if (game["gameType"], game["status"]["codedGameState"]) == ("R", "F")
        and game["teams"]["home"]["team"]["id"] == club["id"]
    )


def report(names, games):
    batters = [{"name": name} for name in names]
    first_ten = [{"date": day, "id": number} for day, _, number in games[:10]]
    return json.dumps({"left_handed_batters": batters, "home_games": first_ten})
