"""Code is edited and taken back at random, while production moves on, falls behind or deploys."""

import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import etl
from etl.core import run
from etl.operate.status import known_pipelines, status_of
from tests.environments import project
from tests.environments.project import DAYS, Version, built, production

pytestmark = pytest.mark.slow

EDITS = {
    "limit": (100, 50, 200),
    "extra": ("'a' AS kind", "'a' AS kind, true AS seen", "7 AS kind"),
    "bonus": (0, 1),
    "factor": (1, 2),
}
SEEDS = [1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 6))]


def results(env=""):
    """What a user gets: each table's columns and rows, and the report."""
    with run.pinned(run.RunOptions(env=env)):
        found = {"report": etl.File("reports/shop/Summary.json").read_json()}
        for name in ("orders", "visits", "totals", "mix"):
            rows = etl.Warehouse.of("shop").query(f"SELECT * FROM {name}").to_pylist()
            # MySQL gives a BOOLEAN as a number.
            rows = [{k: int(v) if v is True else v for k, v in row.items()} for row in rows]
            found[name] = sorted(json.dumps(row, sort_keys=True, default=str) for row in rows)
        return found


def clean_build(monkeypatch):
    shutil.rmtree("clean", ignore_errors=True)
    shutil.copytree("data/raw", "clean/raw", ignore=shutil.ignore_patterns("_tables"))
    with monkeypatch.context() as patch:
        patch.delenv("ETL_WAREHOUSE")
        patch.setenv("ETL_DATA_DIR", "clean")
        built("shop:Summary", "shop:Mix", "--offline")
        return results()


def causes(version, found):
    """For each task, all that decides its output. It has to be built if no output has these."""
    batches = len(list(Path("data/raw/shop/orders").glob("*.batch")))
    tasks = {"LoadOrders()": (version.limit, batches), "Summary()": found["totals"]}
    tasks["Send()"] = found["totals"]
    tasks["LoadTotals()"] = tasks["Mix()"] = version.bonus, found["orders"], found["visits"]
    for day in DAYS:
        counts = list(map(int, Path(f"inbox/{day}.csv").read_text().split()[1:]))
        factor = version.factor if day == DAYS[1] else 1
        tasks[f"StageDay(day={day})"] = factor, counts
        tasks[f"LoadDay(day={day})"] = version.extra, [factor * count for count in counts]
    return tasks


def health():
    return [status_of(*each) for each in known_pipelines().items()]


@pytest.mark.parametrize("seed", SEEDS)
def test_an_environment_equals_a_clean_build_and_leaves_production_alone(
    warehouse_url, monkeypatch, seed
):
    chance = random.Random(f"{seed} {warehouse_url[:5]}")
    project.open_shop()
    deployed = edited = Version()
    in_production, in_environment = causes(deployed, results()), {}
    steps = ["edit", chance.choice(["move on", "fall behind"]), "take back"]
    if seed == 1 and not warehouse_url.startswith("duckdb"):
        # Runs on a server are slow. The soak run has the longer stories.
        steps = steps[:2]
    elif seed > 1:
        steps = chance.choices(
            [*["edit"] * 3, "move on", "fall behind", "take back", "deploy"], k=10
        )
    for step in steps:
        if step == "edit":
            name = chance.choice(list(EDITS))
            others = [value for value in EDITS[name] if value != getattr(edited, name)]
            edited = replace(edited, **{name: chance.choice(others)})
        elif step == "take back":
            edited = deployed
        else:
            deployed = edited if step == "deploy" else deployed
            deployed.write()
            day = chance.choice(DAYS)
            project.add_orders((chance.randint(1, 6), chance.randint(0, 220)))
            project.set_visits(day, chance.randint(20, 99), 10)
            if step == "fall behind":
                built("shop:FetchOrders", "shop:FetchDay", "--day", day)
            else:
                built("shop:All")
                in_production = causes(deployed, results())
        edited.write()
        before = production(), health()

        ran = built("shop:All", "--env", "dev")

        assert (production(), health()) == before, step
        expected = clean_build(monkeypatch)
        assert results("dev") == expected, step
        now = causes(edited, expected)
        differing = {task: cause for task, cause in now.items() if in_production[task] != cause}
        needed = {task for task, cause in differing.items() if in_environment.get(task) != cause}
        # One task rebuilds all the partitions when a column goes or changes its type.
        days = {task for task in needed if task.startswith("LoadDay")}
        assert needed - days <= ran <= needed and bool(days) == bool(ran & days), step
        in_environment = differing
    assert built("shop:All", "--env", "dev") == set()
