"""What each run reads and stores."""

import contextlib
import re
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import time_machine

import etl
from tests.sources.databases.support import on
from tests.support.forking import succeeds
from tests.support.running import REPOSITORY, build, command, wait_until

THINGS = (
    "CREATE TABLE things (id int PRIMARY KEY, word varchar(20))",
    "INSERT INTO things VALUES (1, 'a'), (2, 'b'), (3, 'c')",
)
ALL = "SELECT * FROM things ORDER BY 1"


def last_batch(source):
    with etl.duck.connect() as db:
        return db.sql(f"FROM '{source.batches.last().path}' ORDER BY 1").fetchall()


def test_only_changes_are_stored(source):
    source.execute(*THINGS)
    source.sync()
    source.execute("UPDATE things SET word = word")
    assert (source.sync(), source.batches.count()) == (source.execute(ALL), 1)
    # The number of rows stays the same.
    source.execute(
        "UPDATE things SET word = NULL WHERE id = 1",
        "DELETE FROM things WHERE id = 2",
        "INSERT INTO things VALUES (4, 'd')",
    )
    assert source.sync() == [(1, None), (3, "c"), (4, "d")]
    assert last_batch(source) == [(1, None, None), (2, None, True), (4, "d", None)]
    assert source.fetched == (2 if source.kind == "postgres" else 3)


@on("postgres")
def test_deletions_are_found_in_a_key_of_text_and_number(source):
    source.execute(
        "CREATE TABLE things (word text, id int, PRIMARY KEY (word, id))",
        "INSERT INTO things VALUES ('a', 1), ('b', 1), ('c', 2)",
    )
    source.sync()
    source.execute("DELETE FROM things WHERE word = 'a'")
    assert (source.sync(), source.fetched) == ([("b", 1), ("c", 2)], 0)


def test_deletions_are_found_among_keys_with_one_remainder(source):
    keys = [-4094, -1, 1, 2, 4094, 8187]
    rows = ", ".join(f"({key}, {10 * (key == 2)})" for key in keys)
    source.execute("CREATE TABLE things (id int PRIMARY KEY, n int)")
    source.execute(f"INSERT INTO things VALUES {rows}")
    source.declare('cursor = "n"', "overlap = 0")
    source.sync()
    source.execute("DELETE FROM things WHERE id IN (-1, 4094)")
    assert (source.sync(), source.fetched) == (source.execute(ALL), 1)


@on("postgres")
def test_xmin_finds_a_late_commit_under_a_savepoint(source):
    source.execute(*THINGS)
    with contextlib.closing(source.connect()) as slow:
        slow.cursor().execute("BEGIN; SAVEPOINT s; UPDATE things SET word = 'late' WHERE id = 1")
        source.execute("UPDATE things SET word = 'early' WHERE id = 2")
        assert source.sync() == source.sync() == [(1, "a"), (2, "early"), (3, "c")]
        slow.cursor().execute("COMMIT")
    assert source.sync() == [(1, "late"), (2, "early"), (3, "c")]
    source.sync()
    assert source.fetched == 0


@on("postgres")
def test_changes_that_leave_xmin_as_it_is(source):
    source.execute(
        "CREATE TYPE mood AS ENUM ('ok')",
        "CREATE TABLE things (id int PRIMARY KEY, mood mood, n int) PARTITION BY LIST (id)",
        "CREATE TABLE old PARTITION OF things FOR VALUES IN (1)",
        "CREATE TABLE new (LIKE things)",
        "INSERT INTO old VALUES (1, 'ok', 1)",
        "INSERT INTO new VALUES (1, 'ok', 2)",
    )
    source.sync()
    for change in [
        "ALTER TYPE mood RENAME VALUE 'ok' TO 'fine'",
        "DROP TABLE old; ALTER TABLE things ATTACH PARTITION new FOR VALUES IN (1)",
        "ALTER TABLE things DROP n, ADD n int DEFAULT 3",
        "ALTER TABLE things DROP mood, ADD word text DEFAULT 'new'",
    ]:
        source.execute(change)
        assert source.sync() == source.execute(ALL), change
    assert list(source.types) == ["id", "n", "word"]


@on("postgres")
def test_a_table_that_is_refilled_while_the_run_waits_for_it_is_not_taken_for_empty(source):
    source.execute(*THINGS)
    with contextlib.closing(source.connect()) as writer:
        writer.cursor().execute("BEGIN; TRUNCATE things; INSERT INTO things VALUES (7, 'new')")

        def commit_once_waited_for():
            wait_until(lambda: source.execute("SELECT 1 FROM pg_locks WHERE NOT granted"))
            writer.cursor().execute("COMMIT")

        (thread := threading.Thread(target=commit_once_waited_for)).start()
        assert source.sync() == [(7, "new")]
        thread.join()


