"""A source with a key stores only what changed, and a bare load keeps a table equal to it."""

import json
import random
import shutil
from pathlib import Path

import pytest

import etl
from tests.support.running import build

PIPELINE = """
from etl.sources.changes import Changes
from etl.sources.source import Source

class FetchThings(Source):
    primary_key = "ThingId"

    def address(self):
        return "https://user:secret@things.example/all?token=secret"

    def fetch(self):
        rows = "FROM read_json('things.json', columns = {ThingId: BIGINT, a: TEXT, b: TEXT})"
        with etl.duck.connect(self.scratch) as db:
            key = Path("key").read_text().split()
            Changes(db, self.output(), key).store(rows, {}, present=rows)

class Load(etl.LoadTask):
    def requires(self):
        return FetchThings()

    def output(self):
        return self.table("things")
"""


@pytest.fixture
def sync(shop):
    module = shop(PIPELINE)

    def run(rows, key="ThingId"):
        """The table afterwards, and the source's batches."""
        Path("key").write_text(key)
        named = [dict(zip(("ThingId", "a", "b"), row, strict=True)) for row in rows]
        Path("things.json").write_text(json.dumps(named))
        build(module.Load())
        table = etl.Warehouse.of("shop").query("SELECT * FROM things ORDER BY ALL").to_pylist()
        return [tuple(row.values()) for row in table], module.FetchThings().output()

    return run


def test_each_batch_holds_exactly_the_changes_whatever_happens_to_the_ledger(sync):
    dice, source = random.Random(1), dict.fromkeys(range(6), ("x", None))
    _, batches = sync([(key, *values) for key, values in source.items()])
    assert batches.key == "raw/shop/fetch_things"
    for turn in range(9):
        before, count = dict(source), batches.count()
        for _ in range(dice.randrange(4)):
            source[dice.randrange(9)] = dice.choice([("x", None), (None, "x"), ("", None)])
        source.pop(dice.randrange(12), None)
        if turn % 4 == 2:
            shutil.rmtree("data/state/ledgers")
        elif turn % 4 == 3:
            next(Path("data/state/ledgers").glob("*/*")).write_bytes(b"damaged")
        rows = sorted((key, *values) for key, values in source.items())
        table, batches = sync(rows)
        assert table == rows
        with etl.duck.connect() as db:
            stored = [
                key
                for batch in batches.after(count)
                for (key,) in db.sql(f"SELECT ThingId FROM '{batch.path}'").fetchall()
            ]
        assert sorted(stored) == [k for k in range(9) if before.get(k) != source.get(k)]


def test_a_changed_key_starts_the_table_again(sync):
    sync([(1, "x", "old"), (2, "x", "old")])
    rows = [(1, "x", "old"), (1, "y", "new")]
    table, batches = sync(rows, key="ThingId a")
    assert (table, batches.last().complete) == (rows, True)
    assert sync(rows[1:], key="ThingId a")[0] == rows[1:]


def test_a_row_with_no_key_is_stored_once(sync):
    rows = [(1, "x", None), (None, "y", None)]
    sync(rows)
    table, batches = sync(rows)
    assert (table, batches.count()) == (rows[:1], 1)


@pytest.mark.parametrize("is_skipped", [False, True])
def test_all_is_stored_again_after_a_batch_is_damaged_or_skipped(sync, is_skipped):
    rows = [(1, "a", "a"), (2, "b", "b")]
    sync(rows)
    rows[0] = (1, "edited", "a")
    _, batches = sync(rows)
    if is_skipped:
        # The ledger now covers the batch, and so the fetch does not read it again.
        sync(rows)
        batches[2].skip_mark.touch()
    batches[2].path.write_text("garbled")
    Path("data/warehouse.duckdb").unlink()
    assert sync(rows)[0] == rows and batches[3].complete
    assert sync(rows)[1].count() == 3
