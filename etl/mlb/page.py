"""The Baseball page, from the reports that the MLB pipeline has written."""

from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd
import pydantic
import streamlit as st

from etl import EtlError, data_dir, disk
from etl.dashboard import ago, choices, layout
from etl.mlb.api import Game, Player

TITLE = "Baseball"
ICON = "sports_baseball"
ORDER = 2

_SIDES = {"L": "left", "S": "both sides"}
_CREDIT = "MLB Stats API. Copyright MLB Advanced Media, for individual, non-commercial use."


class _Report(pydantic.BaseModel):
    """The parts of report.json that the page shows."""

    team: str
    season: int
    roster_date: str | None
    left_handed_batters: list[Player]
    switch_hitters: list[Player]
    home_games: list[Game]


def draw() -> None:
    top = st.container()
    # The keys are the reports' folders, which are named after their options.
    reports: dict[str, _Report] = {}
    written: dict[str, datetime] = {}
    paths = sorted((data_dir() / "reports/mlb").glob("*/report.json"))
    for path in paths:
        with layout.section():
            written[path.parent.name] = datetime.fromtimestamp(path.stat().st_mtime, UTC)
            reports[path.parent.name] = _read(path)
    if not reports:
        with top:
            layout.heading("Baseball")
        if not paths:
            layout.no_data("etl run mlb")
        return

    names = _names(reports)
    newest = max(reports, key=lambda folder: written[folder])
    options = sorted(names, key=lambda folder: names[folder])
    chosen = choices.one("Report", "report", options, newest, name=lambda folder: names[folder])
    report = reports[chosen]
    with top:
        layout.heading(f"{report.team}, {report.season}", f"Report written {ago(written[chosen])}.")
    _show(report)
    layout.credit(_CREDIT)


def _read(path: Path) -> _Report:
    try:
        return _Report.model_validate_json(path.read_bytes())
    except pydantic.ValidationError:
        raise EtlError(f"{disk.shown(path)} is damaged. Delete it, and run mlb.") from None


def _names(reports: dict[str, _Report]) -> dict[str, str]:
    """A name to show for each report. The folder is added where two names would be equal."""
    names = {}
    for folder, report in reports.items():
        games = "1 game" if len(report.home_games) == 1 else f"{len(report.home_games)} games"
        names[folder] = f"{report.team}, {report.season}, {games}"
    uses = Counter(names.values())
    return {key: f"{name} ({key})" if uses[name] > 1 else name for key, name in names.items()}


def _show(report: _Report) -> None:
    roster = f"40-man roster\nof {report.roster_date}"
    tiles = [
        layout.tile("Left-handed batters", str(len(report.left_handed_batters)), roster),
        layout.tile("Switch hitters", str(len(report.switch_hitters)), roster),
    ]
    if report.home_games:
        opener = report.home_games[0]
        tiles.append(layout.tile("Home opener", str(opener.date), f"against the {opener.opponent}"))
    layout.tiles(*tiles)
    left, right = st.columns(2)
    with left, layout.panel("Batters who can hit left-handed"):
        columns = {"name": "Name", "position": "Position", "bats": "Bats"}
        batters = report.left_handed_batters + report.switch_hitters
        players = pd.DataFrame(map(vars, batters), columns=list(columns))
        layout.table(players.assign(bats=players["bats"].map(_SIDES)), columns, height="content")
    with right, layout.panel("First home games", "regular season"):
        columns = {
            "date": "Date",
            "opponent": "Opponent",
            "game_number": "Game",
            "status": "Status",
        }
        games = pd.DataFrame(map(vars, report.home_games), columns=list(columns))
        layout.table(games.astype({"date": str}), columns, height="content")
