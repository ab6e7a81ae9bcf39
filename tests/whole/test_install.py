"""The package as a user installs it: in a clean environment, outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.browser import browser_page
from tests.support.running import REPOSITORY, command, free_port, start

pytestmark = pytest.mark.install

# Read before each test's own HOME hides pip's settings and cache.
_FOR_PIP = dict(os.environ)
# To try other interpreters too: ETL_TEST_PYTHONS="python3.11 python3.13" make test-install
_PYTHONS = os.environ.get("ETL_TEST_PYTHONS", "").split()


def call(*arguments):
    subprocess.run(list(map(str, arguments)), check=True, env=_FOR_PIP)


def wheel():
    shutil.copytree(REPOSITORY / "etl", "source/etl", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, "source")
    call(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "source")
    [built] = Path("dist").absolute().glob("*.whl")
    sources = {
        p.relative_to("source").as_posix() for p in Path("source/etl").rglob("*") if p.is_file()
    }
    assert {n for n in zipfile.ZipFile(built).namelist() if ".dist-info/" not in n} == sources
    return built.as_uri()


def git_url():
    # The pip that comes with Python 3.11 takes no named requirement whose URL lacks a host.
    return f"git+{REPOSITORY.as_uri().replace('///', '//localhost/')}"


@pytest.mark.parametrize(
    ("python", "origin"),
    [(python, origin) for python in _PYTHONS for origin in (wheel, git_url)]
    or [(sys.executable, wheel)],
)
def test_the_demo_the_dashboard_and_the_luigi_command_work(python, origin, monkeypatch):
    # pip compiles nothing, so the first command has to keep what it compiles for the others.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    call(python, "-m", "venv", "venv")
    programs = Path("venv/bin").absolute()
    install = [
        programs / "pip",
        "install",
        "-q",
        "--no-compile",
        "-c",
        REPOSITORY / "constraints.txt",
    ]
    url = origin()
    call(*install, f"luigi-etl @ {url}")

    assert "Left-handed batters" in command(programs / "etl", "demo")
    command(programs / "etl", "new", "orders")
    assert "3 rows loaded" in command(programs / "etl", "run", "orders")
    with start(programs / "etl", "demo", "--serve") as sources:
        sources.stdout.readline()
        offline = {"ETL_CONFIG": sources.stdout.readline().partition("=")[2].strip()}
        arguments = ("--module", "etl.mlb", "WriteReport", "--team", "Owls")
        assert "built     WriteReport" in command(programs / "luigi", *arguments, env=offline)
        sources.terminate()

    nowhere = f"127.0.0.1:{free_port()}"
    for extra, arguments, env in [
        ("dashboard", ["dashboard"], {}),
        ("alerts", ["doctor", "orders"], {"ETL_ALERTS__URLS": f"json://{nowhere}"}),
        ("hive", ["sql", "SELECT 1"], {"ETL_WAREHOUSE": f"hive://{nowhere}/etl?upload=/tmp/none"}),
    ]:
        assert f"pip install '.[{extra}]'" in command(programs / "etl", *arguments, env=env, code=1)

    call(*install, f"luigi-etl[dashboard] @ {url}")
    port = free_port()
    with start(programs / "etl", "dashboard", "--demo", "--port", port) as dashboard:
        try:
            address = next(line for line in dashboard.stdout if "?token=" in line).split()[-1]
            with browser_page(f"http://127.0.0.1:{port}") as page:
                page.goto(address.replace("/?", "/weather?"))
                page.get_by_text("Bern").first.wait_for(timeout=90_000)
        finally:
            dashboard.kill()
