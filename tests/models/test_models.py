import subprocess
import sys
from datetime import date
from decimal import Decimal
from pathlib import Path

import pytest

import etl
from etl.engine.walk import Walk
from etl.operate import verify
from tests.support.databases import SERVERS_IN_SOAK
from tests.support.forking import fails, succeeds
from tests.support.running import attempt, build
from tests.warehouse.loading import held, load

TWO = """
    class ByShop(etl.Model):
        pass

    class Best(etl.Model):
        pass
"""
BY_SHOP = "SELECT shop, count(*) AS n, sum(total) AS total FROM orders GROUP BY shop"
BEST = "SELECT shop FROM by_shop ORDER BY total DESC LIMIT 1;\n"
ONE = "class M(etl.Model):\n    pass\n"
DAILY = """
    class LoadVisits(etl.LoadTask):
        day = luigi.DateParameter()

        def output(self):
            return self.table("visits").partition(day=self.day)

        def build(self):
            count = int(Path(f"{self.day}.txt").read_text())
            self.replace(etl.Rows(f"SELECT range AS visit FROM range({count})"))

    class Daily(etl.Model):
        day = luigi.DateParameter()

    class Total(etl.Model):
        pass
"""
FIRST, SECOND = date(2026, 1, 1), date(2026, 1, 2)


def add_order(line):
    Path("orders.csv").write_text(Path("orders.csv").read_text() + line + "\n")


def visits(**counts):
    for day, count in counts.items():
        Path(f"{globals()[day.upper()]}.txt").write_text(str(count))


def leftovers(outsider):
    names = outsider("SELECT table_name FROM information_schema.tables")
    return [name for (name,) in names if name.startswith("_etl_draft")]


def test_a_model_requires_what_its_query_names_and_stops_at_equal_rows(
    project, warehouse_url, outsider
):
    shop = project(TWO, by_shop=BY_SHOP, best=BEST)
    assert shop.Best().requires() == {"by_shop": shop.ByShop()}
    assert build(shop.Best()).built == ["Best", "ByShop", "LoadOrders"]
    by_shop = shop.ByShop().output()
    assert held(by_shop) == [("north", 2, Decimal("14.75")), ("south", 1, Decimal("7.00"))]
    assert build(shop.Best()).built == []

    Path("by_shop.sql").write_text(f"-- The same rows.\n{BY_SHOP}")
    assert build(shop.Best()).built == ["ByShop"]
    add_order("4,south,2026-01-03,100")
    assert build(shop.Best()).built == ["Best", "ByShop", "LoadOrders"]
    assert held(shop.Best().output()) == [("south",)]

    Path("by_shop.sql").write_text("SELECT -total AS total, shop FROM orders")
    build(shop.Best())
    assert list(by_shop.columns()) == ["total", "shop"]
    assert held(shop.Best().output()) == [("north",)]
    assert not leftovers(outsider)
    assert not any(finding.problem for finding in verify.inspect())
    outsider("UPDATE best SET shop = 'west'")
    assert [str(finding.target) for finding in verify.inspect() if finding.problem] == ["best"]


def test_a_rebuild_keeps_what_users_added(project, warehouse_url, outsider):
    shop = project(TWO, by_shop=BY_SHOP, best=BEST)
    build(shop.ByShop())
    outsider("CREATE VIEW mine AS SELECT shop, n FROM by_shop")
    outsider("CREATE INDEX by_count ON by_shop (n)")
    add_order("4,west,2026-01-03,1")
    Path("by_shop.sql").write_text(BY_SHOP.replace("shop,", "shop, max(id) AS last_id,"))
    build(shop.ByShop())
    assert sorted(outsider("SELECT * FROM mine")) == [("north", 2), ("south", 1), ("west", 1)]

    Path("by_shop.sql").write_text("SELECT shop FROM orders")
    assert "The column n of by_shop is no longer" in attempt(shop.ByShop()).error
    assert len(outsider("SELECT * FROM mine")) == 3
    assert not leftovers(outsider)


