import contextlib
import os
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from playwright.sync_api import expect

from etl.dashboard import pages, reading
from tests.dashboard.viewing import dashboard, drawn, origin
from tests.support.browser import chromium
from tests.support.running import command

expect.set_options(timeout=60_000)

_KEPT_DEMO = os.environ.get("ETL_TEST_DEMO")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes the tests in a browser, so that the servers start once."""
    for item in items:
        if "browser" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("dashboard"))


@pytest.fixture(scope="session")
def _built_demo(tmp_path_factory):
    # To spare building it for each try of a test, name a folder in which `etl demo` has run.
    if _KEPT_DEMO:
        return Path(_KEPT_DEMO)
    folder = tmp_path_factory.mktemp("demo")
    (folder / "luigi.cfg").write_text("[core]\nlocal_scheduler = true\n")
    command("etl", "demo", cwd=folder, env={"LUIGI_CONFIG_PATH": folder / "luigi.cfg"})
    return folder


def _copy_demo(source, folder):
    """Returns its settings file."""
    shutil.copytree(source / "data", folder / "data")
    config = folder / "data/demo/etl.toml"
    config.write_text(config.read_text().replace(str(source), os.fspath(folder)))
    return config


@pytest.fixture
def demo(_built_demo, monkeypatch):
    """A copy of all that `etl demo` makes, with the settings pointing at it."""
    monkeypatch.setenv("ETL_CONFIG", str(_copy_demo(_built_demo, Path.cwd())))


@pytest.fixture(autouse=True)
def _unread(monkeypatch):
    """No test sees the pages or the readings of another."""
    pages.all_pages.cache_clear()
    reading._given.cache_clear()
    for name, module in list(sys.modules.items()):
        for key, value in vars(module).items() if name.startswith("etl.") else ():
            if isinstance(value, reading.Reader):
                monkeypatch.setattr(module, key, reading.Reader(value._pipeline, value._read))
    yield
    pages.all_pages.cache_clear()


@pytest.fixture(scope="session")
def _browsers():
    with contextlib.ExitStack() as stack:
        yield {"stack": stack}


@pytest.fixture
def browser(_browsers, request):
    """One Chromium for a row of tests. Other tests could not start theirs while it is open."""
    if "open" not in _browsers:
        _browsers["open"] = _browsers["stack"].enter_context(chromium())
        request.node.getparent(pytest.Dir).addfinalizer(_browsers["stack"].close)
        _browsers["stack"].callback(_browsers.pop, "open")
    return _browsers["open"]


@dataclass
class Room:
    """A dashboard on a copy of the demo, which many tests share."""

    warehouse: str
    folder: Path
    config: Path
    # With the token.
    address: str
    # The browser's cookies, storage and cache.
    profile: object = None
    asked: list = field(default_factory=list)

    @property
    def url(self):
        return origin(self.address)

    def open(self, path="", width=1400, height=900):
        page = self.profile.new_page()
        page.set_viewport_size({"width": width, "height": height})
        page.on("request", lambda request: self.asked.append(request.url))
        token = self.address.partition("?")[2]
        page.goto(f"{self.url}/{path}{'&' if '?' in path else '?'}{token}")
        drawn(page)
        return page

    def configure(self, settings):
        """Add tables to the settings, until the test ends."""
        self.config.write_text(f"{self.config.read_text()}\n{settings}\n")


@pytest.fixture(scope="session")
def _rooms(_built_demo, tmp_path_factory):
    started = {}

    def room_on(warehouse, request):
        if warehouse not in started:
            folder = tmp_path_factory.mktemp(warehouse)
            config = _copy_demo(_built_demo, folder)
            place = {"cwd": folder, "env": {"ETL_CONFIG": config}}
            if warehouse == "postgres":
                url = request.getfixturevalue("postgres_url")
                config.write_text(f'warehouse = "{url}"\n{config.read_text()}')
                command("etl", "verify", "--repair", **place)
            address = servers.enter_context(dashboard(never_behind=True, **place))
            started[warehouse] = Room(warehouse, folder, config, address)
        return started[warehouse]

    with contextlib.ExitStack() as servers:
        yield room_on


@pytest.fixture(params=["duckdb", "postgres"])
def room(request, _rooms, browser, monkeypatch):
    """The test works in the dashboard's folder, with its settings."""
    room = _rooms(request.param, request)
    if room.profile not in browser.contexts:
        room.profile = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
        room.profile.set_default_timeout(60_000)
    monkeypatch.chdir(room.folder)
    monkeypatch.syspath_prepend(room.folder)
    monkeypatch.setenv("ETL_CONFIG", str(room.config))
    settings = room.config.read_text()
    yield room
    for page in room.profile.pages:
        page.close()
    room.config.write_text(settings)
    asked, room.asked = room.asked, []
    assert [url for url in asked if not url.startswith((room.url, "blob:", "data:"))] == []
