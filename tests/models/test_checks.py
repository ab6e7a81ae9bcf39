import json
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import luigi
import pytest
import time_machine

from etl.operate import status
from etl.operate.pipelines import Pipeline
from tests.support.databases import SERVERS_IN_SOAK
from tests.support.forking import fails, succeeds
from tests.support.running import attempt, build, command
from tests.warehouse.loading import held

SHOPS = """
    class LoadShops(etl.LoadTask):
        def output(self):
            return self.table("shops")

        def build(self):
            self.replace(etl.Rows("FROM read_csv('shops.csv', header = true)"))
"""
ALL = "SELECT * FROM orders"


def model(*checks):
    return f"\n    class M(etl.Model):\n        checks = [{', '.join(checks)}]\n"


def orders(*lines):
    Path("orders.csv").write_text("\n".join(["id,shop,day,total", *lines, ""]))


def quarantined(task):
    rows = task.quarantine.to_arrow().to_pylist()
    return sorted((int(json.loads(row["original"])["id"]), row["reason"]) for row in rows)


def test_a_failed_check_leaves_the_last_good_table(project, warehouse_url):
    Path("shops.csv").write_text("name\nnorth\nsouth\n")
    checks = [
        'etl.not_null("shop")',
        'etl.unique("shop", "day")',
        'etl.between("total", 0.5, 100)',
        'etl.between("day", date(2026, 1, 1))',
        'etl.accepted("shop", ["north", "south", "it\'s \\\\"])',
        'etl.satisfies("id < 90")',
        'etl.references("shop", "shops.name")',
        "etl.row_count(1, 4)",
    ]
    task = project(SHOPS + model(*checks), m=ALL).M()
    assert build(task).built == ["LoadOrders", "LoadShops", "M"]
    good = held(task.output())
    orders(*["1,north,2026-01-01,1"] * 2, "2,,2026-01-01,0", "3,west,2025-01-01,1", "99,south,,1")
    error = attempt(task).error
    for complaint in (
        "not_null(shop): broken by 1 of 5 rows",
        "unique(shop, day): broken by 1 of 5 rows",
        "total is '0.00', which breaks between(total, 0.5, 100)",
        "day is '2025-01-01', which breaks",
        "shop is 'west', which breaks accepted(shop)",
        'the row breaks satisfies(id < 90): {"id":"99"',
        "references(shop, shops.name): broken by 1 of 5 rows",
        "there are 5 rows, and should be at most 4",
    ):
        assert complaint in error
    assert held(task.output()) == good


def test_bad_rows_are_quarantined_and_come_back_when_mended(project, warehouse_url):
    Path("shops.csv").write_text("name\nnorth\n")
    checks = [
        'etl.unique("id").quarantine()',
        'etl.between("total", 0).quarantine()',
        'etl.references("shop", "shops.name").quarantine()',
        'etl.not_null("day").warn()',
        "etl.quarantined_at_most(0.6)",
    ]
    task = project(SHOPS + model(*checks), m=ALL).M()
    orders("1,north,,-1", "1,north,,9", "1,north,,5", "2,south,2026-01-01,1", "3,north,,1")
    build(task)
    assert held(task.output(), "id, total") == [(1, 5), (3, 1)]
    assert quarantined(task) == [
        (1, "id is '1', which breaks unique(id)"),
        (1, "total is '-1.00', which breaks between(total, 0, None)"),
        (2, "shop is 'south', which breaks references(shop, shops.name)"),
    ]
    results = {each["check"]: each["failed"] for each in task.output().facts["checks"]}
    assert (results["not_null(day)"], results["quarantined_at_most(0.6)"]) == (2, 3)

    Path("shops.csv").write_text("name\nnorth\nsouth\n")
    assert build(task).built == ["LoadShops", "M"]
    assert held(task.output(), "id") == [(1,), (2,), (3,)] and len(quarantined(task)) == 2

    orders(*(f"{number},east,,1" for number in range(3)), "5,north,,1")
    assert "3 of 4 rows are bad" in attempt(task).error
    assert held(task.output(), "id") == [(1,), (2,), (3,)] and len(quarantined(task)) == 2


