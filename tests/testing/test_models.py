"""`etl.testing` with models, and the examples of its page."""

import re
from datetime import date, datetime
from pathlib import Path

import pytest

import etl
from etl import testing
from tests.support.running import REPOSITORY

SOURCES = """
    class Fetch(etl.Download):
        def output(self): return self.raw("rows.csv")

    class LoadVisits(etl.LoadTask):
        day = luigi.DateParameter()
        columns = {"shop_id": "INTEGER", "paid": "DECIMAL(6,2)"}
        def requires(self): return Fetch()
        def output(self): return self.table("visits").partition(day=self.day)

    class LoadShops(etl.LoadTask):
        def requires(self): return Fetch()
        def output(self): return self.table("shops")
"""


def blocks(page, language="python"):
    text = (REPOSITORY / "docs" / page).read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_the_examples_of_the_manual(shop):
    Path("shop_sales.sql").write_text(
        "SELECT name, sum(total) AS total FROM orders JOIN shops ON shops.id = shop_id GROUP BY 1"
    )
    Path("daily_sales.sql").write_text(blocks("from-dbt.md", "sql")[1])
    own = "FetchOrders = Fetch\nclass ShopSales(etl.Model): pass\n"
    pages = [blocks("loads.md")[0], *blocks("testing.md"), *blocks("from-dbt.md")]
    module = shop(SOURCES, own, *pages)
    module.test_a_negative_total_is_set_aside()
    module.test_sales_are_summed_by_shop()
    assert testing.run(module.DailySales, [{"day": 1, "total": 2}]).rows == [
        {"day": 1, "revenue": 2}
    ]


def test_a_model_of_partitions_an_external_table_and_a_reference(shop):
    Path("taxed.sql").write_text("SELECT day, shop_id, paid * rate AS paid FROM visits, rates")
    model = """
    class Taxed(etl.Model):
        checks = [etl.references("shop_id", "shops.id").quarantine(), etl.fresh("day", hours=48)]
    """
    visits = [{"day": date(2026, 1, 5), "shop_id": n, "paid": "1.50"} for n in (1, 2, 3)]
    given = {"visits": visits, "rates": [{"rate": 2}], "shops": [{"id": 2}]}
    taxed = shop(SOURCES, model).Taxed
    result = testing.run(taxed, given)
    assert result.values("shop_id", "paid") == [(2, 3)]
    assert [row["original"]["shop_id"] for row in result.quarantine] == ["1", "3"]
    with pytest.raises(etl.EtlError, match="the newest day in taxed is 2026-01-05"):
        testing.run(taxed, given, now=datetime(2026, 1, 9))
    for name in given:
        with pytest.raises(etl.EtlError, match=f"(?i){name}"):
            testing.run(taxed, {other: given[other] for other in given.keys() - {name}})
    with pytest.raises(etl.EtlError, match="Taxed reads rates, and the test gives no rows"):
        testing.run(taxed, {"visits": visits, "shops": [{"id": 2}]})


@pytest.mark.parametrize(
    ("server", "listed"),
    [
        ("postgres_url", "array_to_string(array_agg(paid), '')"),
        ("mariadb_url", "group_concat(paid)"),
    ],
)
def test_a_days_model_in_a_servers_dialect(shop, request, server, listed):
    Path("paid.sql").write_text(f"SELECT {listed} AS paid FROM visits WHERE day = $day")
    module = shop(SOURCES, "class Paid(etl.Model):\n    day = luigi.DateParameter()\n")
    visits, url = [{"paid": 1.5}, {"paid": 9, "day": "2026-01-04"}], request.getfixturevalue(server)
    result = testing.run(module.Paid(date(2026, 1, 5)), visits, warehouse=url)
    assert result.rows == [{"day": date(2026, 1, 5), "paid": "1.50"}]
    assert etl.Warehouse.at(url).tables() == []
