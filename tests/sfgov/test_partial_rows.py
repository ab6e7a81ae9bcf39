"""Batches in any grouping give the table that a plain reading of the rule gives."""

from datetime import datetime

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etl import duck
from etl.sfgov.columns import Column, OptionalColumns, Schema
from etl.sfgov.partial_rows import combined
from etl.sfgov.state import State
from etl.warehouse.loads import versions

VERSIONS = st.sampled_from([None, datetime(1960, 1, 1), datetime(2020, 1, 1), datetime(2021, 1, 1)])
KEYS, VALUES = st.integers(1, 2), st.none() | st.integers(0, 99)
BATCHES = st.fixed_dictionaries(
    {
        "has": st.sets(st.sampled_from("bc")),
        "rows": st.lists(
            st.fixed_dictionaries({"k": KEYS, "v": VERSIONS, **dict.fromkeys("abc", VALUES)}),
            max_size=3,
        ),
        "deletes": st.sets(KEYS, max_size=1),
        "is_loaded_now": st.booleans(),
    }
)
PLAN = Schema(
    columns={name: Column(name, "") for name in "kvabc"},
    key=["k"],
    updated="v",
    window=None,
    places=[],
    optional_groups=[OptionalColumns([name], f"_{name}_as_of") for name in "bc"],
    served=[],
)


@pytest.fixture(scope="module")
def db():
    with duckdb.connect() as connection:
        yield connection


def by_the_rule(batches):
    history = {}
    for batch in batches:
        for row in batch["rows"]:
            history.setdefault(row["k"], []).append((row, {"k", "v", "a", *batch["has"]}))
        for key in batch["deletes"]:
            history.pop(key, None)
    table = []
    for _, rows in sorted(history.items()):
        newest = {}
        for row, has in sorted(rows, key=lambda each: each[0]["v"] or datetime.min):
            newest |= {column: row[column] for column in has}
        table.append(tuple(newest.get(column) for column in "kvabc"))
    return table


def apply(db, pending, *, continues):
    db.execute("""
        CREATE OR REPLACE TABLE new (
            k INT, v TIMESTAMP, a INT, b INT, c INT, _arrival INT, _row INT
        );
        CREATE OR REPLACE TABLE gone (k INT, _arrival INT)""")
    for number, batch in pending.items():
        for place, row in enumerate(batch["rows"], 1):
            values = [row[c] if c in {"k", "v", "a", *batch["has"]} else None for c in "kvabc"]
            row_sql = ", ".join(map(duck.literal, [*values, number, place]))
            db.execute(f"INSERT INTO new VALUES ({row_sql})")
        for key in batch["deletes"]:
            db.execute(f"INSERT INTO gone VALUES ({key}, {number})")
    new = "SELECT *, v AS _b_as_of, v AS _c_as_of, _arrival::TEXT AS _file, rowid AS _n FROM new"
    held = "FROM t SEMI JOIN new USING (k)" if continues else None
    deletions = "SELECT *, 99 AS _row, true AS _is_deletion FROM gone"
    ends = versions.deletions(new, held, deletions, [], ["k"])
    live = versions.not_deleted(new, held, ends, ["k"], "v")
    states = {str(n): State(imported="file", fields=[*b["has"]]) for n, b in pending.items()}
    rows = combined(versions.with_values(live, new, held, ["k"]), PLAN, states)
    rows = f"SELECT k, v, a, b, c, _b_as_of, _c_as_of FROM ({rows})"
    if continues:
        rows += " UNION ALL FROM t WHERE k NOT IN (SELECT k FROM new UNION SELECT k FROM gone)"
    db.execute(f"CREATE OR REPLACE TABLE t AS {rows}")


@settings(max_examples=40)
@given(batches=st.lists(BATCHES, min_size=2, max_size=5))
def test_any_grouping_follows_the_rule(db, batches):
    pending, continues = {}, False
    for number, batch in enumerate(batches, 1):
        pending[number] = batch
        if batch["is_loaded_now"] or number == len(batches):
            apply(db, pending, continues=continues)
            pending, continues = {}, True
    in_steps = db.execute("FROM t ORDER BY k").fetchall()
    apply(db, dict(enumerate(batches, 1)), continues=False)
    assert in_steps == db.execute("FROM t ORDER BY k").fetchall()
    assert [row[:5] for row in in_steps] == by_the_rule(batches)
