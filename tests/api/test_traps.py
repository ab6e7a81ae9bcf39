"""The cases in which other tools report success and lose rows."""

import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
import time_machine

from etl.demo.server import Response
from tests.api.service import CURSOR, PAGINGS, stamp
from tests.support.databases import KINDS
from tests.support.running import attempt, build
from tests.warehouse.loading import held

SERVERS_IN_SOAK = [KINDS[0], *(pytest.param(kind, marks=pytest.mark.soak) for kind in KINDS[1:])]
NOTES = """
class GetNotes(etl.ApiFetch):
    primary_key = "id"

    def parent(self):
        return Get()

    def address(self):
        return os.environ["SHOP_URL"] + "/orders/{id}/notes"

class LoadNotes(etl.LoadTask):
    def requires(self):
        return GetNotes()

    def output(self):
        return self.table("notes")
"""


def amounts(task):
    return dict(held(task.output(), "id, amount"))


def in_source(service):
    return {number: order["amount"] for number, order in service.orders.items()}


@pytest.mark.parametrize("kind", PAGINGS)
def test_a_page_shorter_than_asked_for_is_not_the_end(service, declare, kind):
    service.cap = 50
    service.fill(250)
    build(fetch := declare(PAGINGS[kind]).requires())
    assert fetch.output().to_arrow()["id"].to_pylist() == [str(n) for n in range(1, 251)]


@pytest.mark.parametrize("gone", [[1, 2, 3], [1, 2, 3, 4, 5]], ids=["some", "the anchor too"])
def test_deletions_behind_an_offset_skip_no_living_row(service, declare, gone):
    service.fill(20)
    service.before_request(2, lambda: [service.orders.pop(number) for number in gone])
    build(task := declare(PAGINGS["offset"]))
    assert amounts(task).items() >= in_source(service).items()


def test_a_row_that_a_shifted_page_hid_is_not_taken_for_deleted(service, declare):
    service.fill(20)
    build(task := declare(PAGINGS["page_number"]))
    service.before_request(2, lambda: service.orders.pop(1))
    build(task)
    assert amounts(task).items() >= in_source(service).items()


def test_rows_that_tie_with_the_cursor_or_lie_just_behind_it_are_kept(service, declare):
    service.fill(7)
    service.put(8, amount=8, updated_at=(boundary := stamp(hours=5)))
    build(task := declare(PAGINGS["keyset"], CURSOR))
    service.requests.clear()
    service.put(9, amount=9, updated_at=boundary)
    service.put(8, amount=-8, updated_at=boundary)
    service.put(10, amount=10, updated_at=stamp(hours=5, minutes=30))
    build(task)
    assert amounts(task) == in_source(service)
    assert stamp(hours=6, minutes=1) < service.requests[0].query["since"] <= stamp(hours=6)

    batches = task.input()
    assert sorted(batches.to_arrow()["id"].to_pylist()[8:]) == ["10", "8", "9"]
    assert (build(task).built, batches.count()) == (["Get"], 2)


@pytest.mark.parametrize("behind_utc", [0, 8], ids=["UTC", "local times"])
def test_an_edit_behind_a_slow_scan_is_found_by_the_next_run(service, declare, behind_utc):
    def edit(number):
        service.put(number, amount=-number, updated_at=stamp(hours=behind_utc).rstrip("Z"))

    def edit_a_read_row_and_later_an_unread_one():
        edit(1)
        clock.shift(timedelta(hours=2))
        edit(12)

    with time_machine.travel(datetime.now(UTC)) as clock:
        service.fill(12, updated_at="2020-01-01T00:00:00")
        service.before_request(2, edit_a_read_row_and_later_an_unread_one)
        build(task := declare(PAGINGS["keyset"], CURSOR))
        assert amounts(task)[1] == 1
        build(task)
    assert "since" in service.requests[-1].query
    assert amounts(task) == in_source(service)


def test_a_row_dated_in_the_future_hides_no_change(service, declare):
    service.put(1, amount=1, updated_at="2999-01-01T00:00:00Z")
    build(task := declare(PAGINGS["keyset"], CURSOR))
    service.put(2, amount=2)
    build(task)
    assert amounts(task) == {1: 1, 2: 2}


