"""The Baseball page, from the reports that the MLB pipeline has written."""

import json
from datetime import UTC, datetime
from typing import Any

import pandas as pd
import streamlit as st

from etl import EtlError, data_dir, disk
from etl.dashboard import ago, layout

TITLE = "Baseball"
ICON = "sports_baseball"
ORDER = 2

_CREDIT = "MLB Stats API. Copyright MLB Advanced Media, for individual, non-commercial use."


def draw() -> None:
    paths = (data_dir() / "reports/mlb").rglob("report.json")
    reports: dict[str, tuple[Any, datetime]] = {}
    for written, path in sorted(((path.stat().st_mtime, path) for path in paths), reverse=True):
        try:
            report = json.loads(path.read_bytes())
            name = f"{report['team']}, {report['season']}"
        except (ValueError, KeyError):
            raise EtlError(f"{disk.shown(path)} is damaged. Delete it, and run mlb.") from None
        reports.setdefault(name, (report, datetime.fromtimestamp(written, UTC)))
    if not reports:
        layout.heading("Baseball")
        layout.no_data("etl run mlb")
        return

    top = st.container()
    chosen = next(iter(reports))
    if len(reports) > 1:
        chosen = st.selectbox("Club and season", sorted(reports), sorted(reports).index(chosen))
    report, written_at = reports[chosen]
    with top:
        layout.heading(chosen, f"Report written {ago(written_at)}.")

    lefties, switchers = report["left_handed_batters"], report["switch_hitters"]
    games = report["home_games"]
    roster = f"40-man roster of {report['roster_date']}"
    layout.tiles(
        layout.tile("Left-handed batters", str(len(lefties)), roster),
        layout.tile("Switch hitters", str(len(switchers)), roster),
        layout.tile("Home opener", games[0]["date"], f"against the {games[0]['opponent']}"),
    )
    left, right = st.columns(2)
    with left, layout.panel("Batters who can hit left-handed"):
        players = pd.DataFrame(lefties + switchers, columns=["name", "position", "bats"])
        players["bats"] = players["bats"].map({"L": "left", "S": "both sides"})
        layout.table(
            players, {"name": "Name", "position": "Position", "bats": "Bats"}, height="content"
        )
    with right, layout.panel("First home games", "regular season"):
        columns = {
            "date": "Date",
            "opponent": "Opponent",
            "game_number": "Game",
            "status": "Status",
        }
        layout.table(pd.DataFrame(games), columns, height="content")
    layout.credit(_CREDIT)
