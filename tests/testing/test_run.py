"""`etl.testing`: one task on given rows, away from everything real."""

import os
import tempfile
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pandas
import pytest

import etl
from etl import testing
from tests.support.running import attempt, build

ORDERS = """
    class Shop(etl.PipelineSettings):
        section = "shop"
        rate: int = 1

    class FetchOrders(etl.Fetch):
        def request(self): return "orders"
        def output(self): return self.raw("orders.csv")
        def fetch(self): self.output().write_text("id,total\\n9,9\\n")

    class LoadOrders(etl.LoadTask):
        columns = {"id": "BIGINT", "total": "DECIMAL(8,2)"}
        checks = [etl.between("total", 0).quarantine(), etl.not_null("id")]
        def requires(self): return FetchOrders()
        def output(self): return self.table("orders")

    class Total(etl.Task):
        def requires(self): return LoadOrders()
        def output(self): return self.report("total.json")
        def build(self):
            total = self.input().to_pandas().total.sum() * Shop.load().rate
            self.output().write_json({"total": total, "day": etl.started().date()})
"""


def test_a_load_gives_its_rows_and_its_quarantine(shop):
    rows = [{"id": 2, "total": 5}, {"id": 3, "total": -1}, {"id": "x"}, {"id": 1, "total": 0.1}]
    result = testing.run(shop(ORDERS).LoadOrders, rows)
    assert result.rows == [{"id": 1, "total": Decimal("0.10")}, {"id": 2, "total": 5}]
    assert result.quarantine[0] == {
        "source_row": 3,
        "reason": "total is '-1.00', which breaks between(total, 0, None)",
        "original": {"id": "3", "total": "-1"},
    }
    assert (len(result.quarantine), result.facts["rows_loaded"]) == (2, 2)


def test_a_failed_check_raises_unless_it_is_skipped(shop):
    load, rows = shop(ORDERS).LoadOrders, "id,total\n,1\n"
    with pytest.raises(etl.EtlError, match=r"not_null\(id\): broken by 1 of 1"):
        testing.run(load, rows)
    assert testing.run(load, rows, skip_checks=["not_null"]).values("id") == [None]
    assert len(load.checks) == 2


def test_nothing_of_the_users_is_read_or_changed(shop, monkeypatch, tmp_path):
    Path("config").mkdir()
    Path("config/etl.toml").write_text('[shop]\nrate = 100\nwarehouse = "duckdb:///real.duckdb"\n')
    monkeypatch.setenv("ETL_DATA_DIR", "real")
    monkeypatch.setenv("ETL_SHOP__WAREHOUSE", "duckdb:///real.duckdb")
    module = shop(ORDERS)
    build(task := module.Total())
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))

    def state():
        files = (
            path for path in Path().rglob("*") if path.is_file() and "history" not in path.parts
        )
        return dict(os.environ), {path: path.stat().st_mtime_ns for path in files}

    before, now = state(), datetime(2026, 1, 5, tzinfo=UTC)
    rows = [{"total": "1.5"}, {"total": 2}]
    assert testing.run(task, rows, now=now).rows == {"total": "3.50", "day": "2026-01-05"}
    assert testing.run(task, rows, settings={"shop": {"rate": 2}}).rows["total"] == "7.00"
    with pytest.raises(etl.EtlError, match="outside the test's own folder"):
        testing.run(task, rows, settings={"shop": {"warehouse": "duckdb:///real.duckdb"}})
    assert state() == before
    assert not list(temporary.iterdir())
    assert (build(task).built, task.output().read_json()["total"]) == ([], "900.00")


def test_a_query_over_several_inputs(shop):
    Path("priced.sql").write_text(
        "SELECT id, total * rate AS price FROM orders JOIN rates USING (day) WHERE day = $day"
    )
    module = shop("""
        class Orders(etl.Download):
            def output(self): return self.raw("orders.json")

        class Rates(etl.Task):
            def output(self): return self.staged("rates.parquet")

        class Priced(etl.SqlTask):
            day = luigi.DateParameter()
            columns = {"id": "BIGINT", "day": "DATE", "total": "INTEGER"}
            checks = [etl.between("price", 0).quarantine()]
            def requires(self): return {"orders": Orders(), "rates": Rates()}
        """)
    orders = [{"id": n, "day": "2026-01-05", "total": total} for n, total in enumerate([2, -1, -2])]
    rates = pandas.DataFrame({"day": [date(2026, 1, 5)], "rate": [3]})
    result = testing.run(module.Priced(date(2026, 1, 5)), {"orders": orders, module.Rates: rates})
    assert (result.rows, len(result.quarantine)) == ([{"id": 0, "price": 6}], 2)


