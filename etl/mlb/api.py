"""A client for MLB's Stats API: its URLs, and functions that parse its replies."""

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

# Values of `codedGameState`. The simpler `abstractGameState` is no use here, because it says
# "Final" for postponed and cancelled games too.
_PLAYED = {"F", "O"}
_SCHEDULED = {"S", "P"}
_CALLED_OFF = {"D", "C"}


@dataclass(frozen=True)
class Team:
    id: int
    name: str
    # What a user may call the club, normalized. A place may have several clubs.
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
    """Return the body of the reply. Raise if `read` cannot parse it, so that it is not stored."""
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
    """The request with which `etl doctor` tests the API."""

    def clubs() -> str:
        settings = MlbSettings.load()
        teams = read_teams(json.loads(get(teams_url(settings.season), read_teams)))
        club = find_team(teams, settings.team)
        return f"{len(teams)} clubs in {settings.season}, among them the {club.name}"

    return {"Stats API": clubs}


def read_teams(reply: Any) -> list[Team]:
    """The major-league clubs, sorted by name."""

    def spellings(team: Any, *keys: str) -> frozenset[str]:
        return frozenset(_normalize(str(team[key])) for key in keys if team.get(key))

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
    """Find a club by id, name, nickname or abbreviation, or else by place or part of its name."""
    text = _normalize(wanted)
    found = [team for team in teams if text in team.nicknames]
    if not found:
        found = [t for t in teams if text in t.places or f" {text} " in f" {_normalize(t.name)} "]
    if not found:
        raise etl.EtlError(f'"{wanted}" is no club of that season. There are: {_names(teams)}.')
    if len(found) > 1:
        raise etl.EtlError(f'"{wanted}" could be any of: {_names(found)}.')
    return found[0]


def _normalize(text: str) -> str:
    return " ".join(re.sub(r"[.'-]", "", text.casefold()).split())


def _names(teams: list[Team]) -> str:
    return ", ".join(team.name for team in teams)


def read_season(reply: Any) -> Season:
    if not reply.get("seasons"):
        raise etl.EtlError("MLB has no dates for that season. Check --season.")
    return Season(date.fromisoformat(reply["seasons"][0]["regularSeasonEndDate"]))


def read_roster(reply: Any) -> list[Player]:
    """The players, sorted by name. One who is listed twice is returned once."""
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
    """The regular-season home games, played or scheduled, in playing order."""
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
    # A suspended game has a row for each of its days. Keep its first played row, if any.
    played_first = sorted(map(_read_game, rows), key=lambda game: game.status != "played")
    games: dict[int, Game] = {}
    for game in played_first:
        games.setdefault(game.id, game)
    return sorted(games.values(), key=lambda game: (game.date, game.game_number))


def _read_game(row: Any) -> Game:
    state = row["status"]["codedGameState"]
    if state in _PLAYED:
        status = "played"
    elif state in _SCHEDULED:
        status = "scheduled"
    else:
        status = row["status"].get("detailedState", state).lower()
    return Game(
        id=row["gamePk"],
        # `gameDate` is in UTC, where an evening game falls on the next day.
        date=date.fromisoformat(row["officialDate"]),
        game_number=row["gameNumber"],
        opponent=row["teams"]["away"]["team"]["name"],
        status=status,
    )
