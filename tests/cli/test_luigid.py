"""`etl ui` and the `luigi` command, with a real luigid and a real browser."""

import configparser
import contextlib
import json
import stat
from pathlib import Path

import pytest
import requests

from etl.cli.ui import SCHEDULER_SETTINGS
from etl.demo.server import Server
from etl.engine.command import LUIGID_PORT
from etl.mlb.demo import stats_api
from tests.support.browser import browser_page
from tests.support.running import REPOSITORY, command, free_port, is_listening, start, wait_until

LUIGI = ("luigi", "--module", "etl.mlb", "WriteReport")
GRAPH = {
    "WriteReport": {"FetchRoster", "FetchHomeGames"},
    "FetchRoster": {"FetchSeason"},
    "FetchHomeGames": {"FetchSeason"},
    "FetchSeason": set(),
}


@pytest.fixture(autouse=True)
def server(monkeypatch):
    monkeypatch.delenv("LUIGI_CONFIG_PATH")
    with Server(stats_api) as server:
        monkeypatch.setenv("ETL_MLB__URL", f"{server.url}/api/v1")
        monkeypatch.setenv("ETL_MLB__TEAM", "Herons")
        yield server


@contextlib.contextmanager
def luigid(port):
    with start("etl", "ui", "--port", port) as process:
        try:
            wait_until(lambda: is_listening(port))
            yield
        finally:
            process.terminate()


def ask(port, method, **arguments):
    url = f"http://127.0.0.1:{port}/api/{method}"
    return requests.get(url, {"data": json.dumps(arguments)}, timeout=30).json()["response"]


def finished_graph(port):
    tasks = ask(port, "graph")
    assert {task["status"] for task in tasks.values()} == {"DONE"}
    return {task["name"]: {tasks[dep]["name"] for dep in task["deps"]} for task in tasks.values()}


def test_the_bare_command_runs_without_luigid_and_finds_one_that_is_up():
    if is_listening(LUIGID_PORT):
        pytest.skip("a luigid that is not the test's own is running")
    command(*LUIGI, env={"ETL_DATA_DIR": "other"})
    with luigid(LUIGID_PORT):
        assert "Graph at http://127.0.0.1:8082" in command(*LUIGI)
        assert finished_graph(LUIGID_PORT) == GRAPH
        # By default, luigid refuses a task that it saw finish seconds ago.
        next(Path("data/reports").rglob("report.txt")).unlink()
        assert "built     WriteReport" in command(*LUIGI)
    assert Path("data/state/luigid.pickle").exists()


def test_the_whole_graph_of_a_finished_pipeline_shows_in_a_browser():
    command(*LUIGI, "--local-scheduler")
    with luigid(port := free_port()):
        link = command("etl", "graph", "mlb", "--port", port).strip()
        assert finished_graph(port) == GRAPH
        with browser_page(f"http://127.0.0.1:{port}") as page:
            page.goto(link)
            for family in GRAPH:
                page.locator("#graphPlaceholder svg").get_by_text(family).first.wait_for()


def test_a_task_held_by_another_worker_is_explained_and_blocks_no_other_data_folder(server):
    Path("hold").touch()

    def slowly(request):
        if request is server.requests[0]:
            wait_until(lambda: not Path("hold").exists())
        return stats_api(request)

    server.service = slowly
    with luigid(port := free_port()):
        scheduled = (*LUIGI, "--scheduler-url", f"http://127.0.0.1:{port}")
        with start(*scheduled, env={"ETL_HTTP__TIMEOUT_SECONDS": 120}) as first:
            wait_until(lambda: server.requests)
            assert "another worker" in command(*scheduled, code=10)
            assert "built     WriteReport" in command(*scheduled, env={"ETL_DATA_DIR": "other"})
            Path("hold").unlink()
            assert first.wait() == 0


SHOP = """
import pathlib, time, datetime, etl
class Stock(etl.Fetch):
    isolated = True
    def request(self): return "stock"
    def max_age(self): return datetime.timedelta(0)
    def output(self): return self.raw("stock.txt")
    def fetch(self):
        if pathlib.Path("down").exists():
            raise etl.EtlError("The shop is down.")
        if pathlib.Path("slow").exists():
            pathlib.Path("slow").unlink()
            time.sleep(200)
        self.output().write_text("tea")
class Summary(etl.Task):
    collects_failures = True
    def requires(self): return Stock()
    def output(self): return self.report("shop.txt")
    def build(self): self.output().write_text("done")
"""


@pytest.fixture
def port(monkeypatch):
    """Of a luigid that runs of the pipeline `shop` use."""
    Path("shop.py").write_text(SHOP)
    port = free_port()
    Path("luigi.cfg").write_text(f"[core]\nscheduler_url = http://127.0.0.1:{port}\n")
    for key, value in {"TASK": "shop:Summary", "CRON": "0 6 1 1 *", "RETRY_MINUTES": "0"}.items():
        monkeypatch.setenv(f"ETL_PIPELINES__SHOP__{key}", value)
    return port


def states(port):
    return {
        task["name"]: (task["status"], ask(port, "fetch_error", task_id=task_id)["error"] or "")
        for task_id, task in ask(port, "graph").items()
    }


def test_a_run_after_a_kill_fails_and_the_scheduler_keeps_its_retry(port):
    with luigid(port):
        assert stat.S_IMODE(Path("data").stat().st_mode) == 0o700
        command("etl", "run", "shop")
        Path("slow").touch()
        with start("etl", "run", "shop") as first:
            wait_until(lambda: not Path("slow").exists())
            first.kill()
        [summary] = json.loads(command("etl", "run", "shop", "--json", code=1).partition("\n")[2])
        assert (summary["status"], "another worker" in summary["error"]) == ("failed", True)
        command("etl", "schedule", "--once", code=1)
        assert "failing" in command("etl", "status", code=1)
    Path("luigi.cfg").write_text("[core]\nlocal_scheduler = true\n")
    assert "trying again" in command("etl", "schedule", "--once")


def test_a_failed_isolated_task_shows_as_failed_and_etl_graph_keeps_it_so(port):
    def assert_failed():
        found = states(port)
        assert [status for status, _ in found.values()] == ["FAILED", "FAILED"]
        assert all("The shop is down." in error for _, error in found.values())

    Path("down").touch()
    with luigid(port):
        command("luigi", "--module", "shop", "Summary", env={"PYTHONPATH": "."}, code=30)
        assert_failed()
        command("etl", "graph", "shop", "--port", port)
        assert_failed()
    Path("data/state/luigid.pickle").unlink()
    with luigid(port):
        command("etl", "graph", "shop", "--port", port)
        assert_failed()
        Path("down").unlink()
        command("etl", "run", "shop")
        assert {status for status, _ in states(port).values()} == {"DONE"}


def test_luigi_cfg_agrees_with_etl_ui():
    written = configparser.ConfigParser()
    written.read(REPOSITORY / "luigi.cfg")
    assert dict(written["scheduler"]) == SCHEDULER_SETTINGS
