"""Separate `luigi` processes share one luigid, one data folder and one backfill."""

import contextlib
import json
import re
import shlex
import threading
import urllib.request
from datetime import date

import pytest

from etl import Table, Warehouse
from etl.demo.server import Server
from etl.taxi.demo import Host
from tests.support.running import REPOSITORY, command, free_port, is_listening, start, wait_until
from tests.taxi.support import published
from tests.warehouse.loading import tuples

MONTHS = [date(2020, month, 1) for month in range(1, 13)]


class Backfill:
    def __init__(self, port, files, url, downloads):
        # Downloads wait while this event is clear.
        self.downloads = downloads
        self.port, self.files, self.warehouse = port, files, Warehouse.at(url)
        page = (REPOSITORY / "docs/cluster.md").read_text()
        example = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].replace("\\\n", "")
        # The guide's command, without its last option.
        *self.command, last = shlex.split(example.replace(":8082", f":{port}"))
        assert last == "--worker-keep-alive"

    @contextlib.contextmanager
    def worker(self, *options):
        with start(*self.command, *options) as process:
            try:
                yield process
            finally:
                process.kill()

    def ask_luigid(self, path):
        with urllib.request.urlopen(f"http://127.0.0.1:{self.port}/api/{path}") as reply:
            return reply.read().decode()

    def busy_workers(self):
        running = self.ask_luigid("task_list?data=%7B%22status%22:%22RUNNING%22%7D")
        return {task["worker_running"] for task in json.loads(running)["response"].values()}

    @contextlib.contextmanager
    def two_workers(self, *options):
        """Both have a task before any download ends, so neither can do all the work alone."""
        with self.worker(*options) as first, self.worker(*options) as second:
            wait_until(lambda: len(self.busy_workers()) == 2)
            self.downloads.set()
            yield first, second

    def assert_exact(self):
        found = self.warehouse.query(
            "SELECT count(*), sum(total_amount) FROM taxi_trips "
            "GROUP BY file_month ORDER BY file_month"
        )
        files = [self.files / f"yellow_tripdata_{month:%Y-%m}.parquet" for month in MONTHS]
        assert tuples(found) == list(map(published, files))
        daily = Table(self.warehouse, "taxi_daily")
        assert all(daily.partition(color="yellow", file_month=m).count() for m in MONTHS)


@pytest.fixture
def backfill(postgres_url, tmp_path, monkeypatch):
    settings, port = tmp_path / "luigi.cfg", free_port()
    settings.write_text(
        "[scheduler]\nworker_disconnect_delay = 4\n[worker]\nwait_interval = 0.2\nwait_jitter = 0\n"
    )
    monkeypatch.setenv("LUIGI_CONFIG_PATH", str(settings))
    monkeypatch.setenv("ETL_WAREHOUSE", postgres_url)
    (files := tmp_path / "tlc").mkdir()
    host, downloads = Host(files, trips=500), threading.Event()

    def held_back(request):
        downloads.wait()
        return host(request)

    with Server(held_back) as tlc, start("etl", "ui", "--port", port) as luigid:
        try:
            monkeypatch.setenv("ETL_TAXI__URL", tlc.url)
            wait_until(lambda: is_listening(port))
            yield Backfill(port, files, postgres_url, downloads)
        finally:
            downloads.set()
            luigid.kill()


def months_built(output):
    return re.findall(r"built +LoadTrips\(month=(\d{4}-\d\d)", output)


def test_two_workers_split_a_backfill(backfill):
    with backfill.two_workers("--worker-keep-alive") as (a, b):
        outputs = [worker.communicate()[0] for worker in (a, b)]
    # Luigi answers 10 or 25 to a worker that left the last task to another.
    assert sorted([a.returncode, b.returncode]) in ([0, 0], [0, 10], [0, 25]), outputs
    assert "Nothing to do" in command(*backfill.command)
    first, second = map(months_built, outputs)
    assert first and second
    assert sorted(first + second) == [f"{month:%Y-%m}" for month in MONTHS]
    backfill.assert_exact()


def test_a_killed_workers_months_are_finished_by_the_others(backfill):
    with backfill.two_workers() as (victim, survivor):
        before = next(line for line in victim.stdout if months_built(line))
        victim.kill()
        before += victim.stdout.read() + survivor.communicate()[0]
    # luigid looks for dead workers once a minute. Asking it to spares the test that wait.
    wait_until(lambda: backfill.ask_luigid("prune") and not backfill.busy_workers())
    built = months_built(before + command(*backfill.command))
    assert len(built) == len(set(built))
    backfill.assert_exact()
