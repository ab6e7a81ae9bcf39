"""An invented shop whose code can be edited, and a look at all that production holds."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import etl
from etl.core import run
from tests.support.forking import succeeds

DAYS = ("2026-01-01", "2026-01-02", "2026-01-03")

CODE = """
from datetime import date, timedelta
from pathlib import Path

import luigi

import etl


class FetchOrders(etl.Fetch):
    def request(self):
        return "orders"

    def max_age(self):
        return timedelta(0)

    def output(self):
        return self.batches("orders.csv")

    def fetch(self):
        for path in sorted(Path("inbox").glob("orders_*"))[self.output().count() :]:
            self.output().draft.write_bytes(path.read_bytes())
            self.output().add({{}})


class LoadOrders(etl.LoadTask):
    columns = {{"id": "BIGINT", "total": "BIGINT"}}
    checks = [etl.between("total", 0, {limit}).quarantine(), etl.quarantined_at_most(1)]
    primary_key = "id"

    def requires(self):
        return FetchOrders()

    def output(self):
        return self.table("orders")


class FetchDay(etl.Download):
    day = luigi.DateParameter()

    def address(self):
        return f"inbox/{{self.day}}.csv"

    def max_age(self):
        return timedelta(0)

    def output(self):
        return self.raw("visits.csv")


class StageDay(etl.Task):
    day = luigi.DateParameter()

    def requires(self):
        return FetchDay(self.day)

    def output(self):
        return self.staged("visits.txt")

    def build(self):
        factor = int(Path(f"factors/{{self.day}}").read_text())
        self.output().write_json([factor * int(n) for n in self.input().read_text().split()[1:]])


class LoadDay(etl.LoadTask):
    day = luigi.DateParameter()

    def requires(self):
        return StageDay(self.day)

    def output(self):
        return self.table("visits").partition(day=self.day)

    def build(self):
        rows = "SELECT n::BIGINT AS n, {extra} FROM unnest($all) given (n)"
        self.replace(etl.Rows.of(rows, {{"all": self.input().read_json()}}))


class LoadTotals(etl.LoadTask):
    def requires(self):
        return [LoadOrders(), *(LoadDay(date(2026, 1, day)) for day in (1, 2, 3))]

    def output(self):
        return self.table("totals")

    def build(self):
        query = (
            "WITH orders AS (SELECT sum(total) AS amount FROM orders) "
            "SELECT CAST(amount + {bonus} AS BIGINT) AS amount, "
            "CAST((SELECT sum(visits.n) FROM visits) AS BIGINT) AS seen FROM orders"
        )
        self.replace(self.output().warehouse.query(query))


class Mix(etl.Model):
    checks = [etl.references("id", "orders.id")]


class Summary(etl.Report):
    def requires(self):
        return LoadTotals()

    def compose(self):
        return self.input().to_arrow().to_pylist()[0]


class Send(etl.Export):
    def requires(self):
        return LoadTotals()

    def address(self):
        return "sent/"


class All(etl.Task):
    def requires(self):
        return [Summary(), Send(), Mix()]
"""
MIX = """
WITH visits AS (SELECT max(n) AS most FROM visits)
SELECT id, orders.total + most + {bonus} AS score FROM orders, visits
"""


@dataclass(frozen=True)
class Version:
    limit: int = 100
    extra: str = "'a' AS kind"
    bonus: int = 0
    # Of the second day alone.
    factor: int = 1

    def write(self):
        Path("shop.py").write_text(CODE.format(**vars(self)))
        Path("mix.sql").write_text(MIX.format(**vars(self)))
        Path("factors").mkdir(exist_ok=True)
        for day in DAYS:
            Path("factors", day).write_text(str(self.factor if day == DAYS[1] else 1))


def add_orders(*rows):
    Path("inbox").mkdir(exist_ok=True)
    path = Path(f"inbox/orders_{len(list(Path('inbox').glob('orders_*'))):03}")
    path.write_text("id,total\n" + "".join(f"{id_},{total}\n" for id_, total in rows))


def set_visits(day, *counts):
    Path(f"inbox/{day}.csv").write_text("n\n" + "".join(f"{count}\n" for count in counts))


def open_shop():
    """Production, after its first run."""
    add_orders((1, 10), (2, 60), (3, 150))
    for number, day in enumerate(DAYS, 1):
        set_visits(day, number, 10)
    Version().write()
    # The model requires the partitions that have been loaded.
    built("shop:Summary", "shop:All")


def built(*arguments, **options):
    """The tasks whose build() an `etl run` called."""
    output = succeeds("run", *arguments, "--json", **options)
    summaries = json.loads(output[output.index("[\n  {") :])
    tasks = [task for summary in summaries for task in summary["tasks"]]
    return {task["task"] for task in tasks if task["status"] != "skipped"}


def rows(query, env=""):
    with run.pinned(run.RunOptions(env=env)):
        return [tuple(row.values()) for row in etl.Warehouse.of("shop").query(query).to_pylist()]


def production():
    """Every byte of its files, and each row of its tables and of their receipts."""
    paths = (path for top in ("data", "sent") for path in Path(top).rglob("*"))
    files = {
        # A lock file names whoever had it last.
        str(path): hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
        for path in paths
        if "environments" not in path.parts and path.suffix != ".lock"
    }
    names = [*etl.Warehouse.of("shop").tables(), "_etl_loads"]
    return files, {name: sorted(rows(f"SELECT * FROM {name}"), key=str) for name in names}