def test_batches_give_a_history(shop):
    module = shop("""
        class Get(etl.ApiFetch):
            primary_key = "orderId"

        class Load(etl.LoadTask):
            columns = {"at": "TIMESTAMP"}
            newest_by = "at"
            keep_history = True
            def requires(self): return Get()
            def output(self): return self.table("orders")
        """)
    runs = [{"orderId": 1, "n": n, "at": f"2026-01-0{day}"} for n, day in [(9, 1), (3, 2)]]
    given = testing.batches(runs[:1], runs[1:], [{"orderId": 1, "_deleted": True}])
    first, second = etl.testing.run(module.Load, given).values("n", "valid_from", "valid_to")
    assert first == (9, datetime(2026, 1, 1), datetime(2026, 1, 2))
    assert second[:2] == (3, first[2]) and second[2] > second[1]


def test_partitions_groups_and_expansions(shop):
    module = shop("""
        class Day(etl.LoadTask):
            day = luigi.DateParameter()
            columns = {"n": "INTEGER"}
            def output(self): return self.table("visits").partition(day=self.day)

        class Names(etl.Task):
            def output(self): return self.staged("names.json")

        class Group(etl.Task):
            def requires(self): return Names()

        class Count(etl.Task):
            def requires(self): return Group()
            def expand(self): return [Day(date(2026, 1, n)) for n in Names().output().read_json()]
            def output(self): return self.report("count.txt")
            def build(self):
                query = "SELECT day, sum(n * w) AS n FROM visits, weights GROUP BY 1 ORDER BY 1"
                rows = etl.Warehouse.of("shop").query(query).to_pylist()
                self.output().write_text(" ".join(f"{r['day']:%d}={r['n']}" for r in rows))
        """)
    given = {module.Names: [1, 2], "weights": [{"w": 10}]}
    by_task = {module.Day(date(2026, 1, n)): [{"n": n}] for n in (1, 2)}
    by_name = {"visits": [{"n": 1}, {"n": 2, "day": "2026-01-02"}]}
    for visits in (by_task, by_name):
        assert testing.run(module.Count, given | visits).rows == "01=10 02=20"


@pytest.mark.parametrize(
    ("task", "given", "options", "message"),
    [
        ("FetchOrders", [], {}, "is no fetch"),
        ("Total", None, {}, r"as in \{LoadOrders: rows\}"),
        ("Total", [{"total": "much"}], {}, "row 1: total is 'much'"),
        ("Total", [{"note": 1}, {"note": "a"}], {}, "values of note need to be of one type"),
        ("Total", [1], {}, "a list of dicts"),
        ("Total", testing.batches([]), {}, "for a fetch that stores batches"),
        ("LoadOrders", [], {"skip_checks": ["uniq"]}, "has no check uniq"),
        ("LoadOrders", [], {"warehouse": "duckdb:///real.duckdb"}, "or else left out"),
        ("OfPlain", [{"id": 1}], {}, "outside the test's own folder"),
    ],
)
def test_mistakes_are_named(shop, task, given, options, message):
    plain = """
    class Plain(luigi.Task):
        def output(self): return luigi.LocalTarget("real.csv")

    class OfPlain(LoadOrders):
        def requires(self): return Plain()
    """
    with pytest.raises(etl.EtlError, match=message):
        testing.run(getattr(shop(ORDERS, plain), task), given, **options)
    assert not list(Path().glob("real*"))


def test_it_is_refused_within_a_run(shop):
    within = """
    from etl import testing

    class Within(etl.Task):
        def output(self): return self.staged("never")
        def build(self): testing.run(LoadOrders, [{"id": 1, "total": 1}])
    """
    assert "cannot be used within a run" in attempt(shop(ORDERS, within).Within()).error


def test_an_export_is_written_and_not_delivered(shop):
    export = """
    class Send(etl.Export):
        def requires(self): return LoadOrders()
        def address(self): return "outbox/orders.csv"
    """
    result = testing.run(shop(ORDERS, export).Send, [{"id": 1, "total": 2}])
    assert result.rows == [{"id": "1", "total": "2.00"}]
    assert not Path("outbox").exists()


@pytest.mark.parametrize(
    "warehouse_url", ["postgresql", pytest.param("mariadb", marks=pytest.mark.soak)], indirect=True
)
def test_on_a_server_it_works_in_a_schema_of_its_own(shop, warehouse_url, outsider):
    module, schemas = shop(ORDERS), "SELECT schema_name FROM information_schema.schemata"
    build(module.LoadOrders())
    result = testing.run(module.Total, [{"total": 2}], warehouse=warehouse_url)
    assert result.rows["total"] == "2.00"
    assert list(outsider("SELECT id FROM orders")) == [(9,)]
    assert not [name for (name,) in outsider(schemas) if name.startswith("etl_test_")]