def test_a_warehouses_own_types_stay(project, postgres_url, monkeypatch):
    monkeypatch.setenv("ETL_WAREHOUSE", postgres_url)
    sql = """
        SELECT array_agg(id ORDER BY id) AS ids, avg(total) AS mean, '{}'::jsonb AS j,
            md5(shop)::uuid AS u, sum(total) * 1e-40 AS tiny
        FROM orders WHERE shop = 'north' GROUP BY shop"""
    model = project(ONE, m=sql).M()
    for _ in range(2):
        build(model)
        add_order("9,north,2026-01-01,7.38")
    table = model.output()
    assert list(table.columns().values()) == ["bigint[]", "DECIMAL", "jsonb", "uuid", "DECIMAL"]
    [row] = table.to_arrow().to_pylist()
    assert (row["ids"], round(row["mean"], 4)) == ("{1,2,9}", Decimal("7.3767"))
    with etl.duck.connect() as db:
        copied = db.execute(f"SELECT mean, tiny FROM {table.copy(Path.cwd()).subquery}").fetchall()
    assert copied == [(row["mean"], pytest.approx(22.13e-40))]


def test_duckdbs_own_sql_runs_as_written(project):
    sql = "PIVOT (FROM orders SELECT shop, total, [1, 2] AS pair) ON shop USING sum(total)"
    model = project(ONE, m=sql).M()
    assert build(model).built == ["LoadOrders", "M"]
    assert held(model.output()) == [([1, 2], Decimal("14.75"), Decimal("7.00"))]


def test_parameters_and_settings_are_bound_as_values(project, warehouse_url, monkeypatch):
    code = """
        class Shop(etl.PipelineSettings):
            section = "shop"
            least: int = 5
            other: int = 0

        class M(etl.Model):
            settings = Shop
            name = luigi.Parameter(default="north")
            columns = {"is_large": "BOOLEAN"}
    """
    sql = "SELECT id, total > $least AS is_large FROM orders WHERE shop = $name"
    shop = project(code, m=sql)
    build(shop.M())
    assert held(shop.M().output()) == [(1, True), (2, False)]
    monkeypatch.setenv("ETL_SHOP__OTHER", "1")
    assert build(shop.M()).built == []
    monkeypatch.setenv("ETL_SHOP__LEAST", "1")
    assert build(shop.M()).built == ["M"]
    assert held(shop.M().output()) == [(1, True), (2, True)]
    build(shop.M(name="x' OR '1' = '1"))
    assert held(shop.M().output()) == []


@SERVERS_IN_SOAK
def test_an_external_table_rebuilds_a_model_in_each_run_unless_it_can_tell(
    project, warehouse_url, outsider
):
    outsider("CREATE TABLE rates AS SELECT 1 AS version, 2 AS rate")
    code = """
        class Always(etl.Model):
            pass

        class Told(etl.Model):
            changed_when = "SELECT max(version) AS version FROM rates"

        class Today(etl.Model):
            pass

        class After(etl.Model):
            pass
    """
    rate = "SELECT rate FROM rates"
    today, after = "SELECT current_date AS today", "SELECT * FROM always, today"
    shop = project(code, always=rate, told=rate, today=today, after=after)
    models = [shop.After(), shop.Told()]
    build(*models)
    assert build(*models).built == ["Always", "Today"]
    outsider("UPDATE rates SET version = 2, rate = 3")
    assert build(*models).built == ["After", "Always", "Today", "Told"]
    assert held(shop.Told().output()) == [(3,)]


def test_a_table_of_another_schema_may_have_the_name_of_a_model(project, tmp_path):
    import duckdb

    Path("data").mkdir()
    with duckdb.connect("data/warehouse.duckdb") as db:
        db.execute("CREATE SCHEMA app; CREATE TABLE app.m AS SELECT 7 AS n")
    model = project(ONE, m="SELECT * FROM app.m").M()
    build(model)
    assert held(model.output()) == [(7,)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_query_saved_on_windows(project, encoding):
    model = project(ONE).M()
    Path("m.sql").write_text("-- Zürich\nSELECT 'a\nü' AS t;\n", encoding, newline="\r\n")
    build(model)
    assert held(model.output()) == [("a\nü",)]
    Path("m.sql").write_text("SELECT 'ü' AS t", "cp1252")
    assert "m.sql is not in UTF-8. Save it" in attempt(model).error


def test_a_result_that_is_checked_outside_the_warehouse(project, monkeypatch):
    """This is how a model is built on Hive."""
    monkeypatch.setattr("etl.warehouse.models.task.Database", type(None))
    code = """
        class M(etl.Model):
            day = luigi.DateParameter()
            columns = {"total": "DOUBLE"}
            primary_key = "id"
            checks = [etl.between("total", 5).quarantine()]
    """
    shop = project(code, m='SELECT id, "day", total FROM orders WHERE "day" = $day')
    build(shop.M(SECOND), shop.M(date(2026, 1, 3)))
    assert held(shop.M(SECOND).output()) == [(SECOND, 3, 7.0)]
    assert shop.M(SECOND).output().facts["rows_quarantined"] == 1


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT * FROM ordrs", "M reads the table ordrs, which no imported task builds"),
        ("SELECT * FROM best", "M() requires itself, through Best()"),
        ("SELECT * FROM main.orders", "Write just orders"),
        ("SELECT * FROM query_table('orders')", "m.sql has query_table(), so etl cannot tell"),
        ("SELECT 1,\n2 FROM orders WHERE (", "mistaken or unknown to etl (line 2"),
        ("DELETE FROM orders", "m.sql: Queries are read-only"),
        ("SELECT 1; SELECT 2", "one at a time"),
        ("SELECT * FROM {{ ref('orders') }}", "m.sql: It has Jinja, at {{ ref"),
        ("SELECT '{{ var(\"a\") }}' AS a", "m.sql: It has Jinja"),
        ("SELECT $dya", "m.sql: It uses $dya, and its parameters and settings are: none."),
    ],
)
def test_a_plan_names_a_mistake_before_any_work(project, sql, message):
    shop = project(ONE + "class Best(etl.Model):\n    pass\n", m=sql, best="FROM m")
    with pytest.raises(etl.EtlError) as refusal:
        Walk.over(shop.M())
    assert message in str(refusal.value)
    assert not Path("data").exists()


