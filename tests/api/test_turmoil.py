"""The source changes at random between and during runs, which meet faults and are killed."""

import json
import random
from decimal import Decimal

import pytest

from etl.demo.server import Response
from tests.api.service import PAGINGS, stamp
from tests.support.databases import KINDS
from tests.support.forking import forked, succeeds
from tests.warehouse.loading import held

FAULTS = [
    Response(status=500),
    Response(status=429, headers={"Retry-After": "0"}),
    Response(b'{"data": {"items": [{"id"'),
    Response(b"{", headers={"Content-Length": "500"}),
    Response(b"<html>Down for maintenance</html>"),
    Response(status=403),
]
CURSOR = """
cursor = api.since("updated_at", "since", sweep_every=timedelta(int(os.environ["SWEEP_DAYS"])))"""


class Turmoil:
    def __init__(self, service, dice):
        self.service, self.dice, self.highest = service, dice, 0

    def change(self):
        dice, orders = self.dice, self.service.orders
        number = dice.choice([*orders, None])
        if number and len(orders) > 15 and dice.random() < 0.3:
            del orders[number]
            return
        if not number or len(orders) < 20 or dice.random() < 0.3:
            number = self.highest = self.highest + 1
        items = [{"n": dice.randrange(9)} for _ in range(dice.randrange(3))]
        amount = dice.choice([dice.randrange(99)] * 20 + [dice.randrange(99) / 4])
        # Some changes are committed well after the time that they bear.
        at = stamp(minutes=dice.choice([0, 0, 30]))
        self.service.put(number, amount=amount, items=items, updated_at=at)
        if dice.random() < 0.05:
            orders[number][f"extra_{dice.randrange(3)}"] = True

    def __call__(self, request):
        for _ in range(self.dice.choice([0, 0, 1, 3])):
            self.change()
        return self.dice.choice(FAULTS) if self.dice.random() < 0.15 else None


CASES = [(seed, kind) for seed in range(24) for kind in KINDS]
QUICK = [(10, "duckdb")]


@pytest.mark.parametrize(
    ("seed", "warehouse_url"),
    [case if case in QUICK else pytest.param(*case, marks=pytest.mark.soak) for case in CASES],
    indirect=["warehouse_url"],
)
def test_after_a_quiet_run_the_tables_equal_the_source(
    service, declare, warehouse_url, monkeypatch, seed
):
    """The seeds go through each kind of paging, first without a cursor and then with one."""
    monkeypatch.setenv("SWEEP_DAYS", "1")
    dice, has_cursor = random.Random(seed), seed // 6 % 2
    turmoil = Turmoil(service, dice)
    paging = list(PAGINGS.values())[seed % 6]
    task = declare(paging, CURSOR * has_cursor, load=['children = {"items": "order_items"}'])

    def assert_equal(orders):
        rows = dict(held(task.output(), "id, amount"))
        assert {n: rows.get(n) for n in orders} == {
            n: Decimal(json.dumps(order["amount"])) for n, order in orders.items()
        }
        items = held(task.table("order_items"), "_parent_id, _position, n")
        assert {item for item in items if item[0] in orders} == {
            (number, place, item["n"])
            for number, order in orders.items()
            for place, item in enumerate(order["items"], 1)
        }
        assert {item[0] for item in items} <= rows.keys()
        return rows.keys() - orders.keys()

    for _ in range(2):
        service.meddle = turmoil
        for _ in range(3):
            for _ in range(dice.randrange(5, 15) if service.orders else 25):
                turmoil.change()
            kill_at = dice.choice([None, dice.randrange(10, 90), dice.randrange(10, 90)])
            code, output = forked("run", "shop:Load", kill_at=kill_at)
            assert code in (0, 1, -9) and "Traceback" not in output and "DuckDB" not in output
        service.meddle = lambda request: None
        if "resuming" in succeeds("run", "shop:Load") and not has_cursor:
            # That run finished a read which began before the last changes.
            succeeds("run", "shop:Load")
        deleted_since_the_sweep = assert_equal(service.orders)
        assert has_cursor or not deleted_since_the_sweep
    succeeds("run", "shop:Load", env={"SWEEP_DAYS": 0})
    assert not assert_equal(service.orders)