@on("postgres", "mariadb")
@pytest.mark.parametrize("right", ["SELECT", "SELECT (id, word)"])
def test_it_needs_only_select_and_leaves_other_columns_behind(source, right):
    user = f"reader_{source.database}"
    is_postgres = source.kind == "postgres"
    grantee = user if is_postgres else f"{user}@localhost"
    source.execute(
        *THINGS,
        "ALTER TABLE things ADD email varchar(20) DEFAULT 'personal'",
        f"CREATE USER {grantee} {'PASSWORD' if is_postgres else 'IDENTIFIED BY'} 'p@ss/w?rd'",
        f"GRANT {right} ON things TO {grantee}",
    )
    source.use(re.sub(r"//\w+@", f"//{user}:p@ss/w?rd@", source.url))
    source.declare('source_columns = ["id", "word"]')
    source.sync()
    source.execute("DELETE FROM things WHERE id = 1")
    assert source.sync() == [(2, "b"), (3, "c")]
    assert last_batch(source) == [(1, None, True)]
    assert source.fetched == (0 if is_postgres and right == "SELECT" else 2)
    kept = b"".join(path.read_bytes() for path in Path("data").rglob("*") if path.is_file())
    assert b"personal" not in kept and b"p@ss" not in kept
    # Another login is the same source.
    source.use(source.url)
    assert source.sync() == [(2, "b"), (3, "c")]


def test_a_query_with_no_key_is_stored_whole_when_it_changes(source):
    query = "SELECT word, count(*) AS n FROM things WHERE word LIKE '%' GROUP BY word -- by word"
    source.declare("source_table = None", f"source_query = {query!r}")
    source.execute(*THINGS)
    assert source.sync() == source.sync() == [("a", 1), ("b", 1), ("c", 1)]
    source.execute("UPDATE things SET word = 'a' WHERE id = 2")
    assert (source.sync(), source.batches.count()) == ([("a", 2), ("c", 1)], 2)


def test_a_cursor_reads_its_overlap_and_the_comparison_finds_the_rest(source):
    def write(key, word, time):
        source.execute(f"UPDATE things SET word = '{word}', at = '{time}' WHERE id = {key}")

    kind = {"postgres": "timestamptz", "mariadb": "datetime", "sqlite": "text"}[source.kind]
    source.execute(*THINGS, f"ALTER TABLE things ADD at {kind}")
    source.execute("INSERT INTO things (id) VALUES (4), (5)")
    source.declare('cursor = "at"')
    for key, time in enumerate(["08:00", "09:00", "12:00", "08:00"], 1):
        write(key, "old", f"2024-01-01 {time}:00")
    write(5, "old", "2999-01-01 00:00:00")
    source.sync()

    write(1, "overlap", "2024-01-01T11:50:00")
    write(2, "too late", "2024-01-01 11:00:00")
    source.execute("DELETE FROM things WHERE id = 4")
    assert [row[1] for row in source.sync()] == ["overlap", "old", "old", "old"]
    assert source.fetched == 3
    with time_machine.travel(datetime.now(UTC) + timedelta(hours=25)):
        assert [row[1] for row in source.sync()] == ["overlap", "too late", "old", "old"]


@on("sqlite")
def test_a_row_that_is_added_behind_the_cursor_is_noticed(source):
    source.execute(*THINGS)
    source.declare('cursor = "id"', "overlap = 0")
    source.sync()
    source.execute("INSERT INTO things VALUES (0, 'late')")
    assert source.sync() == source.execute(ALL)


@on("sqlite")
def test_an_emptied_source_meets_the_shrink_guard(source):
    rows = ", ".join(f"({key}, 'x')" for key in range(10))
    source.execute(THINGS[0], f"INSERT INTO things VALUES {rows}")
    before = source.sync()
    source.execute("DELETE FROM things")
    assert "10 rows would shrink to 0" in source.refusal()
    assert source.table() == before


@on("postgres")
@pytest.mark.soak
def test_through_a_pooler(source, pgbouncer_server):
    source.use(pgbouncer_server.url(source.database))
    source.execute(*THINGS)
    source.sync()
    source.execute("UPDATE things SET id = 4 WHERE id = 1")
    assert (source.sync(), source.fetched) == (source.execute(ALL), 1)


@on("postgres")
def test_the_guide(source, shop, monkeypatch):
    guide = (REPOSITORY / "docs/databases.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    module = shop("\n".join(examples))
    monkeypatch.setenv("ETL_SHOP__DATABASE", source.url)
    source.execute(
        "CREATE TABLE customers (id int PRIMARY KEY, email text, country text)",
        "CREATE TABLE orders (id int, customer_id int, total numeric(9,2), updated_at timestamp)",
        "INSERT INTO customers VALUES (1, 'one@example.com', 'CH')",
        "INSERT INTO orders VALUES (7, 1, 2.5, now())",
    )
    build(module.LoadCustomers(), module.FetchOrders())
    customers = etl.Warehouse.of("shop").query("SELECT * FROM customers")
    assert customers.to_pylist() == [{"id": 1, "country": "CH"}]
    assert module.FetchOrders().output().to_arrow()["country"].to_pylist() == ["CH"]
    assert module.FetchCustomers().probe().endswith("the key (id); changes are found by xmin")


def test_a_new_pipeline_works_and_the_doctor_tries_it():
    succeeds("new", "clients", "--from", "database")
    assert "4 columns and the key (id)" in succeeds("doctor", "clients")
    assert "3 rows loaded" in succeeds("run", "clients")
    assert "1 passed" in command("python", "-m", "pytest", "clients")