def test_an_edit_that_shifts_pages_sorted_by_time_hides_no_row_for_good(service, declare):
    service.fill(12)
    service.order_by = lambda order: order["updated_at"]
    service.before_request(2, lambda: service.put(1, amount=-1))
    build(task := declare(PAGINGS["page_number"], CURSOR))
    assert 6 not in amounts(task)
    build(task)
    assert amounts(task) == in_source(service)


def test_a_complete_read_finds_deletions_and_the_guard_holds_back_too_many(service, declare):
    service.fill(12)
    build(task := declare(PAGINGS["token"]))
    del service.orders[3]
    build(task)
    assert amounts(task) == in_source(service)

    orders, service.orders = service.orders, {}
    assert "--allow-shrink Load" in attempt(task).error
    assert len(amounts(task)) == 11
    service.orders = orders
    build(task)
    assert amounts(task) == in_source(service)


def test_with_a_cursor_a_sweep_finds_deletions_and_the_guard_covers_it(service, declare):
    with time_machine.travel(datetime.now(UTC)) as clock:
        service.fill(12)
        build(task := declare(PAGINGS["keyset"], CURSOR))
        del service.orders[3]
        service.put(13, amount=13, updated_at=stamp(days=300))
        build(task)
        assert amounts(task).keys() ^ service.orders.keys() == {3, 13}
        clock.shift(timedelta(hours=25))
        build(task)
        assert amounts(task) == in_source(service)

        service.orders.clear()
        build(task)
        clock.shift(timedelta(hours=25))
        assert "12 rows would shrink to 0" in attempt(task).error


def test_a_child_endpoints_records_follow_their_parents_and_their_own_changes(
    service, declare, shop
):
    def answer(request):
        if not request.path.endswith("/notes"):
            return None
        found = notes.get(int(request.path.split("/")[2]))
        return Response(status=404) if found is None else Response.json(found)

    service.fill(3)
    service.meddle = answer
    notes = {n: [{"id": 1, "text": "a"}, {"id": 2, "text": "b"}] for n in (1, 2, 3)}
    declare(PAGINGS["keyset"])
    with open("shop.py", "a") as module:  # noqa: PTH123
        module.write(NOTES)
    build(task := shop().LoadNotes())
    assert len(held(task.output())) == 6

    del service.orders[1], notes[2]
    notes[3] = [{"id": 2, "text": "edited"}]
    build(task)
    assert held(task.output(), "_parent_id, id, text") == [(3, 2, "edited")]
    notes.clear()
    assert "404 for every parent" in attempt(task).error


def test_a_parents_list_is_replaced_as_a_set(service, declare, warehouse_url):
    service.put(1, items=[{"sku": "a", "n": 1}, {"sku": "b", "n": 2}, {"sku": "c", "n": 3}])
    service.put(2, items=[{"sku": "a", "n": 4}])
    service.put(3, items=[{"sku": "a", "n": 5}])
    service.put(4, items=[{"sku": "a", "n": 6}])
    build(task := declare(load=['children = {"items": "order_items"}']))
    items = task.table("order_items")
    assert list(task.output().columns()) == ["id", "updated_at"]

    service.orders[1]["items"] = [{"sku": "c", "n": 3}]
    service.orders[2]["items"] = []
    del service.orders[3]
    build(task)
    assert held(items) == [(1, 1, "c", 3), (4, 1, "a", 6)]
    assert list(items.columns()) == ["_parent_id", "_position", "sku", "n"]

    service.orders[2]["items"] = [{"sku": "d", "n": 0.5}]
    build(task)
    assert held(items, "_parent_id, n") == [(1, 3), (2, Decimal("0.5")), (4, 6)]


@pytest.mark.parametrize("warehouse_url", SERVERS_IN_SOAK, indirect=True)
def test_amounts_stay_in_one_column_that_widens_without_loss(service, declare, warehouse_url):
    task = declare()
    steps = [(10, "BIGINT", [10]), (10.5, "DECIMAL(38,1)", [10, 10.5])]
    for number, (amount, kind, values) in enumerate(
        [*steps, ("n/a", "VARCHAR", ["10", "10.5", "n/a"])]
    ):
        service.put(number + 1, amount=amount)
        build(task)
        assert task.output().columns() == {"id": "BIGINT", "updated_at": "VARCHAR", "amount": kind}
        assert list(amounts(task).values()) == values


