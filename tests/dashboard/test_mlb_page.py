"""The Baseball page."""

import json

import pytest
from playwright.sync_api import expect

import etl
from etl.mlb import WriteReport
from etl.mlb import demo as league
from tests.dashboard.pipeline_pages import (
    MARKUP,
    assert_whole_and_plain,
    chosen,
    redraw,
    saved,
    start_empty,
)
from tests.dashboard.viewing import choose, notices, opened, tiles
from tests.support.running import build


def test_each_report_can_be_chosen_and_a_damaged_one_hides_no_other(
    room, request, tmp_path, monkeypatch
):
    monkeypatch.setitem(league.CLUBS, 902, (f"={MARKUP}", "Miners", "CFM"))
    with league.serve(tmp_path) as settings:
        start_empty(room, request, mlb=settings)
        build(WriteReport("herons", 2021, 10))
        page = room.open("mlb")
        build(WriteReport("herons", 2021, 3), WriteReport("ABH", 2021, 3))
        build(miners := WriteReport("miners", 2021, 1))
    redraw(page)
    assert chosen(page, "Report") == "Alder Bay Herons, 2021, 10 games"
    assert len(saved(page, "First home games")) == 10
    choose(page, "Report", "3 games (abh")
    assert [game["opponent"] for game in saved(page, "First home")] == [f"'={MARKUP} Miners"] * 3
    expect(page.locator(".tile").last).to_contain_text(MARKUP)
    assert_whole_and_plain(page)

    miners.output()["json"].path.write_text('{"team": ')
    redraw(page)
    expect(page.locator(".fault")).to_contain_text("miners_2021_1/report.json is damaged")
    expect(page.get_by_role("heading", name="Alder Bay Herons, 2021")).to_be_visible()


@pytest.mark.parametrize("damage", [b"", b"[]", b"\xff", b'{"team": "A", "season": 2021}'])
def test_any_damage_to_the_only_report_is_named(damage):
    folder = etl.data_dir() / "reports/mlb/a_2021_10"
    folder.mkdir(parents=True)
    (folder / "report.json").write_bytes(damage)
    [notice] = notices(opened("mlb", faults=True))
    assert "a_2021_10/report.json is damaged" in notice


def test_a_report_with_no_batter_and_no_game_is_shown(demo):
    [path] = (etl.data_dir() / "reports/mlb").glob("*/report.json")
    report = json.loads(path.read_text())
    assert tiles(opened("mlb"))["Left-handed batters"] == str(len(report["left_handed_batters"]))
    nothing = {"left_handed_batters": [], "switch_hitters": [], "home_games": []}
    path.write_text(json.dumps(report | nothing))
    assert tiles(opened("mlb")) == {"Left-handed batters": "0", "Switch hitters": "0"}
