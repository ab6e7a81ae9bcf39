import compileall
import gc
import json
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from etl.warehouse import producers

pytest_plugins = [
    "tests.support.databases",
    "tests.support.places",
    "tests.support.projects",
    "tests.support.s3",
    "tests.support.slow",
    "tests.support.smtp",
    "tests.support.sshd",
]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_RECORDINGS = (
    os.environ.get("ETL_TEST_RECORDINGS") and Path(os.environ["ETL_TEST_RECORDINGS"]).resolve()
)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Cache the byte code of etl and the tests, even if PYTHONDONTWRITEBYTECODE is set.

    Otherwise each command that a test starts would compile etl anew.
    """
    compileall.compile_dir(Path(__file__).parents[1] / "etl", quiet=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", False)
        return (yield)


def pytest_collection_finish():
    # All that is imported stays. A forked child that scanned it would copy all of its memory.
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Kills are slow. Outside `make soak`, only taxi and the warehouses try them on servers."""
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        on_a_server = "kills" in given and given.get("warehouse_url", "duckdb") != "duckdb"
        if on_a_server and item.path.parent.name not in ("taxi", "warehouse"):
            item.add_marker("soak")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, tmp_path_factory, monkeypatch):
    """Each test works in an empty folder, away from the user's settings, keys and luigid."""
    for name in [name for name in os.environ if name.startswith(("ETL_", "_ETL_", "AWS_"))]:
        monkeypatch.delenv(name)
    luigi_settings = tmp_path_factory.getbasetemp() / "luigi.cfg"
    if not luigi_settings.exists():
        luigi_settings.write_text("[core]\nlocal_scheduler = true\n")
    monkeypatch.setenv("LUIGI_CONFIG_PATH", str(luigi_settings))
    monkeypatch.setenv("ETL_HTTP__BACKOFF_SECONDS", "0.01")
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _own_tasks(request, monkeypatch):
    """A model looks among all imported tasks, and must not find those of other tests."""
    imported, own = producers._imported, request.module.__name__

    def without_others():
        return [c for c in imported() if c.__module__ == own or c.__module__[:6] != "tests."]

    monkeypatch.setattr(producers, "_imported", without_others)


@pytest.fixture(scope="session")
def recordings():
    """Real replies and files. They belong to others, so they are not in the repository."""
    if not _RECORDINGS:
        pytest.skip("ETL_TEST_RECORDINGS does not name the folder of recorded data")
    return _RECORDINGS


@pytest.fixture(scope="session")
def expected(recordings):
    """The right answers for the recordings, by file."""
    return json.loads((recordings / "expected.json").read_text())["files"]
