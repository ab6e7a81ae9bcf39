"""What an environment holds back or refuses, whatever the warehouse."""

import signal
from pathlib import Path

import luigi
import pytest

import etl
from etl.core import run
from etl.demo.server import Response, Server
from tests.environments import project
from tests.environments.project import Version, built, production
from tests.support.forking import fails, forked, succeeds
from tests.support.running import attempt, build, command


def within(name="dev"):
    return run.pinned(run.RunOptions(env=name))


def test_the_commands():
    project.open_shop()
    before = production()
    Version(limit=50).write()
    assert "There is no environment dev" in fails("sql", "SELECT 1", "--env", "dev")
    words = ("luigi", "--module", "shop", "All", "--workers", "2")
    assert "held back" in command(*words, env={"ETL_ENV": "dev", "PYTHONPATH": "."})
    report = Path("data/environments/dev/reports/shop/Summary.txt")
    assert "amount: 10" in report.read_text()
    rejected = "SELECT count(*) FROM quarantine"
    assert succeeds("sql", rejected, "--quarantine", "--env", "dev").split()[-1] == "2"
    assert "only reads the raw layer" in fails(
        "run", "shop:All", "--env=dev", "--force=FetchOrders"
    )
    assert "failing" in fails("status", "--env", "dev")
    assert "is forced" in succeeds("history", "--env", "dev")
    assert "is forced" not in succeeds("history") + succeeds("status", "--env", "production")
    days = ("--from", "2026-01-03", "--to", "2026-01-04")
    assert "1 of 2 complete" in fails("backfill", "shop:LoadDay", *days, "--env", "dev")
    assert "Unset ETL_ENV" in fails("prune", "--yes", env={"ETL_ENV": "dev"})

    Version().write()
    assert "only to drop its copy" in succeeds("plan", "shop:All", "--env", "dev")
    # Also the copies of tasks that are not in this run.
    assert built("shop:FetchOrders", "--env", "dev") == set()
    assert not report.exists()
    assert "reads it from production" in succeeds("diff", "orders", "--env", "dev")
    assert production() == before


@pytest.mark.parametrize("name", ["..", "a/b", 'a"b', "Dev", "1", "x" * 31, "dev\n"])
def test_a_name_that_is_not_plain_is_refused(name):
    with pytest.raises(etl.EtlError, match="cannot name an environment"):
        run.RunOptions(env=name)


def test_a_folder_of_the_users_own_is_not_dropped():
    Path("data/environments/mine").mkdir(parents=True)
    assert "There is no environment mine" in fails("env", "drop", "mine")
    assert "Nothing was dropped" in fails("env", "drop", "production")
    assert Path("data/environments/mine").exists()


def test_hive_is_refused():
    with within(), pytest.raises(etl.EtlError, match="cannot hold an environment"):
        etl.Warehouse.at("hive://127.0.0.1/shop?upload=/upload")


def test_a_tasks_own_option_env_is_not_taken_for_an_environment(shop):
    shop("class Page(etl.Task):\n    env = luigi.Parameter(default='live')")
    assert "has a parameter env" in fails("run", "shop:Page", "--env", "test")


def test_task_ids_differ(shop):
    tasks, ids = shop("class Page(etl.Task): pass"), set()
    for name in ("", "dev", "other"):
        luigi.task_register.Register.clear_instance_cache()
        with within(name):
            ids.add(tasks.Page().task_id)
    assert len(ids) == 3


def test_an_explicit_path_is_redirected_or_refused(shop):
    tasks = shop("""
        class Page(etl.Task):
            def output(self):
                return etl.File(os.path.abspath("site/page.txt"))

            def build(self):
                self.output().write_text(Path("text").read_text())

        class Careless(etl.Task):
            target = luigi.Parameter()

            def output(self):
                return self.staged("done")

            def build(self):
                Path(self.target).write_text("trial")
    """)
    Path("text").write_text("live")
    build(tasks.Page())
    Path("text").write_text("trial")
    with within():
        build(tasks.Page())
        assert tasks.Page().output().read_text() == "trial"
    for target in ("site/page.txt", "data/lookup.csv"):
        with within():
            assert "which is not the environment's" in attempt(tasks.Careless(target)).error
    assert Path("site/page.txt").read_text() == "live"
    assert not Path("data/lookup.csv").exists()


def test_a_plain_task_is_read_and_never_run(shop):
    tasks = shop("""
        class Plain(luigi.Task):
            def output(self):
                return luigi.LocalTarget("plain.txt")

            def run(self):
                Path("plain.txt").write_text("made")

        class Copy(etl.Task):
            def requires(self):
                return Plain()

            def output(self):
                return self.staged("copy.txt")

            def build(self):
                self.output().write_text(Path(self.input().path).read_text())
    """)
    with within():
        assert "is a plain Luigi task" in attempt(tasks.Copy()).error
    assert not Path("plain.txt").exists()
    build(tasks.Plain())
    with within():
        assert build(tasks.Copy()).built == ["Copy"]


def test_no_alert_is_sent_or_noted_as_sent(shop, monkeypatch):
    tasks = shop("""
        class Tell(etl.Task):
            def output(self):
                return etl.Batches("raw/shop/sent", ".txt")

            def build(self):
                message = etl.Message("Look", "here")
                etl.Outbox(self.output()).send(
                    lambda _, heard: not list(heard), lambda _: (message, {})
                )
                etl.alerts.send("And", "there")
    """)
    with Server(lambda request: Response.json({})) as server:
        monkeypatch.setenv("ETL_ALERTS__URLS", server.url.replace("http", "json"))
        with within():
            assert build(tasks.Tell()).built == ["Tell"]
        assert not server.requests and not Path("data/raw").exists()
        build(tasks.Tell())
        assert len(server.requests) == 2


@pytest.mark.soak
@pytest.mark.parametrize(("building", "dropping"), [(15, 10), (30, 20), (45, 30)])
def test_a_kill_while_building_or_dropping_copies_costs_only_work(building, dropping):
    project.open_shop()
    before = production()
    for version, kill_at, totals in [
        (Version(limit=50, factor=2), building, (10, 48)),
        (Version(), dropping, (70, 36)),
    ]:
        version.write()
        assert forked("run", "shop:All", "--env", "dev", kill_at=kill_at)[0] == -signal.SIGKILL
        built("shop:All", "--env", "dev")
        assert project.rows("SELECT amount, seen FROM totals", "dev") == [totals]
    assert production() == before