def test_tables_that_no_parser_can_see_are_declared(project):
    code = "class M(etl.Model):\n    also_reads = ['orders']\n"
    model = project(code, m="SELECT count(*) AS n FROM query_table('orders')").M()
    assert build(model).built == ["LoadOrders", "M"]
    add_order("4,west,2026-01-03,1")
    build(model)
    assert held(model.output()) == [(4,)]


def test_an_error_names_the_file_and_its_line(project, warehouse_url, outsider):
    model = project(ONE, m="-- A comment.\nSELECT\n    totl\nFROM orders").M()
    error = attempt(model).error
    assert error.startswith("m.sql: ") and "totl" in error
    assert "LINE 3" in error or warehouse_url.startswith("mysql")
    Path("m.sql").write_text("SELECT id, id FROM orders")
    assert "id" in attempt(model).error and "m" not in model.output().warehouse.tables()
    assert not leftovers(outsider)


def test_a_model_for_a_day_is_a_partition_that_reads_that_day(project, warehouse_url, outsider):
    daily = 'SELECT count(*) AS n FROM visits WHERE "day" = $day'
    shop = project(DAILY, daily=daily, total="SELECT sum(n) AS n FROM daily")
    visits(first=2, second=3)
    assert "Daily has loaded none of it yet" in attempt(shop.Total()).error
    assert build(shop.Daily(FIRST)).built == ["Daily", "LoadVisits"]
    build(shop.Total(), shop.Daily(SECOND))
    build(shop.Total())
    assert held(shop.Total().output()) == [(5,)]
    assert build(shop.Total(), shop.Daily(FIRST)).built == []

    visits(second=4)
    assert build(shop.Total()).tasks == [shop.LoadVisits(SECOND), shop.Daily(SECOND), shop.Total()]
    assert held(shop.Daily(FIRST).output()) == [(FIRST, 2), (SECOND, 4)]

    # Other columns rebuild all the partitions together.
    Path("daily.sql").write_text(daily.replace("count(*) AS n", "max(visit) AS latest"))
    build(shop.Daily(FIRST))
    assert held(shop.Daily(FIRST).output()) == [(FIRST, 1), (SECOND, 3)]
    assert build(shop.Daily(SECOND)).built == []
    assert not leftovers(outsider)
    assert not any(finding.problem for finding in verify.inspect())


def test_a_model_for_a_day_that_reads_other_days_follows_them(project):
    shop = project(DAILY, daily='SELECT count(*) AS n FROM visits WHERE "day" <= $day')
    visits(first=2, second=3)
    build(shop.Daily(SECOND))
    build(shop.LoadVisits(FIRST))
    assert build(shop.Daily(SECOND)).built == ["Daily"]
    assert held(shop.Daily(SECOND).output()) == [(SECOND, 5)]


@SERVERS_IN_SOAK
def test_a_partition_refuses_rows_of_another_day(project, warehouse_url):
    code = "class M(etl.Model):\n    day = luigi.DateParameter()\n"
    shop = project(code, m='SELECT id, "day" FROM orders')
    assert "day is '2026-01-01', which breaks day = 2026-01-02" in attempt(shop.M(SECOND)).error
    Path("m.sql").write_text('SELECT id, "day" FROM orders WHERE "day" = $day')
    build(shop.M(SECOND))
    assert held(shop.M(SECOND).output()) == [(SECOND, 2), (SECOND, 3)]


