"""The Stats API's addresses, and what its replies mean."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

import etl
from etl.mlb.settings import MlbSettings
from etl.sources.http import without_secrets

ROSTER_TYPE = "40Man"

# `abstractGameState` says "Final" for postponed and cancelled games too, so it is of no use.
_PLAYED = {"F", "O"}
_CALLED_OFF = {"D", "C"}


@dataclass(frozen=True)
class Team:
    id: int
    name: str
    nicknames: frozenset[str]
    places: frozenset[str]


@dataclass(frozen=True)
class Season:
    last_day: date

    def is_over(self, now: datetime) -> bool:
        # A tie-breaker or a make-up game can move the last day at short notice.
        return _league_day(now) > self.last_day + timedelta(days=2)

    def roster_day(self, now: datetime) -> date:
        return min(_league_day(now), self.last_day)


@dataclass(frozen=True)
class Player:
    id: int
    name: str
    position: str
    # L, R, S for a switch hitter, or None where MLB does not say.
    bats: str | None


@dataclass(frozen=True)
class Game:
    id: int
    date: date
    game_number: int
    opponent: str
    status: str


def _league_day(now: datetime) -> date:
    return now.astimezone(ZoneInfo("America/New_York")).date()


def teams_url(season: int) -> str:
    return f"{MlbSettings.load().url}/teams?sportId=1&season={season}"


def season_url(season: int) -> str:
    return f"{MlbSettings.load().url}/seasons/{season}?sportId=1"


def roster_url(team: Team, season: int, day: date) -> str:
    # Without a date, a past season comes back as everyone who played in it.
    query = f"rosterType={ROSTER_TYPE}&season={season}&date={day}&hydrate=person"
    return f"{MlbSettings.load().url}/teams/{team.id}/roster?{query}"


def schedule_url(team: Team, season: int) -> str:
    query = f"sportId=1&teamId={team.id}&season={season}&gameType=R"
    return f"{MlbSettings.load().url}/schedule?{query}"


def get(url: str, read: Callable[[Any], object]) -> bytes:
    """The reply as received, provided that `read` can make sense of it."""
    body, reply = etl.Http().get(url, parse=lambda reply: (reply.body, json.loads(reply.body)))
    try:
        read(reply)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise etl.EtlError(
            f"{without_secrets(url)} did not answer as the Stats API does ({error!r}). "
            "Check the mlb.url setting."
        ) from None
    return body


def probes() -> dict[str, Callable[[], str]]:
    """For `etl doctor`."""

    def clubs() -> str:
        settings = MlbSettings.load()
        teams = read_teams(json.loads(get(teams_url(settings.season), read_teams)))
        club = find_team(teams, settings.team)
        return f"{len(teams)} clubs in {settings.season}, among them the {club.name}"

    return {"Stats API": clubs}


def read_teams(reply: Any) -> list[Team]:
    def spellings(team: Any, *members: str) -> frozenset[str]:
        return frozenset(_plain(str(team[member])) for member in members if team.get(member))

    teams = [
        Team(
            int(team["id"]),
            team["name"],
            spellings(team, "id", "name", "teamName", "clubName", "abbreviation", "teamCode"),
            spellings(team, "locationName", "franchiseName", "shortName"),
        )
        for team in reply.get("teams", [])
        if team.get("sport", {}).get("id", 1) == 1
    ]
    if not teams:
        raise etl.EtlError("MLB lists no clubs for that season. Check --season.")
    return sorted(teams, key=lambda team: team.name)


def find_team(teams: list[Team], wanted: str) -> Team:
    """By id, name, nickname or abbreviation; else by place or by words of the name."""
    text = _plain(wanted)
    found = [team for team in teams if text in team.nicknames] or [
        team for team in teams if text in team.places or f" {text} " in f" {_plain(team.name)} "
    ]
    if len(found) == 1:
        return found[0]
    problem = "could be any of" if found else "is no club of that season. There are"
    raise etl.EtlError(f'"{wanted}" {problem}: {", ".join(t.name for t in found or teams)}.')


def _plain(text: str) -> str:
    return " ".join(re.sub(r"[.'-]", "", text.casefold()).split())


def read_season(reply: Any) -> Season:
    if not reply.get("seasons"):
        raise etl.EtlError("MLB has no dates for that season. Check --season.")
    return Season(date.fromisoformat(reply["seasons"][0]["regularSeasonEndDate"]))


def read_roster(reply: Any) -> list[Player]:
    """Each player once, whatever the status, by name."""
    if not reply.get("roster"):
        raise etl.EtlError("MLB sent an empty roster for that club and season.")
    if reply["rosterType"] != ROSTER_TYPE:
        raise etl.EtlError(f"MLB sent a {reply['rosterType']} roster, not the 40-man roster.")
    players = {
        row["person"]["id"]: Player(
            row["person"]["id"],
            row["person"]["fullName"],
            row.get("position", {}).get("abbreviation", ""),
            row["person"].get("batSide", {}).get("code"),
        )
        for row in reply["roster"]
    }
    if not any(player.bats for player in players.values()):
        raise etl.EtlError("MLB sent a roster that does not say which side anyone bats on.")
    return sorted(players.values(), key=lambda player: (player.name, player.id))


def read_home_games(reply: Any, team: Team) -> list[Game]:
    """Regular-season home games, played or still to be, each once and in playing order."""
    rows = [
        row
        for day in reply.get("dates", [])
        for row in day["games"]
        if row["gameType"] == "R"
        and row["teams"]["home"]["team"]["id"] == team.id
        and row["status"]["codedGameState"] not in _CALLED_OFF
    ]
    if not rows:
        raise etl.EtlError(f"MLB lists no home games of the {team.name} in that season.")
    # A suspended game has a row for each of its days. The first played one stands for it.
    games: dict[int, Game] = {}
    for game in sorted(map(_game, rows), key=lambda game: game.status != "played"):
        games.setdefault(game.id, game)
    return sorted(games.values(), key=lambda game: (game.date, game.game_number))


def _game(row: Any) -> Game:
    state = row["status"]["codedGameState"]
    unplayed = "scheduled" if state in ("S", "P") else row["status"].get("detailedState", state)
    return Game(
        row["gamePk"],
        # `gameDate` is in UTC, where an evening game falls on the next day.
        date.fromisoformat(row["officialDate"]),
        row["gameNumber"],
        row["teams"]["away"]["team"]["name"],
        "played" if state in _PLAYED else unplayed.lower(),
    )
