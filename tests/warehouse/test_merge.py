"""Appends and merges, alike on every warehouse that has them."""

import pytest

from etl import EtlError, Rows
from etl.core import duck
from etl.warehouse.portable import portable
from tests.support.databases import WITH_POOLER
from tests.warehouse.loading import held, load
from tests.warehouse.test_contract import VALUES, numbers

pytestmark = WITH_POOLER


def test_an_append_adds_and_counts(table):
    load(table, numbers(2), "append")
    load(table, numbers(2), "append")
    assert table.receipt().stored["rows"] == table.count() == 4
    table.discard()
    load(table, numbers(1), "append")
    assert table.receipt().stored["rows"] == table.count() == 5


def test_a_merge_deletes_updates_and_inserts(table):
    load(table, {"id": ["a", "A", "a ", "b"], "n": [1, 2, 3, 4]}, key=["id"])
    gone = Rows("SELECT unnest(['b', 'c', 'unknown', NULL]) AS id")
    load(table, {"id": ["a", "c"], "n": [5, 6]}, "merge", key=["id"], deletions=gone)
    assert held(table) == [("A", 2), ("a ", 3), ("a", 5), ("c", 6)]
    assert table.receipt().stored["rows"] == 4


def test_a_merge_keeps_to_its_partition_and_tells_long_keys_apart(table):
    keys = ["k" * 1900 + end for end in "12"]
    for p in ("x", "y"):
        load(table.partition(p=p), {"a": keys, "b": [0, 0], "n": [1, 2]}, "merge", key=["a", "b"])
    load(table.partition(p="y"), {"a": keys[:1], "b": [0], "n": [3]}, "merge", key=["b", "a"])
    assert held(table, "p, n") == [("x", 1), ("x", 2), ("y", 2), ("y", 3)]


def test_a_key_must_be_one(table):
    for mode in ("replace", "merge"):
        for ids, message in [
            (["a", "b", "b"], r"\(id\) repeats in the new rows, at \(b\)"),
            (["a", None], r"\(id\) is NULL"),
            (["é" * 1001], "longer than 2000 bytes"),
        ]:
            with pytest.raises(EtlError, match=message):
                load(table, {"id": ids}, mode, key=["id"])
        with pytest.raises(EtlError, match="no column id in the rows"):
            load(table, {"other": [1]}, mode, key=["id"])
    assert table.warehouse.tables() == []


def test_matching_copies_rows_in_their_own_types(table, tmp_path):
    load(table.partition(p=1), {"id": ["a", "A", "b"], **VALUES}, key=["id"])
    load(table.partition(p=2), {"id": ["a", "A", "b"], **VALUES}, key=["id"])

    def matching(keys):
        rows = table.warehouse.matching("things", Rows(keys), tmp_path, {"p": 1})
        with duck.connect() as engine:
            assert portable(rows, engine).columns == table.columns()
            return engine.execute(rows.sql).fetchall()

    first = tuple(values[0].as_py() for values in VALUES.values())
    assert matching("SELECT unnest(['a', 'a', 'z', NULL]) AS id") == [(1, "a", *first)]
    assert matching("SELECT 'z' AS id") == []