def test_a_value_that_its_declared_type_would_alter_is_quarantined(service, declare):
    for number, amount in enumerate([*range(300), 1.5, "n/a"], 1):
        service.put(number, amount=amount)
    service.cap = 1000
    build(task := declare(load=['columns = {"amount": "BIGINT"}']))
    assert sum(amounts(task).values()) == sum(range(300))
    originals = task.quarantine.to_arrow()["original"].to_pylist()
    assert [json.loads(text)["amount"] for text in originals] == ["1.5", "n/a"]


@pytest.mark.parametrize("twin", ["userId", "USER_ID"])
def test_two_fields_never_share_a_column(service, declare, twin):
    service.put(1, user_id=1, **{twin: 2})
    error = attempt(declare()).error
    assert f"'user_id' and '{twin}' would both be the column user_id" in error
    remedy = error[error.index("columns = ") : -1]
    build(task := declare(load=[remedy]))
    assert held(task.output(), "user_id, other_user_id") == [(1, "2")]


def test_a_field_that_is_always_null_has_its_column(service, declare):
    service.put(1, paid_at=None, note=None)
    build(task := declare(load=['columns = {"paid_at": "TIMESTAMP"}']))
    assert task.output().columns().items() >= {"paid_at": "TIMESTAMP", "note": "VARCHAR"}.items()
    service.put(2, paid_at="2026-01-05T10:00:00Z", note=7, isGift=True)
    build(task)
    assert held(task.output(), "paid_at, note, is_gift") == [
        (None, None, None),
        (datetime(2026, 1, 5, 10), 7, True),
    ]


@pytest.mark.parametrize("order", [lambda n: -n, lambda n: n * 7 % 20], ids=["falling", "mixed"])
def test_a_keyset_over_records_in_another_order_is_refused(service, declare, order):
    service.fill(20)
    service.order_by = lambda record: order(record["id"])
    assert "or by the field of a keyset" in attempt(task := declare(PAGINGS["keyset"])).error
    assert task.input().count() == 0


def test_a_key_that_two_records_share_is_refused(service, declare):
    service.fill(3, shop="Bern")
    assert "same primary_key, (Bern)" in attempt(declare('primary_key = "shop"')).error


def test_a_reply_with_errors_beside_its_records_deletes_nothing(service, declare):
    service.fill(3)
    build(task := declare())
    service.put(1, amount=-1)
    reply = {"data": {"items": [service.orders[1]]}, "errors": ["A shard timed out"]}
    service.meddle = lambda request: Response.json(reply)
    build(task)
    assert amounts(task) == in_source(service)
    assert "records may be missing" in attempt(declare("primary_key = None")).error


def test_a_sweep_takes_the_cursor_back_after_the_source_was_restored(service, declare):
    cursor = 'cursor = api.since("amount", "changed", unit="counter", overlap=1)'
    service.put(1, amount=500)
    build(task := declare(cursor))
    service.put(1, amount=40)
    with time_machine.travel(datetime.now(UTC) + timedelta(hours=25)):
        build(task)
        build(task)
    assert [request.query.get("changed") for request in service.requests] == [None, None, "39"]


def test_a_parameter_that_only_ends_in_key_does_not_mask_the_records(service, declare):
    query = "sort_key=updated_at&project_key=Shop2026x&partner_key=zq81Kd02mXw7"
    service.put(1, project="Shop2026x", link=f"/orders/1?{query.split('&')[2]}")
    address = f'def address(self):\n    return os.environ["SHOP_URL"] + "/orders?{query}"'
    build(task := declare(address))
    assert list(task.output().columns()) == ["id", "updated_at", "project", "link"]
    assert held(task.output(), "project, link") == [("Shop2026x", "/orders/1?partner_key=***")]


def test_a_secret_is_masked_where_the_json_escapes_its_slashes(service, declare):
    reply = rb'{"data": {"items": [{"id": 1, "login": "s3cret\/K3y"}]}}'
    service.meddle = lambda request: Response(reply)
    build(task := declare('def headers(self):\n    return {"Authorization": "Token s3cret/K3y"}'))
    assert held(task.output(), "login") == [("***",)]
