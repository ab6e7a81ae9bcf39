"""A user's pipeline, configured or installed, gets all that a built-in one gets."""

import sys
from pathlib import Path

import pytest

from etl.core.registry import installed_pipelines
from etl.core.settings import Settings
from etl.dashboard.pages import all_pages
from etl.demo import session
from etl.operate import doctor
from etl.operate.pipelines import Job
from tests.support.running import command

PACKAGE = {
    "__init__": """
from bakery.tasks import AllLoaves

UNATTENDED_TASK = AllLoaves

def probes():
    return {"oven": lambda: "is warm"}
""",
    "tasks": """
import etl

class BakerySettings(etl.PipelineSettings):
    section = "bakery"
    flour: str = "rye"

class Loaves(etl.Task):
    def output(self):
        return etl.File("reports/loaves.txt")

    def build(self):
        self.output().write_text(BakerySettings.load().flour)

class AllLoaves(Loaves):
    pass
""",
    "demo": """
import contextlib
from bakery.tasks import Loaves

@contextlib.contextmanager
def serve(folder):
    yield {"flour": "invented spelt"}

def results():
    return Loaves().output().read_text()
""",
    "page": "TITLE = 'Bread'\ndef draw(): ...",
}


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.fixture(params=["configured", "installed"])
def bakery(request, monkeypatch):
    folder = Path("site" if request.param == "installed" else ".").absolute()
    for name, text in PACKAGE.items():
        write(folder / f"bakery/{name}.py", text)
    if request.param == "installed":
        write(folder / "bakery-1.dist-info/METADATA", "Name: bakery\nVersion: 1\n")
        entry = "[etl.pipelines]\nbakery = bakery.tasks:Loaves\n"
        write(folder / "bakery-1.dist-info/entry_points.txt", entry)
        monkeypatch.setenv("PYTHONPATH", str(folder))
    else:
        write("config/etl.toml", '[pipelines.bakery]\ntask = "bakery.tasks:Loaves"\n')
    monkeypatch.syspath_prepend(folder)
    installed_pipelines.cache_clear()
    all_pages.cache_clear()
    yield folder / "bakery"
    installed_pipelines.cache_clear()
    all_pages.cache_clear()
    if tasks := sys.modules.get("bakery.tasks"):
        tasks.Loaves._visible_in_registry = tasks.AllLoaves._visible_in_registry = False
    for name in [name for name in sys.modules if name.partition(".")[0] == "bakery"]:
        del sys.modules[name]


def test_its_probes_and_unattended_task_are_found(bakery):
    assert Job("bakery").task().task_family == "Loaves"
    assert Job("bakery", unattended=True).task().task_family == "AllLoaves"
    assert Job("bakery.tasks:Loaves", unattended=True).task().task_family == "Loaves"
    found = {each.subject: each.message for each in doctor.examine([Job("bakery")])}
    assert found["oven"] == "is warm"
    assert not {"bakery.page", "bakery.demo"} & sys.modules.keys()


def test_its_page_follows_the_built_in_ones(bakery):
    titles = ["Weather", "Baseball", "Taxis", "311 cases", "Errors", "Bread"]
    assert [page.title for page in all_pages() if page.pipeline] == titles


def test_a_page_that_cannot_be_imported_takes_no_other_away(bakery):
    write(bakery / "page.py", "1 / 0")
    *_, errors, broken = all_pages()
    assert (errors.path, broken.path, broken.icon) == ("logs", "bakery", "error")


def test_its_demo_runs_on_its_own_invented_settings(bakery):
    assert "invented spelt" in command("etl", "demo", "bakery")
    assert [path.name for path in Path("data").iterdir()] == ["demo"]
    order = ["mlb", "taxi", "sfgov", "logs", "weather", "bakery"]
    tasks = {**installed_pipelines(), "bakery": "bakery.tasks:Loaves"}
    assert list(session._demos([], tasks)) == order


def test_a_task_in_the_settings_replaces_an_installed_pipelines_unattended_one():
    assert Job("taxi", unattended=True).family == "CatchUpTrips"
    write("config/etl.toml", '[pipelines.taxi]\ntask = "etl.taxi:TaxiReport"\n')
    assert Job("taxi", unattended=True).family == "TaxiReport"


def test_entry_points_are_not_scanned_while_every_section_is_known():
    installed_pipelines.cache_clear()
    write("config/etl.toml", "[http]\n[dashboard]\n")
    Settings.load()
    assert installed_pipelines.cache_info().misses == 0
