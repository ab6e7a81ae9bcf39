import os
import shutil
from pathlib import Path

import pytest

from etl.dashboard import reading
from etl.logs import page as errors
from etl.sfgov import page as cases
from etl.taxi import page as taxi
from etl.weather import page as weather
from tests.support.running import command


@pytest.fixture(scope="session")
def _built_demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    (folder / "luigi.cfg").write_text("[core]\nlocal_scheduler = true\n")
    command("etl", "demo", cwd=folder, env={"LUIGI_CONFIG_PATH": folder / "luigi.cfg"})
    return folder


@pytest.fixture
def demo(_built_demo, monkeypatch):
    """A copy of all that `etl demo` makes, with the settings pointing at it."""
    shutil.copytree(_built_demo / "data", "data")
    config = Path("data/demo/etl.toml").absolute()
    config.write_text(config.read_text().replace(str(_built_demo), os.fspath(Path.cwd())))
    monkeypatch.setenv("ETL_CONFIG", str(config))


@pytest.fixture(autouse=True)
def _unread(monkeypatch):
    for page, pipeline in {
        cases: "sfgov",
        errors: "logs",
        taxi: "taxi",
        weather: "weather",
    }.items():
        monkeypatch.setattr(page, "READER", reading.Reader(pipeline, page._read))
