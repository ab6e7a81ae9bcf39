"""Models that read through the views and functions that users have made."""

from pathlib import Path

from tests.support.running import attempt, build
from tests.warehouse.loading import held

ONE = "class M(etl.Model):\n    pass\n"
FUNCTION = {
    "duckdb": "CREATE OR REPLACE MACRO {}() AS {}",
    "postgresql": "CREATE OR REPLACE FUNCTION {}() RETURNS bigint LANGUAGE sql AS 'SELECT {}'",
    "mysql": "CREATE OR REPLACE FUNCTION {}() RETURNS bigint RETURN {}",
}


def one_order():
    Path("orders.csv").write_text("id,shop,day,total\n5,north,2026-01-01,1")


def test_the_tables_behind_a_view_are_built_first(project, shop, warehouse_url, outsider):
    models = project(ONE, m="SELECT count(*) AS n FROM outer_view")
    build(models.LoadOrders())
    outsider("CREATE VIEW inner_view AS SELECT id FROM orders WHERE shop <> 'it''s'")
    outsider("CREATE VIEW outer_view AS SELECT id FROM inner_view")
    one_order()
    build(models.M())
    assert held(models.M().output()) == [(1,)]

    assert "M reads the table orders, which no task builds" in attempt(shop(ONE).M()).error


def test_a_function_of_ones_own_is_an_input(project, warehouse_url, outsider):
    def define(name, value):
        outsider(FUNCTION[warehouse_url.partition(":")[0]].format(name, value))

    shop = project(ONE, m="SELECT twice() AS n")
    define("once", "1")
    define("twice", "2 * once()")
    build(shop.M())
    assert build(shop.M()).built == []
    define("once", "4")
    build(shop.M())
    assert held(shop.M().output()) == [(8,)]

    build(shop.LoadOrders())
    define("once", "(SELECT count(*) FROM orders)")
    assert "m.sql has once(), a function of your own" in attempt(shop.M()).error
    one_order()
    model = project(ONE + '    also_reads = "orders"\n').M()
    build(model)
    assert held(model.output()) == [(2,)]
