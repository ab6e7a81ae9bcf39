"""The invented shop, run as `make shop` does, against figures worked out in plain Python."""

import csv
import runpy
import shutil
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import openpyxl

import etl
from tests.support.running import REPOSITORY, command
from tests.warehouse.loading import tuples

EXAMPLE = REPOSITORY / "examples/shop"


def test_the_pipeline_is_short():
    assert len((EXAMPLE / "shop.py").read_text().splitlines()) < 120


def test_the_shop_runs_and_its_figures_are_right(monkeypatch):
    shutil.copytree(EXAMPLE, "example", ignore=shutil.ignore_patterns("data", "__pycache__"))
    output = command("python", "example/demo.py", env={"ETL_WAREHOUSE": "duckdb:///real.duckdb"})
    assert not list(Path().rglob("real.duckdb"))
    assert "0 built" in output.partition("# With no change")[2].partition("# Customer")[0]
    assert "sku is 'ketle'" in output
    monkeypatch.chdir("example")

    def table(query):
        return tuples(etl.Warehouse.at("duckdb:///data/warehouse.duckdb").query(query))

    last_count = max(Path("data/invented/stock").iterdir())
    last_day = date.fromisoformat(last_count.stem.removeprefix("stock_"))
    assert datetime.now(UTC).date() - last_day <= timedelta(2)
    invented = runpy.run_path("invented.py")
    shop = invented["InventedShop"](Path("again"), last_day)
    shop.next_day()

    by_day, by_country, by_customer, sold = Counter(), Counter(), Counter(), Counter()
    for order in (order for order in shop.orders if order["status"] == "paid"):
        day, customer = date.fromisoformat(order["placed_at"][:10]), order["customer_id"]
        has_moved = customer == 1 and day == last_day
        for item in (item for item in order["items"] if item["sku"] != "ketle"):
            amount = item["quantity"] * Decimal(str(item["price"]))
            by_day[day] += amount
            by_country["PT" if has_moved else invented["COUNTRIES"][customer % 4]] += amount
            by_customer[customer] += amount
            sold[item["sku"]] += item["quantity"] * (last_day - day < timedelta(14))
    assert by_customer.pop(2) > 0
    assert dict(table("SELECT day, revenue FROM daily_sales")) == by_day
    assert dict(table("SELECT country, revenue FROM country_sales")) == by_country
    assert dict(table("SELECT customer_id, spent FROM customer_value")) == by_customer

    _, *counts = csv.reader(last_count.read_text().splitlines(), delimiter=";")
    short = [(sku, int(n), sold[sku] - int(n)) for _, sku, n in counts if sold[sku] > int(n)]
    assert 0 < len(short) < len(counts)
    sheet = openpyxl.load_workbook("data/reorders.xlsx").active
    assert list(sheet.values) == [("sku", "in_stock", "to_order"), *sorted(short)]

    assert "1 passed" in command("python", "-m", "pytest")
