"""Separate `luigi` processes share one luigid, one data folder and one backfill."""

import contextlib
import re
import shlex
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
    def __init__(self, port, files, url):
        self.port, self.files, self.warehouse = port, files, Warehouse.at(url)
        page = (REPOSITORY / "docs/cluster.md").read_text()
        example = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].replace("\\\n", "")
        words = shlex.split(example.replace(":8082", f":{port}"))
        # The guide's command, and apart from it the options for its workers.
        split = words.index("--workers")
        self.command, self.options = words[:split], words[split:]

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
    with Server(Host(files, trips=500)) as tlc, start("etl", "ui", "--port", port) as luigid:
        try:
            monkeypatch.setenv("ETL_TAXI__URL", tlc.url)
            wait_until(lambda: is_listening(port))
            yield Backfill(port, files, postgres_url)
        finally:
            luigid.kill()


def months_built(output):
    return re.findall(r"built +LoadTrips\(month=(\d{4}-\d\d)", output)


def test_two_workers_split_a_backfill(backfill):
    with backfill.worker(*backfill.options) as a, backfill.worker(*backfill.options) as b:
        outputs = [worker.communicate()[0] for worker in (a, b)]
    # Luigi answers 10 or 25 to a worker that left the last task to another.
    assert sorted([a.returncode, b.returncode]) in ([0, 0], [0, 10], [0, 25]), outputs
    assert "Nothing to do" in command(*backfill.command)
    first, second = map(months_built, outputs)
    assert first and second
    assert sorted(first + second) == [f"{month:%Y-%m}" for month in MONTHS]
    backfill.assert_exact()


def test_a_killed_workers_months_are_finished_by_the_others(backfill):
    with backfill.worker() as victim, backfill.worker() as survivor:
        before = next(line for line in victim.stdout if months_built(line))
        victim.kill()
        before += victim.stdout.read() + survivor.communicate()[0]
    # luigid looks for dead workers once a minute. Asking it to spares the test that wait.
    running = "task_list?data=%7B%22status%22:%22RUNNING%22%7D"
    wait_until(
        lambda: backfill.ask_luigid("prune") and "RUNNING" not in backfill.ask_luigid(running)
    )
    built = months_built(before + command(*backfill.command))
    assert len(built) == len(set(built))
    backfill.assert_exact()
