"""Rebuilding a table, copying it, and noticing that it was emptied."""

from decimal import Decimal

import pytest

from etl import EtlError, Table
from tests.support.databases import WITH_HIVE_AND_POOLER, WITH_POOLER
from tests.support.kills import polling
from tests.warehouse.loading import held, load, rebuild


def partitions(receipts):
    return [receipt.stored["partition"]["p"] for receipt in receipts]


@WITH_HIVE_AND_POOLER
def test_a_rebuild_leaves_exactly_its_partitions_and_their_columns(table):
    for p in (1, 2, 3):
        load(table.partition(p=p), {"old": ["x"], "n": ["text"]})
    new = {1: "SELECT 1::INTEGER AS n, 'a' AS word", 4: "SELECT 0.5 AS N", 2: "SELECT 1 n LIMIT 0"}
    assert rebuild(table, new) == 2
    assert table.columns() == {"p": "BIGINT", "n": "DECIMAL(11,1)", "word": "VARCHAR"}
    assert held(table, "p, n, word") == [(1, Decimal(1), "a"), (4, Decimal("0.5"), None)]
    assert [table.partition(p=p).exists() for p in (1, 2, 3, 4)] == [True, True, False, True]
    assert (table.warehouse.lost_receipts(), table.warehouse.tables()) == ([], ["things"])
    load(table.partition(p=4), "SELECT 2 AS n")
    assert held(table, "p, n") == [(1, 1), (4, 2)]


@WITH_HIVE_AND_POOLER
def test_a_rebuild_that_fails_changes_nothing(table):
    assert rebuild(table, {1: {"n": [1]}}) == 1
    before = table.partition(p=1).receipt()
    with pytest.raises(EtlError, match="BIGINT in one partition and VARCHAR in another"):
        rebuild(table, {1: {"m": [1]}, 2: {"m": ["x"]}})
    with pytest.raises(EtlError, match="m holds NaN"):
        rebuild(table, {1: "SELECT 1 AS m", 2: "SELECT 'nan'::DOUBLE AS m"})
    assert (held(table), table.partition(p=1).receipt()) == ([(1, 1)], before)


@WITH_POOLER
def test_a_reader_sees_a_rebuild_as_one_step(table):
    rebuild(table, {p: {"old": [1]} for p in (1, 2)})
    everything = "SELECT * FROM things ORDER BY p"
    with polling(lambda: str(table.warehouse.query(everything).to_pydict())) as seen:
        rebuild(table, {p: {"new": ["a"]} for p in (1, 3)})
    assert seen and seen <= {"{'p': [1, 2], 'old': [1, 1]}", "{'p': [1, 3], 'new': ['a', 'a']}"}


@WITH_HIVE_AND_POOLER
def test_a_copy_has_the_rows_and_is_not_etls(table):
    rebuild(table, {1: {"n": [1]}, 2: {"n": [2]}})
    table.warehouse.keep_copy("things", "kept")
    load(table, {"n": [3]})
    copy = Table(table.warehouse, "kept")
    assert (held(copy), table.warehouse.receipts("kept")) == ([(1, 1), (2, 2)], {})
    with pytest.raises(EtlError, match="etl did not create"):
        load(copy, {"n": [3]})
    with pytest.raises(EtlError, match="has a table kept already"):
        table.warehouse.keep_copy("things", "kept")


@WITH_POOLER
def test_an_emptied_table_voids_the_receipts_that_promise_rows(table, outsider):
    def state():
        dropped = [receipt for _, receipt in table.warehouse.lost_receipts()]
        return [p for p in (1, 2, 3, 4) if table.partition(p=p).exists()], partitions(dropped)

    rebuild(table, {1: {"n": [1]}, 2: {"n": [2]}, 3: "SELECT 1 AS n LIMIT 0", 4: {"n": [4]}})
    outsider("TRUNCATE things")
    assert state() == ([3], [1, 2, 4])
    load(table.partition(p=1), {"n": [1]})
    assert state() == ([1, 3], [2, 4])
    assert partitions(table.warehouse.last_receipts("things")) == [1, 3]
    table.warehouse.remove_lost_receipt("things", {"p": 4})
    load(table.partition(p=2), {"n": [2]})
    assert state() == ([1, 2, 3], [])


@WITH_HIVE_AND_POOLER
def test_a_voided_receipt_is_still_the_last_one(table):
    assert table.warehouse.last_receipts("things") == []
    rebuild(table, {1: {"n": [1]}, 2: {"n": [2]}})
    before = table.warehouse.last_receipts("things")
    table.partition(p=1).discard()
    load(table.partition(p=3), {"n": [3]})
    assert table.warehouse.last_receipts("things")[:2] == before
    assert (table.partition(p=1).exists(), table.warehouse.lost_receipts()) == (False, [])