def test_a_backfill_fills_partitions_with_several_workers(project):
    shop = project(DAILY, daily='SELECT count(*) AS n FROM visits WHERE "day" = $day')
    visits(first=2, second=3)
    succeeds("backfill", "shop:Daily", "--from", FIRST, "--to", SECOND, "--workers", 2)
    assert held(shop.Daily(FIRST).output()) == [(FIRST, 2), (SECOND, 3)]
    assert "needs a query in total.sql" in fails("plan", "shop:Total")


FEES = """
class Fees(etl.LoadTask):
    def output(self):
        return self.table("fees")

    def build(self):
        self.replace(etl.Rows(Path("fees.txt").read_text()))

class Daily(etl.Model):
    day = luigi.DateParameter()
"""


def fees(first, second):
    rows = f"(DATE '{FIRST}', {first}), (DATE '{SECOND}', {second})"
    Path("fees.txt").write_text(f"FROM (VALUES {rows}) t(paid_on, fee)")


def test_a_backfill_finds_the_days_whose_data_has_changed(project):
    shop = project(FEES, daily="SELECT sum(fee) AS fees FROM fees WHERE paid_on = $day")
    fees(1, 2)
    build(shop.Daily(FIRST), shop.Daily(SECOND))
    fees(5, 2)
    build(shop.Fees())

    assert "Daily: 2 of 2 complete" in succeeds("backfill", "shop:Daily", "--stale")
    assert held(shop.Daily(FIRST).output()) == [(FIRST, 5), (SECOND, 2)]
    assert "No partition of Daily is stale" in succeeds("backfill", "shop:Daily", "--stale")


def test_all_days_follow_a_column_that_the_data_has_widened(project, warehouse_url):
    shop = project(FEES, daily="SELECT sum(fee) AS fees FROM fees WHERE paid_on = $day")
    fees(1.5, 2.5)
    build(shop.Daily(FIRST), shop.Daily(SECOND))
    fees(1.5, 2.25)

    build(shop.Daily(SECOND))
    assert held(shop.Daily(FIRST).output()) == [(FIRST, 1.5), (SECOND, 2.25)]


def test_an_idle_run_imports_neither_sqlglot_nor_duckdb(project):
    build(project(TWO, by_shop=BY_SHOP, best=BEST).Best())
    script = (
        "import sys, luigi, shop; assert luigi.build([shop.Best()], local_scheduler=True); "
        "print(sorted({'sqlglot', 'duckdb'} & sys.modules.keys()))"
    )
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ran.stdout == "[]\n", ran.stderr


def test_no_change_of_a_value_passes_for_equal_rows(warehouse_url):
    warehouse = etl.Warehouse.at(warehouse_url)
    load(etl.Table(warehouse, "one"), "SELECT 1 AS n")
    values = {
        "BIGINT": ["0", "1", "4294967297", "-1", "4294967295"],
        "DECIMAL(20,2)": ["0", "1", "-1", "10000", "0.01"],
        "DOUBLE": ["0", "1", "-1"],
        "VARCHAR": ["''", "'a'", "'A'", "'a '"],
        "DATE": ["'2026-01-01'", "'2026-01-02'"],
    }
    for kind, texts in values.items():
        casts = [f"CAST({text} AS {kind})" for text in [*texts, "NULL"]]
        pairs = [f"SELECT {a} AS a, {b} AS b" for a in casts for b in casts]
        row = warehouse.dialect.typed_row_hash({"a": kind, "b": kind})
        each = warehouse.query(
            f"SELECT CAST({row} AS VARCHAR) AS h FROM ({' UNION ALL '.join(pairs)}) p"
        )
        assert len(set(each["h"].to_pylist())) == len(pairs), kind


def test_an_environment_refuses_a_view_that_hides_its_change(project, warehouse_url, outsider):
    project(TWO, by_shop=BY_SHOP, best="SELECT count(*) AS n FROM mine")
    succeeds("run", "shop:ByShop")
    outsider("CREATE VIEW mine AS SELECT shop FROM by_shop")
    succeeds("run", "shop:Best", "--env", "dev")
    Path("by_shop.sql").write_text(f"{BY_SHOP} HAVING count(*) > 1")
    assert "reads by_shop through a view" in fails("run", "shop:Best", "--env", "dev")
