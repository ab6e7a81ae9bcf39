"""`keep_history`: a row for each version, as a function of the raw batches."""

import contextlib
import json
import os
import random
import re
import sqlite3
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path

import pytest

from etl import EtlError, log, testing
from etl.demo import Response, Server
from etl.operate import prune
from tests.support.running import REPOSITORY, attempt, build
from tests.warehouse.loading import held, tuples
from tests.warehouse.test_declared import PIPELINE, amounts, deliver

TICK = timedelta(microseconds=1)


@pytest.fixture
def declare(shop):
    def write(*lines):
        lines = ['primary_key = "id"', "keep_history = True", *lines]
        return shop(PIPELINE + "".join(f"    {line}\n" for line in lines)).Load()

    return write


def versions(task, columns="id, amount"):
    query = f"SELECT {columns}, valid_from, valid_to FROM {task.output().name}"
    return tuples(task.output().warehouse.query(f"{query} ORDER BY id, valid_from"))


def received(task):
    return [batch.added_at.replace(tzinfo=None) for batch in task.input().after()]


def day(number):
    return datetime(2026, 1, number)


def test_a_change_closes_a_row_and_a_key_that_comes_back_opens_one(declare):
    task = declare()
    for rows in [
        amounts((1, 10), (2, 20)),
        amounts((1, 11), (2, 20)),
        [{"id": 2, "_deleted": True}, {"id": 3, "_deleted": True}],
        amounts((2, 20)),
    ]:
        deliver(rows)
        build(task)
    first, second, third, fourth = received(task)
    assert versions(task) == [
        (1, 10, first, second),
        (1, 11, second, None),
        (2, 20, first, third),
        (2, 20, fourth, None),
    ]


def test_times_come_from_newest_by_and_a_late_version_goes_into_the_past(declare):
    task = declare('columns = {"id": "BIGINT", "seen": "DATE"}', 'newest_by = "seen"')
    for rows in [
        [{"id": 1, "amount": "c", "seen": "2026-01-05"}],
        [{"id": 1, "amount": "a", "seen": "2026-01-01"}],
        [{"id": 1, "amount": "d", "seen": "2026-01-05"}],
        [{"id": 1, "seen": "2026-01-09", "_deleted": True}],
    ]:
        deliver(rows)
        build(task)
    assert versions(task) == [
        (1, "a", day(1), day(5)),
        (1, "c", day(5), day(5) + TICK),
        (1, "d", day(5) + TICK, day(9)),
    ]


def random_row(dice):
    row = {"id": dice.randrange(5), "shop": dice.choice("aA")}
    # Few times and amounts, so that ties, late versions and repeats are common.
    row["seen"] = dice.choice([None, *range(1, 7)])
    if dice.random() < 0.15:
        return row | {"_deleted": True}
    return row | {"amount": dice.choice([1, 1, 1, 2, 2, 3, None, -1])}


def expected(batches, times, order):
    """Follows each key by itself. `order` is the type of `newest_by`, if there is one."""
    rows = []
    for key in {(row["id"], row["shop"]) for batch, _ in batches for row in batch}:
        events = []
        for (batch, is_complete), at in zip(batches, times, strict=True):
            own = [row for row in batch if (row["id"], row["shop"]) == key]
            own = own or [{"_deleted": True, "seen": None}] * is_complete
            events += [row | {"at": at} for row in own if row.get("amount") != -1]
        timeline = []
        for moment, values in in_order(events, order):
            if values != (timeline[-1][1] if timeline else None):
                timeline.append(
                    (max(moment, timeline[-1][0] + TICK) if timeline else moment, values)
                )
        periods = pairwise([*timeline, (None, None)])
        rows += [(*key, values[0], start, end) for (start, values), (end, _) in periods if values]
    return sorted(rows, key=repr)


