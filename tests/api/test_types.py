"""Records become rows with their JSON types, and their lists become child tables."""

import json
from decimal import Decimal
from pathlib import Path

import pytest

from etl.demo.server import Response
from tests.api.service import pipeline
from tests.support.forking import succeeds
from tests.support.running import attempt, build
from tests.warehouse.loading import held

# A field's values as the server spells them, its column's type, and what that holds.
FIELDS = {
    "flag": (["true", "false"], "BOOLEAN", [True, False]),
    "count": (["-9223372036854775808", "1e3"], "BIGINT", [-(2**63), 1000]),
    "huge": (["9223372036854775808", "-" + "9" * 38], "DECIMAL(38,0)", [2**63, 1 - 10**38]),
    "price": (["19.90", "5"], "DECIMAL(38,2)", [Decimal("19.90"), 5]),
    "fine": (
        ["0.10000000000000000001", "-1.5E-7"],
        "DECIMAL(38,20)",
        [Decimal("0.10000000000000000001"), Decimal("-0.00000015")],
    ),
    "far": (["1e300", "0.1"], "DOUBLE", [1e300, 0.1]),
    "too_far": (["1e300", "9007199254740993"], "VARCHAR", ["1e300", "9007199254740993"]),
    "zip": (['"00123"', '"1.50"'], "VARCHAR", ["00123", "1.50"]),
    "mixed": (["true", "1"], "VARCHAR", ["true", "1"]),
    "text": ([r'"é\n\"\u2028"', '""'], "VARCHAR", ['é\n"\u2028', ""]),
    "nested": (['{"a": [1.10, "x"]}', "[]"], "VARCHAR", ['{"a":[1.10,"x"]}', "[]"]),
    "gap": (["NaN", "2"], "BIGINT", [None, 2]),
}


def serve(service, *records):
    body = f'{{"data": {{"items": [{", ".join(records)}]}}}}'.encode()
    service.meddle = lambda request: Response(body)


@pytest.mark.parametrize("runs", [1, 2])
def test_values_keep_their_types_however_they_are_split(service, declare, runs):
    task, records = declare(), []
    for nth in (0, 1):
        members = "".join(f', "{name}": {texts[nth]}' for name, (texts, *_) in FIELDS.items())
        records.append(f'{{"id": {nth}{members}}}')
        serve(service, *records)
        if nth or runs == 2:
            build(task)
    assert task.output().columns() == {"id": "BIGINT"} | {n: f[1] for n, f in FIELDS.items()}
    rows = task.output().to_arrow().sort_by("id").drop_columns("id").to_pydict()
    assert rows == {name: values for name, (*_, values) in FIELDS.items()}


def test_odd_records_are_quarantined_and_odd_names_are_columns(service, declare):
    good = [
        json.dumps({"id": n, "a/b~c": 1, "_file": 2, "_deleted": True, "": 3}) for n in range(600)
    ]
    serve(service, *good, "7", "null", '{"id": null}', r'{"id": -1, "a/b~c": "\u0000"}')
    build(task := declare())
    assert list(task.output().columns()) == ["id", "a_b_c", "file", "deleted", "column_5"]
    assert task.output().count() == 600
    assert task.quarantine.to_arrow().num_rows == 4
    assert build(task).built == ["Get"]


def test_a_key_in_camel_case_and_of_several_fields_is_the_loads_key(service, declare):
    serve(service, '{"shopId": "a", "n": 1}', '{"shopId": "b", "n": 1}')
    build(task := declare('primary_key = ("shopId", "n")'))
    serve(service, '{"shopId": "b", "n": 1, "x": 1}')
    build(task)
    assert held(task.output(), "shop_id, n, x") == [("b", 1, 1)]


def test_with_no_key_each_changed_read_replaces_the_table(service, declare):
    serve(service, '{"n": 1}', '{"n": 1}')
    build(task := declare("primary_key = None"))
    assert (build(task).built, held(task.output())) == (["Get"], [(1,), (1,)])
    serve(service, '{"n": 2}')
    build(task)
    assert held(task.output()) == [(2,)]


def test_an_empty_source_gives_an_empty_table(service, declare):
    service.meddle = lambda request: Response.json({"data": {"items": None}})
    build(task := declare(load=['columns = {"total": "DOUBLE"}', 'children = {"tags": "tags"}']))
    assert held(task.output()) == held(task.table("tags")) == []
    serve(service, '{"id": 1, "total": 2, "tags": ["a", null]}')
    build(task)
    assert held(task.table("tags")) == [(1, 1, "a"), (1, 2, None)]


def test_a_declared_name_that_no_record_has_is_refused(service, declare):
    service.fill(1)
    error = attempt(declare(load=['columns = {"amout": "BIGINT"}'])).error
    assert "has a field amout. Their fields are: id, updated_at, amount" in error


def test_a_child_that_fails_a_check_holds_back_its_parent(service, declare):
    child = 'etl.Child("lines", {"price": "DECIMAL(8,2)"}, [etl.between("price", 0, 99)])'
    task = declare(load=[f'children = {{"lines.data": {child}}}'])
    service.put(1, amount=1, lines={"data": [{"price": "9.50"}]})
    build(task)
    service.put(1, amount=2, lines={"data": [{"price": "950"}]})
    assert "between" in attempt(task).error
    assert held(task.output(), "amount") == [(1,)]
    service.put(1, amount=3, lines={"data": [{"price": 1.10}]})
    build(task)
    assert held(task.table("lines")) == [(1, 1, Decimal("1.10"))]


@pytest.mark.parametrize("warehouse_url", ["duckdb"], indirect=True)
def test_a_dropped_child_table_is_rebuilt(service, declare, outsider):
    service.put(1, tags=["a"])
    build(task := declare(load=['children = {"tags": "tags"}']))
    outsider("DROP TABLE tags")
    build(task)
    assert held(task.table("tags")) == [(1, 1, "a")]


REPORT = """
class Tags(etl.Report):
    def requires(self):
        return Load()

    def compose(self):
        return self.input().warehouse.query("SELECT value FROM tags").to_pydict()
"""


def test_a_child_table_feeds_later_tasks_and_is_repaired_from_the_raw_layer(service, shop):
    service.put(1, tags=["a"])
    module = shop(pipeline(load=['children = {"tags": "tags"}']), REPORT)
    build(module.Tags())
    service.orders[1]["tags"] = ["b"]
    assert build(module.Tags()).built == ["Get", "Load", "Tags"]

    Path("data/warehouse.duckdb").unlink()
    succeeds("verify", "--repair")
    assert held(module.Load().table("tags")) == [(1, 1, "b")]


def test_children_need_a_key(service, declare):
    service.put(1, tags=["a"])
    task = declare("primary_key = None", load=['children = {"tags": "tags"}'])
    assert "needs a primary_key" in attempt(task).error
