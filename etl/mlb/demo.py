"""An invented league, and a local stand-in for the Stats API that serves it."""

import contextlib
import random
import re
from collections.abc import Iterator
from datetime import date, timedelta
from pathlib import Path
from typing import Any

from etl.demo import Request, Response, serving
from etl.mlb import WriteReport

ORDER = 1

CLUBS = {
    901: ("Alder Bay", "Herons", "ABH"),
    902: ("Copper Falls", "Miners", "CFM"),
    903: ("Copper Falls", "Owls", "CFO"),
    904: ("Juniper Flats", "Comets", "JFC"),
    905: ("Port Marrow", "Pilots", "PMP"),
}
_FIRST_NAMES = "Ash Birch Cedar Elm Hazel Larch Linden Rowan Álamo Yew"
_SURNAMES = "Bunt Dugout Fastball Grounder Homer Inning Mitt Shortstop Slider Southpaw"
_POSITIONS = "P P P P C 1B 2B 3B SS LF CF RF"


@contextlib.contextmanager
def serve(folder: Path) -> Iterator[dict[str, object]]:
    with serving(stats_api, folder) as url:
        yield {"url": f"{url}/api/v1", "team": "Alder Bay Herons"}


def results() -> str:
    return WriteReport().output()["text"].read_text()


def stats_api(request: Request) -> Response:
    path, query = request.path.removeprefix("/api/v1"), request.query
    if path == "/teams":
        return Response.json({"teams": [_team(club) for club in CLUBS]})
    if season := re.fullmatch(r"/seasons/(\d{4})", path):
        return Response.json({"seasons": [{"regularSeasonEndDate": f"{season[1]}-09-28"}]})
    if (club := re.fullmatch(r"/teams/(\d+)/roster", path)) and int(club[1]) in CLUBS:
        return Response.json(_roster(int(club[1]), query))
    if path == "/schedule" and int(query["teamId"]) in CLUBS:
        return Response.json(_schedule(int(query["teamId"]), int(query["season"])))
    return Response.json({"messageNumber": 10, "message": "Object not found"}, 404)


def _team(club: int) -> dict[str, Any]:
    place, nickname, abbreviation = CLUBS[club]
    return {
        "id": club,
        "name": f"{place} {nickname}",
        "teamName": nickname,
        "locationName": place,
        "abbreviation": abbreviation,
        "sport": {"id": 1},
    }


def _roster(club: int, query: dict[str, str]) -> dict[str, Any]:
    rng = random.Random(f"{club} {query['season']}")
    names = [f"{first} {last}" for first in _FIRST_NAMES.split() for last in _SURNAMES.split()]
    rows = []
    for number, name in enumerate(rng.sample(names, 40)):
        person: dict[str, Any] = {"id": club * 100 + number, "fullName": name}
        if query.get("hydrate") == "person":
            person["batSide"] = {"code": "LRRRRLRRRRRRRLRRRRRS"[number % 20]}
        rows.append(
            {"person": person, "position": {"abbreviation": rng.choice(_POSITIONS.split())}}
        )
    kind = query.get("rosterType", "active") if "date" in query else "fullSeason"
    return {"teamId": club, "rosterType": kind, "roster": rows}


def _schedule(club: int, season: int) -> dict[str, Any]:
    """Three-game series, home and away in turn, with one spring game and one postponed game."""
    rivals = [other for other in CLUBS if other != club]
    opening = date(season, 4, 1)
    rows = [(opening - timedelta(20), _game(1, opening - timedelta(20), club, rivals[0], "S"))]
    for number in range(162):
        day, series = opening + timedelta(number), number // 3
        rival = rivals[series // 2 % len(rivals)]
        home, away = (rival, club) if series % 2 else (club, rival)
        game = _game(100 + number, day, home, away, "R")
        if number == 1:
            made_up = day + timedelta(1)
            game |= {"officialDate": made_up.isoformat(), "gameNumber": 2}
            rows.append((made_up, game))
            game = game | {"status": {"codedGameState": "D", "detailedState": "Postponed"}}
        rows.append((day, game))
    rows.sort(key=lambda row: row[0])
    return {"dates": [{"date": day.isoformat(), "games": [game]} for day, game in rows]}


def _game(number: int, day: date, home: int, away: int, kind: str) -> dict[str, Any]:
    state, detail = ("F", "Final") if day < date.today() else ("S", "Scheduled")
    return {
        "gamePk": number,
        "gameType": kind,
        "officialDate": day.isoformat(),
        "gameNumber": 1,
        "status": {"codedGameState": state, "detailedState": detail},
        "teams": {"home": {"team": _team(home)}, "away": {"team": _team(away)}},
    }