def in_order(events, order):
    """Each event's time and values, which are None for a deletion."""
    life, last_edit = [], 0

    def rank(row):
        return (row["seen"] or 0) if order else 0

    def own_time(row):
        return day(row["seen"]) if order == "DATE" and rank(row) > last_edit else None

    for row in [*events, None]:
        if row and not row.get("_deleted"):
            is_late = any(rank(row) < rank(other) and other["at"] < row["at"] for other in life)
            life += [row] if own_time(row) or not is_late else []
            continue
        for version in sorted(life, key=rank):
            yield own_time(version) or version["at"], (version["amount"], version["seen"])
        life, last_edit = [], max([last_edit, *map(rank, life)])
        if row:
            yield own_time(row) or row["at"], None


QUICK = [("duckdb", 0), ("postgresql", 1), ("mariadb", 2)]
LONG = [
    pytest.param(kind, seed, marks=pytest.mark.soak)
    for kind in ("duckdb", "postgresql", "mariadb")
    for seed in range(10, 22)
]


@pytest.mark.parametrize(("warehouse_url", "seed"), QUICK + LONG, indirect=["warehouse_url"])
def test_any_split_gives_the_history_of_a_rebuild_and_of_a_model(
    declare, warehouse_url, monkeypatch, seed
):
    dice, order = random.Random(seed), ["DATE", "INTEGER", None][seed % 3]
    task = declare(
        'columns = {"id": "BIGINT", "shop": "VARCHAR", "amount": etl.Column("INT", required=False),'
        f' "seen": etl.Column("{order or "INTEGER"}", required=False)}}',
        'primary_key = ("id", "shop")',
        f"newest_by = {order and 'seen'!r}",
        'checks = [etl.between("amount", 0).quarantine(), etl.quarantined_at_most(1),'
        ' etl.shrinks_at_most(1), etl.satisfies("amount <> 2", "twos").warn()]',
    )

    def spelled(row):
        return row | {"seen": f"2026-01-0{row['seen']}"} if order == "DATE" and row["seen"] else row

    def state():
        results = {check["check"]: check["failed"] for check in task.output().facts["checks"]}
        table = held(task.output(), "id, shop, amount, valid_from, valid_to")
        return table, results["twos"], task.output().digest, task.quarantine.to_arrow()

    batches = []
    for turn in range(10):
        rows = [random_row(dice) for _ in range(dice.choice([0, 2, 6, 12, 25]))]
        batches.append((rows, dice.random() < 0.2))
        deliver(list(map(spelled, rows)), complete=batches[-1][1])
        if dice.random() < 0.5 or turn == 9:
            build(task)
            table, twos, *_ = state()
            assert table == expected(batches, received(task), order)
            assert twos == sum(row[2] == 2 and not row[-1] for row in table)
    merged = state()
    monkeypatch.setenv("ETL_FORCE", "Load")
    build(task)
    assert state() == merged


def test_a_run_writes_only_the_versions_that_open_or_close(declare):
    task = declare()
    deliver(amounts(*((key, 0) for key in range(500))))
    deliver(amounts((1, 1), (1, 2), (2, 1)))
    build(task)
    for batch in task.input().after():
        batch.path.write_text("not read again")
    deliver(amounts((1, 3), (2, 1)))
    build(task)
    assert (task.facts["rows_loaded"], task.output().count()) == (2, 504)


@pytest.mark.parametrize(
    "warehouse_url",
    ["duckdb", *(pytest.param(kind, marks=pytest.mark.soak) for kind in ("postgresql", "mariadb"))],
    indirect=True,
)
def test_it_can_be_turned_on_for_the_past_and_off_again(declare, warehouse_url, monkeypatch):
    deliver(amounts(*((key, 0) for key in range(3))))
    deliver(amounts(*((key, 1) for key in range(3))))
    checks = "checks = [etl.shrinks_at_most(0)]"
    build(task := declare(checks, "keep_history = False"))
    present = held(task.output())
    for name in ("HISTORY", "STAGED", "SUPERSEDED"):
        monkeypatch.setenv(f"ETL_PRUNE__{name}_DAYS", "0")
    for candidate in prune.candidates():
        candidate.remove()
    build(task := declare(checks))
    first, second = received(task)
    assert versions(task)[:2] == [(0, 0, first, second), (0, 1, second, None)]
    build(task := declare(checks, "keep_history = False"))
    assert held(task.output()) == present == [(0, 1), (1, 1), (2, 1)]