@SERVERS_IN_SOAK
def test_a_primary_key_and_a_reference_to_the_models_own_table(project, warehouse_url):
    code = model('etl.references("previous", "m.id")') + '        primary_key = "id"\n'
    task = project(code, m="SELECT id, nullif(id - 1, 0) AS previous FROM orders").M()
    build(task)
    orders("1,north,,1", "1,north,,1", "5,north,,1")
    error = attempt(task).error
    assert "unique(id): broken by 1" in error and "previous is '4'" in error


@SERVERS_IN_SOAK
def test_a_check_that_cannot_be_run_is_named(project, warehouse_url):
    assert "needs a column shp" in attempt(project(model('etl.unique("shp")'), m=ALL).M()).error
    error = attempt(project(model('etl.satisfies("totl > 0")'), m=ALL).M()).error
    assert error.startswith("Its checks: ") and "totl" in error


@SERVERS_IN_SOAK
def test_a_load_refers_to_another_table(project, warehouse_url):
    Path("shops.csv").write_text("name\nnorth\n")
    code = """
        class LoadKnown(LoadOrders):
            checks = [etl.references("shop", "shops.name").quarantine()]
    """
    task = project(SHOPS.replace("\n    ", "\n        ") + code).LoadKnown()
    assert build(task).built == ["LoadKnown", "LoadShops"]
    assert held(task.output(), "id") == [(1,), (2,)]
    assert build(task).built == []
    Path("shops.csv").write_text("name\nnorth\nsouth\n")
    build(task)
    assert held(task.output(), "id") == [(1,), (2,), (3,)] and quarantined(task) == []


INCREMENTAL = """
    class FetchSales(etl.Fetch):
        def output(self):
            return self.batches("sales.csv")

        def request(self):
            return "sales"

        def max_age(self):
            return timedelta(0)

        def fetch(self):
            if (new := Path("new.csv")).exists():
                new.rename(self.output().draft)
                self.output().add({})

    class LoadSales(etl.LoadTask):
        primary_key = "id"
        checks = [etl.references("shop", "shops.name")%s]

        def requires(self):
            return FetchSales()

        def output(self):
            return self.table("sales")
"""


def sell(task, shops, sales=""):
    """The rows that the load read, and how many of the table's have no shop."""
    Path("shops.csv").write_text("\n".join(["name", *shops.split(), ""]))
    if sales:
        Path("new.csv").write_text("\n".join(["id,shop", *sales.split(), ""]))
    build(task)
    facts = task.output().facts
    [orphans] = [each["failed"] for each in facts["checks"] if "references" in each["check"]]
    return facts["rows_read"], orphans


def test_a_changed_parent_is_checked_without_reading_old_batches(project, warehouse_url):
    task = project(SHOPS + INCREMENTAL % ".warn()").LoadSales()
    assert sell(task, "a b", "1,a 2,b 3,c 4,c") == (4, 2)
    assert sell(task, "a b c") == (0, 0)
    assert sell(task, "c", "2,c 5,d") == (2, 2)


def test_a_parent_that_goes_fails_an_incremental_load(project):
    task = project(SHOPS + INCREMENTAL % "").LoadSales()
    sell(task, "a b", "1,a 2,b")
    assert sell(task, "a c", "2,c") == (1, 0)
    Path("shops.csv").write_text("name\nc\n")
    assert "row 2: shop is 'a', which breaks references" in attempt(task).error


def test_a_quarantined_row_comes_back_when_its_parent_arrives_on_another_day(project):
    code = """
        class LoadShops(etl.LoadTask):
            day = luigi.DateParameter()

            def output(self):
                return self.table("shops").partition(day=self.day)

            def build(self):
                self.replace(etl.Rows(f"SELECT ['north', 'south'][{self.day.day}] AS name"))

        class M(etl.Model):
            day = luigi.DateParameter()
            checks = [etl.references("shop", "shops.name").quarantine()]
    """
    shop, first = project(code, m="SELECT id, shop FROM orders"), date(2026, 1, 1)
    build(shop.M(first))
    build(shop.LoadShops(date(2026, 1, 2)))
    build(shop.M(first))
    assert held(shop.M(first).output(), "id") == [(1,), (2,), (3,)]


