"""The table equals a source that changes at random between and during runs that meet faults."""

import contextlib
import itertools
import multiprocessing
import random
import time

import pytest

from tests.support.forking import forked
from tests.support.relay import Relay

# Transfers between these rows keep their sum at zero, so a read of two moments would show.
ACCOUNTS = range(-6, 0)
WRITERS = 3


class Writer:
    """Its transactions last for several runs. It has keys of its own, and so waits for no other."""

    def __init__(self, source, number, dice, clock):
        self._source, self._dice, self._clock = source, dice, clock
        self._keys, self._connection = range(number, 30, WRITERS), None

    def step(self):
        if not self._connection:
            self._connection = self._source.connect()
            if self._source.kind == "mariadb":
                self._run("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            self._run("BEGIN")
        dice, key = self._dice, self._dice.choice(self._keys)
        word = dice.choice(["'a'", "'A'", "''", "NULL"])
        self._run("SAVEPOINT step")
        if (kind := dice.random()) < 0.4:
            self._run(f"UPDATE things SET word = {word}, at = {next(self._clock)} WHERE id = {key}")
        else:
            self._run(f"DELETE FROM things WHERE id = {key}")
        if kind > 0.6:
            self._run(f"INSERT INTO things VALUES ({key}, {word}, 0, {next(self._clock)})")
        if dice.random() < 0.1:
            self._run("ROLLBACK TO step")
        if dice.random() < 0.15:
            self.end(dice.choice(["COMMIT", "COMMIT", "COMMIT", "ROLLBACK"]))

    def end(self, statement="COMMIT"):
        if self._connection:
            self._run(statement)
            self._connection.close()
            self._connection = None

    def _run(self, sql):
        self._connection.cursor().execute(sql)


@contextlib.contextmanager
def transfers(source, seed):
    """Another process commits all the while."""

    def write():
        dice, cursor = random.Random(seed), source.connect().cursor()
        while not has_ended.is_set():
            cursor.execute("BEGIN")
            for key, amount in zip(dice.sample(ACCOUNTS, 2), (5, -5), strict=True):
                cursor.execute(f"UPDATE things SET amount = amount + {amount} WHERE id = {key}")
                time.sleep(0.002)
            cursor.execute("COMMIT")

    context = multiprocessing.get_context("fork")
    has_ended, process = context.Event(), context.Process(target=write)
    process.start()
    try:
        yield
    finally:
        has_ended.set()
        process.join()
    assert process.exitcode == 0


def cases():
    """Each source, method and warehouse runs once outside `make soak`."""
    usual = [
        ("postgres", "exact", "duckdb", 0),
        ("mariadb", "cursor", "postgresql", 0),
        ("sqlite", "exact", "mariadb", 0),
    ]
    kinds, warehouses = ["postgres", "mariadb", "sqlite"], ["duckdb", "postgresql", "mariadb"]
    for case in itertools.product(kinds, ["exact", "cursor"], warehouses, range(2)):
        yield pytest.param(*case, marks=() if case in usual else pytest.mark.soak)


@pytest.mark.parametrize(
    ("source", "method", "warehouse_url", "seed"),
    list(cases()),
    indirect=["source", "warehouse_url"],
)
def test_the_table_equals_the_source(source, method, warehouse_url, seed):
    dice, clock = random.Random(f"{source.kind} {method} {seed}"), itertools.count(1)
    is_sqlite = source.kind == "sqlite"
    # The accounts have no time, so a cursor reads them in each run.
    rows = [
        *(f"({key}, 'x', 0, NULL)" for key in ACCOUNTS),
        *(f"({k}, 'x', 0, 0)" for k in range(20)),
    ]
    source.execute(
        *["PRAGMA journal_mode = WAL"] * is_sqlite,
        "CREATE TABLE things (id int PRIMARY KEY, word varchar(9), amount int, at int)",
        f"INSERT INTO things VALUES {', '.join(rows)}",
    )
    # The overlap is too short for the long transactions, which only a comparison then finds.
    cursor = ['cursor = "at"', "overlap = 2"] * (method == "cursor")
    writers = [Writer(source, number, dice, clock) for number in range(1 if is_sqlite else WRITERS)]
    faults = ["none", "kill", "kill", "kill" if is_sqlite else "cut"] * (1 + 2 * seed)
    outcomes = set()

    def write():
        for _ in range(dice.randrange(4, 12)):
            dice.choice(writers).step()

    with contextlib.ExitStack() as stack:
        if not is_sqlite:
            relay = stack.enter_context(Relay(source.server.port))
            source.use(source.url.replace(str(source.server.port), str(relay.port)))
        for turn, fault in enumerate(dice.sample(faults, len(faults))):
            write()
            if is_sqlite:
                # It has one writer at a time.
                writers[0].end()
            if fault == "cut":
                relay.limit = relay.sent + dice.randrange(200, 1500)
            source.declare(*cursor)
            with transfers(source, turn):
                kill_at = dice.randrange(8, 45) if fault == "kill" else None
                code, output = forked("run", "shop:LoadThings", kill_at=kill_at)
            assert code in {"none": [0], "kill": [0, -9], "cut": [1]}[fault], output
            assert "Traceback" not in output
            outcomes.add(code)
            if code == 0:
                assert sum(row[2] for row in source.table()) == 0
            if fault == "cut":
                relay.limit = float("inf")

            write()
            source.declare(*cursor, "compare_every = timedelta(0)")
            assert source.sync() == source.execute("SELECT * FROM things ORDER BY id")
        for writer in writers:
            writer.end()
        assert source.sync() == source.execute("SELECT * FROM things ORDER BY id")
    assert outcomes >= {0, -9}