def test_checks_are_about_the_current_rows(declare):
    task = declare(
        'checks = [etl.unique("id"), etl.unique("amount"), etl.between("amount", 0),'
        " etl.row_count(2, 2)]"
    )
    for rows in [amounts((1, 1), (2, 2)), amounts((1, 3)), amounts((2, 1))]:
        deliver(rows)
        build(task)
    for amount, check in [(3, "unique(amount)"), (-1, "between(amount")]:
        deliver(amounts((2, amount)))
        assert check in attempt(task).error
        assert task.output().count() == 4
    deliver(amounts((2, 4)))
    build(task)
    assert [row[1] for row in versions(task)] == [1, 3, 2, 1, 3, -1, 4]


def test_a_quarantined_version_leaves_no_row(declare):
    task = declare(
        'columns = {"id": "BIGINT", "amount": "INTEGER", "note": "VARCHAR"}',
        'checks = [etl.unique("amount").quarantine(), etl.quarantined_at_most(1)]',
    )
    for key, amount, note in [(1, 1, ""), (2, 2, ""), (1, "many", ""), (1, 3, "\0"), (2, 1, "")]:
        deliver([{"id": key, "amount": amount, "note": note}])
        if key == 2:
            build(task)
    times = received(task)
    assert versions(task) == [(1, 1, times[0], None), (2, 2, times[1], times[4])]
    assert task.quarantine.to_arrow().num_rows == 3


def test_the_shrink_guard_counts_the_current_rows(declare, monkeypatch):
    task = declare()
    deliver(amounts(*((key, 0) for key in range(200))), complete=True)
    deliver(amounts(*((key, 1) for key in range(200))), complete=True)
    build(task)
    deliver(amounts((1, 1)), complete=True)
    assert "its 200 rows would shrink to 1" in attempt(task).error
    monkeypatch.setenv("ETL_ALLOW_SHRINK", "Load")
    build(task)
    assert [row[:2] for row in versions(task) if not row[-1]] == [(1, 1)]
    assert task.output().count() == 400


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("primary_key = None", "needs a primary_key"),
        ("def build(self): pass", "can have no build()"),
        ("def combine_versions(self, versions, batches): pass", "no combine_versions()"),
        ("def reads(self): return self.staged('a.csv')", "holds only the present"),
        ("", 'etl.Column("VARCHAR", aliases=["valid_to"])'),
    ],
)
def test_what_cannot_keep_history_is_refused(declare, line, message):
    deliver([{"id": 1, "amount": 1, "valid_to": "May"}])
    assert message in attempt(declare(line)).error


