"""Builds the report's content, and formats it as text."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from etl.mlb.api import Game, Player, Team


def compose(
    team: Team,
    season: int,
    players: list[Player],
    games: list[Game],
    roster_date: str | None,
    source: str,
) -> dict[str, Any]:
    def batting(side: str | None) -> list[dict[str, Any]]:
        return [asdict(player) for player in players if player.bats == side]

    return {
        "team": team.name,
        "team_id": team.id,
        "season": season,
        "roster_date": roster_date,
        "source": source,
        "left_handed_batters": batting("L"),
        "switch_hitters": batting("S"),
        "batting_side_unknown": batting(None),
        "home_games": [asdict(game) for game in games],
    }


def as_text(report: dict[str, Any]) -> str:
    sections = [
        [f"{report['team']}, {report['season']}"],
        _players("Left-handed batters", report["left_handed_batters"]),
        _players("Switch hitters", report["switch_hitters"]),
    ]
    if report["batting_side_unknown"]:
        sections.append(_players("Batting side not given", report["batting_side_unknown"]))
    sections.append(_games(report["home_games"]))
    sections.append([f"40-man roster of {report['roster_date']}.", f"Source: {report['source']}"])
    return "\n\n".join("\n".join(lines) for lines in sections) + "\n"


def _players(heading: str, players: list[dict[str, Any]]) -> list[str]:
    lines = [f"  {player['name']:<26} {player['position']}".rstrip() for player in players]
    return [f"{heading} ({len(players)})", *(lines or ["  none"])]


def _games(games: list[dict[str, Any]]) -> list[str]:
    games_on = Counter(game["date"] for game in games)
    lines = ["First home game" if len(games) == 1 else f"First {len(games)} home games"]
    for game in games:
        notes = []
        is_doubleheader = games_on[game["date"]] > 1 or game["game_number"] > 1
        if is_doubleheader:
            notes.append(f"game {game['game_number']}")
        if game["status"] != "played":
            notes.append(game["status"])
        remark = f" ({', '.join(notes)})" if notes else ""
        lines.append(f"  {game['date']}  {game['opponent']}{remark}")
    return lines
