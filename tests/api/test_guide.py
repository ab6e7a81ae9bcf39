"""The guide's examples and the template work as they stand."""

import re
from pathlib import Path

import etl
from etl.demo.server import Response
from tests.support.forking import succeeds
from tests.support.running import REPOSITORY, command


def test_the_guides_examples(service):
    guide = (REPOSITORY / "docs/apis.md").read_text()
    Path("shop.py").write_text("".join(re.findall(r"```python\n(.*?)```", guide, re.DOTALL)))
    service.fill(7, items=[{"n": 1}, {"n": 2}])
    service.meddle = lambda request: "/notes" in request.path and Response.json([{"id": 1}])
    settings = {"ETL_SHOP__URL": service.url, "ETL_SHOP__TOKEN": "invented-42"}
    succeeds("run", "shop:LoadOrders", env=settings)
    query = "SELECT sum(amount * n) AS total FROM orders JOIN order_items ON _parent_id = id"
    assert etl.Warehouse.of("shop").query(query).to_pylist() == [{"total": 84}]
    assert "7 rows changed" in succeeds("run", "shop:FetchNotes", env=settings)
    assert "has 1 record on" in succeeds("doctor", "shop:FetchNotes", env=settings)


def test_a_new_pipeline_runs_twice_and_passes_its_own_test():
    succeeds("new", "orders", "--from", "api")
    assert "1 passed" in command("python", "-m", "pytest", "orders")
    assert "5 rows loaded" in succeeds("run", "orders")
    assert "0 built" in succeeds("run", "orders")