def test_the_example_follows_a_database_past_a_new_column(shop):
    [code, *_] = re.findall(
        r"```python\n(.*?)```", (REPOSITORY / "docs/history.md").read_text(), re.S
    )
    fetch = """
        class FetchCustomers(etl.DatabaseFetch):
            source_table = "customers"
            def address(self): return "sqlite:///crm.db"
        """
    task = shop(fetch, code).LoadCustomers()
    for statements in [
        "CREATE TABLE customers (id INTEGER PRIMARY KEY, country TEXT);"
        "INSERT INTO customers VALUES (1, 'CH'), (2, 'PT'), (3, 'KE')",
        "UPDATE customers SET country = 'FR' WHERE id = 1",
        "ALTER TABLE customers ADD tier INTEGER; UPDATE customers SET tier = 1 WHERE id = 2;"
        "DELETE FROM customers WHERE id = 3",
    ]:
        with contextlib.closing(sqlite3.connect("crm.db")) as source:
            source.executescript(statements)
        build(task)
    first, second, third = received(task)
    history = [
        (1, "CH", None, first, second),
        (1, "FR", None, second, None),
        (2, "PT", None, first, third),
        (2, "PT", 1, third, None),
        (3, "KE", None, first, third),
    ]
    assert versions(task, "id, country, tier") == history
    declared = code.replace(
        "    keep_history", '    columns = {"tier": "INTEGER"}\n    keep_history'
    )
    build(task := shop(fetch, declared).LoadCustomers())
    assert versions(task, "id, country, tier") == history

    with contextlib.closing(sqlite3.connect("crm.db")) as source:
        source.executescript("""
            DROP TABLE customers;
            CREATE TABLE customers (id INTEGER, country TEXT PRIMARY KEY, tier INTEGER);
            INSERT INTO customers VALUES (1, 'CH', 1)""")
    build(task)
    assert versions(task, "id, country") == [(1, "CH", received(task)[-1], None)]


def test_a_number_that_becomes_a_time_has_to_be_declared(shop):
    module = shop("""
        class Get(etl.DatabaseFetch): pass

        class Load(etl.LoadTask):
            keep_history = True
            def requires(self): return Get()
            def output(self): return self.table("events").partition(shop="a")

        class AsText(Load):
            columns = {"at": "VARCHAR"}
        """)
    rows = [[{"id": 1, "at": at}] for at in (7, day(1))]
    given = testing.batches(*rows, key="id", complete=True)
    with pytest.raises(EtlError, match="BIGINT in some batches and TIMESTAMP in others"):
        testing.run(module.Load, given)
    assert testing.run(module.AsText, given).values("at") == ["7", "2026-01-01 00:00:00"]


def test_child_tables_follow_the_current_parents(shop):
    with Server(lambda _: Response.json(json.loads(Path("reply").read_text()))) as server:
        task = shop(f"""
            class Get(etl.ApiFetch):
                primary_key = "id"
                def address(self): return "{server.url}"

            class Load(etl.LoadTask):
                keep_history = True
                children = {{"items": "items"}}
                def requires(self): return Get()
                def output(self): return self.table("orders")
            """).Load()
        for amount, items in [(1, ["a", "b"]), (1, ["c"]), (2, ["c", "d"])]:
            Path("reply").write_text(json.dumps([{"id": 7, "amount": amount, "items": items}]))
            build(task)
            assert held(task.table("items"), "value") == [(item,) for item in items]
    first, _, third = received(task)
    assert versions(task) == [(7, 1, first, third), (7, 2, third, None)]


def test_a_folders_files_are_versions_and_a_correction_corrects_the_past(shop, monkeypatch):
    warnings = []
    monkeypatch.setattr(log, "warning", lambda text, *values: warnings.append(text % values))
    task = shop("""
        class Get(etl.FolderFetch):
            identical_files = "load"
            def address(self): return "inbox"

        class Load(etl.LoadTask):
            columns = {"id": "BIGINT", "amount": "INTEGER"}
            primary_key = "id"
            keep_history = True
            def requires(self): return Get()
            def output(self): return self.table("stock")
        """).Load()
    Path("inbox").mkdir()
    for name, amount in [("mon", 1), ("tue", 1), ("wed", 2), ("mon", 3)]:
        Path("inbox", name).write_text(f"id,amount\n1,{amount}\n")
        os.utime(Path("inbox", name), (0, 0))
        build(task)
        if name == "wed":
            assert [row[:2] for row in versions(task, "source_file, amount")] == [
                ("mon", 1),
                ("wed", 2),
            ]
    assert [text.split()[0] for text in warnings if "corrects the past" in text] == ["mon"]
    monday, tuesday, wednesday, _ = received(task)
    assert versions(task) == [
        (1, 3, monday, tuesday),
        (1, 1, tuesday, wednesday),
        (1, 2, wednesday, None),
    ]