def test_a_load_with_reads_is_checked_again_too(project):
    code = """
    class LoadKnown(LoadOrders):
        checks = [etl.references("shop", "shops.name")]

        def reads(self):
            return []
    """
    Path("shops.csv").write_text("name\nnorth\nsouth\n")
    build(task := project(SHOPS + code).LoadKnown())
    Path("shops.csv").write_text("name\nnorth\n")
    assert "shop is 'south'" in attempt(task).error


FRESH = """
    class LoadLive(etl.LoadTask):
        checks = [etl.fresh("at", hours=1)]

        def output(self):
            return self.table("live")

        def max_age(self):
            return timedelta(0)

        def build(self):
            self.replace(etl.Rows.of('SELECT $now AS "at"', {"now": etl.started()}))

    class M(etl.Model):
        checks = [etl.fresh("day", hours=48)]

    class Both(etl.Model):
        pass
"""


def test_one_live_source_does_not_hide_a_dead_one(project, warehouse_url):
    shop = project(FRESH, m=ALL, both="SELECT * FROM live, m")
    orders("1,north,2026-01-02,1", "2,north,2099-01-01,1")
    with time_machine.travel(datetime(2026, 1, 3, 12, tzinfo=UTC)) as clock:
        build(shop.Both())
        clock.shift(timedelta(days=1))
        late = attempt(shop.Both())
        assert (late.ok, late.built) == (False, ["Both", "LoadLive"])
        assert "M(): fresh(day, 48 h): the newest day in m is 2026-01-02 00:00, 60 h" in late.error
        idle = attempt(shop.M())
        assert (idle.ok, idle.built) == (False, [])
        orders("1,north,2026-01-04,1")
        build(shop.Both())


@pytest.mark.parametrize(
    ("output", "shown"),
    [
        ('table("feed").partition(site=self.site, day=self.day)', "feed[site=dead]"),
        ('table(f"feed_{self.site}").partition(day=self.day)', "feed_dead"),
        (
            'table("feed").partition(site=f"{self.site}2024", day=str(self.day))',
            "feed[site=dead2024]",
        ),
    ],
)
def test_each_source_of_one_class_is_judged(shop, output, shown):
    code = f"""
        class Feed(etl.LoadTask):
            site = luigi.Parameter()
            day = luigi.DateParameter()
            checks = [etl.fresh("at", hours=1)]

            def output(self):
                return self.{output}

            def build(self):
                at = etl.started() - timedelta(self.site == "dead" or self.day.day == 1)
                self.replace(etl.Rows.of('SELECT $at AS "at"', {{"at": at}}))

        class Feeds(etl.Task):
            def requires(self):
                return [Feed(s, date(2026, 1, n)) for s in ("dead", "live") for n in (1, 2)]
    """
    error = attempt(shop(code).Feeds()).error
    assert f"the newest at in {shown} is" in error and "live" not in error


@pytest.mark.parametrize("workers", [pytest.param(1, marks=pytest.mark.soak), 2])
def test_old_data_fails_the_command_after_all_is_built(project, workers):
    shop = project(FRESH, m=ALL, both="SELECT * FROM live, m")
    assert "some data is too old" in fails("run", "shop:Both", "--workers", workers)
    assert shop.Both().output().exists()
    assert status.status_of("shop", Pipeline(task="shop:Both")).health == "failing"


def test_old_data_fails_the_luigi_command_and_a_plain_wrapper(project):
    shop = project(FRESH, m=ALL)

    class Everything(luigi.WrapperTask):
        def requires(self):
            return shop.M()

    assert not attempt(Everything()).ok and not attempt(Everything()).ok
    assert "too old" in command("luigi", "--module", "shop", "M", code=30, env={"PYTHONPATH": "."})


def test_old_data_may_only_warn(project):
    project(model('etl.fresh("day", hours=1).warn()'), m=ALL)
    for _ in range(2):
        assert succeeds("run", "shop:M").count("the newest day in m") == 1
    [warning] = status.status_of("shop", Pipeline(task="shop:M")).warnings
    assert "fresh(day, 1 h)" in warning


def test_fresh_needs_a_time(project):
    error = attempt(project(model('etl.fresh("shop", hours=1)'), m=ALL).M()).error
    assert "needs a DATE or a TIMESTAMP" in error
