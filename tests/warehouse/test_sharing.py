"""Loads beside other people's transactions, and behind a connection pooler."""

import contextlib
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from etl import EtlError, Table, Warehouse
from etl.warehouse import lock_wait, server_session
from tests.support.databases import PgBouncer, Postgres
from tests.support.running import wait_until
from tests.warehouse.loading import held, load, rebuild
from tests.warehouse.test_servers import database, things

ONE, TWO = "SELECT 1 AS n", "SELECT range::INTEGER AS n FROM range(2)"


@pytest.fixture(params=["postgres", "mariadb"])
def server(request):
    return request.getfixturevalue(f"{request.param}_server")


@contextlib.contextmanager
def transaction(server, url, *statements):
    """Another user's, left open. Gives its cursor, and the words by which etl should name it."""
    is_postgres = isinstance(server, Postgres)
    with contextlib.closing(server.connect(database(url))) as connection:
        cursor = connection.cursor()
        cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ" if is_postgres else "BEGIN")
        for statement in statements:
            cursor.execute(statement)
        cursor.execute("SELECT pg_backend_pid()" if is_postgres else "SELECT connection_id()")
        yield cursor, f"{'process' if is_postgres else 'connection'} {cursor.fetchone()[0]} ("


def test_readers_do_not_queue_behind_a_load_that_waits_for_an_idle_one(server, caplog, monkeypatch):
    monkeypatch.setattr(server_session, "PAUSE_SECONDS", 0.1)
    load(table := things(url := server.new_database()), ONE)
    with caplog.at_level(logging.INFO, "luigi-interface.etl"), ThreadPoolExecutor(1) as pool:
        with transaction(server, url, "SELECT * FROM things") as (_, name):
            load(table, TWO)
            waiting = pool.submit(load, table, "SELECT 'a' AS other")
            wait_until(lambda: name in caplog.text)
            assert things(f"{url}?timeout=20").count() == 2
        assert (waiting.result(), held(table)) == (1, [("a",)])


@pytest.mark.parametrize(
    ("statement", "rows"),
    [("SELECT * FROM things", "SELECT 1 AS n, 2 AS more"), ("UPDATE things SET n = 5", TWO)],
    ids=["table", "row"],
)
def test_a_load_gives_up_and_names_whom_it_waited_for(server, monkeypatch, statement, rows):
    monkeypatch.setattr(lock_wait, "NOTICE_SECONDS", 0.2)
    load(table := things(url := server.new_database()), ONE)
    before = table.receipt()
    with transaction(server, url, statement) as (_, name), pytest.raises(EtlError) as caught:
        load(things(f"{url}?lock_timeout=1"), rows)
    assert name in str(caught.value) and "?lock_timeout=" in str(caught.value)
    assert (held(table), table.receipt()) == ([(1,)], before)


def test_a_locked_table_holds_up_no_other(server):
    load(things(url := server.new_database()), ONE)
    other = Table(Warehouse.at(f"{url}?timeout=20"), "other")
    lock = "LOCK TABLE things" + ("" if isinstance(server, Postgres) else " WRITE")
    with transaction(server, url, lock):
        load(other, ONE)
        assert len(other.warehouse.receipts()) == 2


def test_mysql_loads_beside_a_leftover_that_cannot_be_dropped(mariadb_server, mariadb_url):
    for statement in (
        "CREATE TABLE _etl_old_other (id INT PRIMARY KEY)",
        "CREATE TABLE notes (id INT, FOREIGN KEY (id) REFERENCES _etl_old_other (id))",
    ):
        mariadb_server.execute(statement, database(mariadb_url))
    assert load(things(mariadb_url), ONE) == 1


@pytest.mark.parametrize("has_index", [False, True])
def test_an_older_snapshot_never_sees_an_empty_table(server, has_index):
    table = things(url := server.new_database())
    rebuild(table, {1: ONE})
    if has_index:
        server.execute("CREATE INDEX by_n ON things (n)", database(url))
    for rows in (TWO, "SELECT 1 AS n, 2 AS more", "SELECT 1::BIGINT AS n"):
        with transaction(server, url, "SELECT * FROM _etl_loads") as (cursor, _):
            rebuild(table, {1: rows})
            if "BIGINT" in rows and not isinstance(server, Postgres):
                with pytest.raises(Exception, match="please retry transaction"):
                    cursor.execute("SELECT count(*) FROM things")
            else:
                cursor.execute("SELECT count(*) FROM things")
                assert cursor.fetchone()[0] in (1, 2)


def test_a_policy_that_would_hide_rows_from_a_load_stops_it(postgres_server, postgres_url):
    name = database(postgres_url)
    postgres_server.execute(f"CREATE ROLE {name} LOGIN PASSWORD 'word'")
    postgres_server.execute(f"ALTER DATABASE {name} OWNER TO {name}")
    load(table := things(postgres_url.replace("test@", f"{name}:word@")), ONE)
    postgres_server.execute("ALTER TABLE things ENABLE ROW LEVEL SECURITY", name)
    load(table, TWO)
    table.warehouse.keep_copy("things", "kept")
    protected = "SELECT relname FROM pg_class WHERE relrowsecurity ORDER BY 1"
    assert postgres_server.execute(protected, name) == [("kept",), ("things",)]
    postgres_server.execute("ALTER TABLE things FORCE ROW LEVEL SECURITY", name)
    with pytest.raises(EtlError, match="BYPASSRLS"):
        load(table, ONE)
    assert table.exists() and things(postgres_url).count() == 2


def test_all_works_through_a_pooler_and_leaves_no_state(postgres_server, tmp_path):
    state = """
        SELECT pg_backend_pid(), (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'
            AND pid = pg_backend_pid()), (SELECT count(*) FROM pg_class WHERE relpersistence = 't'),
            (SELECT count(*) FROM pg_cursors), array_agg(name || setting ORDER BY name)
        FROM pg_settings WHERE name <> 'application_name'
    """
    # With one connection to the server, whatever is left on it shows.
    with PgBouncer(postgres_server, pool_size=1) as pooler:
        table = things((url := pooler.new_database()) + "?timeout=60")
        before = pooler.execute(state, database(url))

        def fill(p):
            for mode in ("replace", "merge", "merge"):
                load(table.partition(p=p), f"SELECT 1 AS n, 1 AS c{p}", mode, key=["n"])

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(fill, range(3)))
        table.partition(p=1).wait_for_writes()
        table.partition(p=1).discard()
        assert (len(table.warehouse.receipts()), table.count()) == (2, 3)
        rebuild(table, {1: TWO})
        assert held(table) == [(1, 0), (1, 1)]
        assert pooler.execute(state, database(url)) == before
