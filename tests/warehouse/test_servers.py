"""PostgreSQL and MariaDB when things go wrong, and what is particular to each."""

import contextlib
import os
import subprocess
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from etl import EtlError, Table, Warehouse
from etl.sources.databases import mysql_connection
from etl.warehouse.mysql.session import MySQLSession
from etl.warehouse.postgres.session import PostgresSession
from tests.support.databases import MariaDB, Postgres
from tests.support.running import free_port, program
from tests.warehouse.loading import held, load, rebuild
from tests.warehouse.test_contract import TEXTS, VALUES

ONE, MANY = "SELECT 1::BIGINT AS n", "SELECT range AS n FROM range(20000)"


@pytest.fixture(params=["postgres", "mariadb"])
def server(request):
    return request.getfixturevalue(f"{request.param}_server")


def things(url):
    return Table(Warehouse.at(url), "things")


def database(url):
    return url.rpartition("/")[2]


def after_first_insert(monkeypatch, action):
    """Act in the middle of a load, when its rows are written and not yet committed."""
    pending = [action]
    for session in (PostgresSession, MySQLSession):

        def fill(self, *arguments, real=session.fill):
            written = real(self, *arguments)
            if pending:
                pending.pop()()
            return written

        monkeypatch.setattr(session, "fill", fill)


def test_a_server_that_is_down_or_lacks_the_database_is_named(server):
    down = server.url("etl").replace(str(server.port), str(free_port()))
    with pytest.raises(EtlError, match=r"127\.0\.0\.1.*Check that the server is running"):
        things(down).exists()
    with pytest.raises(EtlError, match=r"elsewhere.*Create it"):
        things(server.url("elsewhere")).exists()


def test_an_odd_password_works_and_a_wrong_one_never_shows(server):
    password = "p@ss/w:rd?# é"
    name = database(server.new_database())
    if isinstance(server, Postgres):
        server.execute(f"CREATE ROLE ada LOGIN PASSWORD '{password}'")
        server.execute(f"ALTER DATABASE {name} OWNER TO ada")
    else:
        server.execute(f"CREATE USER ada@localhost IDENTIFIED BY '{password}'")
        server.execute(f"GRANT ALL ON {name}.* TO ada@localhost")
    url = f"{server.url(name).partition(':')[0]}://ada:{password}@127.0.0.1:{server.port}/{name}"
    assert load(things(url).partition(p=1), ONE, "merge", key=["n"]) == 1
    with pytest.raises(EtlError, match="Check the user and the password") as caught:
        things(url.replace("é", "e")).exists()
    assert "w:rd" not in "".join(traceback.format_exception(caught.value))


def test_a_silent_server_is_given_up_on(server):
    table = things(server.new_database() + "?timeout=1")
    with server.frozen(), pytest.raises(EtlError, match=r"did not answer in time|timeout expired"):
        table.exists()
    with pytest.raises(EtlError, match=r"did not answer in time.*\?timeout="):
        table.warehouse.query(f"SELECT {'pg_' * isinstance(server, Postgres)}sleep(5)")


def test_a_statement_may_take_longer_than_a_login(mariadb_url, monkeypatch):
    monkeypatch.setattr(mysql_connection, "CONNECT_SECONDS", 1)
    assert Warehouse.at(mariadb_url).query("SELECT sleep(1.2)").num_rows == 1


@pytest.mark.parametrize("kind", [Postgres, MariaDB])
def test_a_crash_of_the_server_loses_only_the_load_under_way(kind, monkeypatch):
    with kind() as server:
        table = things(server.new_database()).partition(p=1)
        load(table, ONE)
        if kind is MariaDB:
            server.execute("FLUSH ENGINE LOGS")
        after_first_insert(monkeypatch, server.restart)
        with pytest.raises(EtlError, match="Run again when the server is back"):
            load(table, MANY)
        assert table.count() == table.receipt().stored["rows"] == 1
        assert load(table, MANY) == table.count() == 20_000


def test_a_full_disk_is_named_and_harms_nothing():
    limit = ["--innodb-file-per-table=0", "--innodb-data-file-path=ibdata1:12M:autoextend:max:16M"]
    with MariaDB(options=limit) as server:
        table = things(server.new_database())
        load(table, ONE)
        with pytest.raises(EtlError, match="Free some disk space"):
            load(table, "SELECT repeat('x', 4000) AS n FROM range(10000)")
        assert held(table) == [(1,)]


@pytest.mark.parametrize("mode", ["replace", "merge"])
def test_a_partition_loads_while_its_neighbours_load_is_open(server, monkeypatch, mode):
    table = things(server.new_database() + "?timeout=20")
    for p in (1, 2, 3):
        load(table.partition(p=p), MANY, key=["n"])

    def neighbours():
        for p in (1, 3, 4):
            load(table.partition(p=p), ONE, mode, key=["n"])
        assert table.partition(p=2).count() == 20_000

    after_first_insert(monkeypatch, neighbours)
    load(table.partition(p=2), ONE, mode, key=["n"])
    assert table.count() == (4 if mode == "replace" else 60_001)


def test_waiting_for_writes_waits_for_a_commit_that_is_under_way(server, monkeypatch):
    table = things(server.new_database())
    is_open = threading.Event()
    after_first_insert(monkeypatch, lambda: (is_open.set(), time.sleep(0.5)))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(load, table, ONE, "append")
        assert is_open.wait(60)
        table.wait_for_writes()
        assert table.exists()


@pytest.mark.parametrize("kind", [Postgres, MariaDB])
def test_tls_options_reach_the_driver(kind, tmp_path, monkeypatch):
    def certificate(path):
        subprocess.run(
            [
                *(program("openssl", "openssl"), "req", "-x509", "-nodes", "-newkey", "ec"),
                *("-pkeyopt", "ec_paramgen_curve:prime256v1", "-subj", "/CN=127.0.0.1"),
                *("-addext", "subjectAltName=IP:127.0.0.1", "-out", path, "-keyout", f"{path}.key"),
            ],
            check=True,
            capture_output=True,
        )
        return path

    option = "sslmode=verify-full&sslrootcert" if kind is Postgres else "ssl_ca"
    with kind() as server:
        url, own = server.new_database(), certificate(server.folder / "own")
        with pytest.raises(EtlError, match="Check the TLS options"):
            things(f"{url}?{option}={own}").exists()
        owner = server.folder.stat()
        for path in server.folder.glob("own*"):
            os.chown(path, owner.st_uid, owner.st_gid)
        server.options = (
            ["--ssl=on", f"--ssl_cert_file={own}", f"--ssl_key_file={own}.key"]
            if kind is Postgres
            else [f"--ssl-cert={own}", f"--ssl-key={own}.key"]
        )
        server.restart()
        assert load(things(f"{url}?{option}={own}"), MANY) == 20_000
        with pytest.raises(EtlError, match="Check the TLS options"):
            things(f"{url}?{option}={certificate(tmp_path / 'other')}").exists()
        if kind is MariaDB:
            assert things(f"{url}?ssl-mode=REQUIRED").exists()
            # With no option, TLS is used where the server has it.
            server.execute("SET GLOBAL require_secure_transport = ON")
            assert things(url).exists()
            # The system trusts the certificate, which is not for the name localhost.
            monkeypatch.setenv("SSL_CERT_FILE", str(own))
            assert things(f"{url}?ssl_verify_identity=true").exists()
            misnamed = url.replace("127.0.0.1", "localhost")
            assert things(f"{misnamed}?ssl-mode=VERIFY_CA").exists()
            for checked in ("ssl_verify_identity=true", "ssl-mode=VERIFY_IDENTITY"):
                with pytest.raises(EtlError, match="Hostname mismatch"):
                    things(f"{misnamed}?{checked}").exists()


def test_mysql_refuses_plain_text_when_tls_is_required(mariadb_url):
    with pytest.raises(EtlError, match="Check the TLS options"):
        things(f"{mariadb_url}?ssl-mode=REQUIRED").exists()


def test_mysql_loads_on_a_server_that_logs_statements():
    with MariaDB(options=["--log-bin=log", "--binlog-format=STATEMENT"]) as server:
        table = things(server.new_database())

        def fill(p):
            load(table.partition(p=p), "SELECT range AS n FROM range(100)", key=["n"])
            load(table.partition(p=p), "SELECT 100::BIGINT AS n", "merge", key=["n"])

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(fill, range(3)))
        assert table.count() == 303


@pytest.mark.parametrize("partition", [{}, {"p": 1}])
def test_postgres_loads_tables_that_are_published(postgres_server, postgres_url, partition):
    postgres_server.execute("CREATE PUBLICATION everything FOR ALL TABLES", database(postgres_url))
    table = things(postgres_url).partition(**partition)
    for mode in ("replace", "replace", "merge"):
        load(table, ONE, mode, key=["n"])
    assert table.count() == 1


@pytest.mark.soak
def test_postgres_rebuilds_thousands_of_partitions_with_its_default_locks(postgres_url):
    table = things(postgres_url)
    for column in ("old", "new"):
        assert rebuild(table, dict.fromkeys(range(2500), f"SELECT 'a' AS {column}")) == 2500
    assert (list(table.columns()), table.count()) == (["p", "new"], 2500)


def test_a_function_cannot_write_for_a_query(server):
    table = things(url := server.new_database())
    load(table, ONE)
    body = (
        "LANGUAGE sql AS 'DELETE FROM things RETURNING 1'"
        if isinstance(server, Postgres)
        else "DETERMINISTIC BEGIN DELETE FROM things; RETURN 1; END"
    )
    server.execute(f"CREATE FUNCTION wipe() RETURNS integer {body}", database(url))
    with pytest.raises(EtlError, match=r"(?i)read.only transaction"):
        table.warehouse.query("SELECT wipe()")
    assert table.count() == 1


def test_a_query_can_be_left_long_before_its_end(server):
    load(table := things(server.new_database()), MANY)
    chunks = table.warehouse.stream("SELECT a.n FROM things a, things b")
    assert next(chunks).num_rows == 50_000
    chunks.close()


@pytest.mark.parametrize("option", ["cursor_factory=x", "async=1", "sslmod=require"])
def test_postgres_names_an_option_that_libpq_lacks(postgres_url, option):
    with pytest.raises(EtlError, match=f"{option.partition('=')[0]}.* Correct the options"):
        Warehouse.at(f"{postgres_url}?{option}").tables()


def test_postgres_keeps_views_on_a_replaced_table(postgres_server, postgres_url):
    table = things(postgres_url)
    load(table, MANY)
    postgres_server.execute("CREATE VIEW mine AS SELECT n FROM things", database(postgres_url))
    load(table, ONE)
    with pytest.raises(EtlError, match=r"the view mine needs it.*Drop the view mine"):
        load(table, "SELECT 'a' AS other")
    assert table.warehouse.query("SELECT n FROM mine")[0].to_pylist() == [1]


def test_mysql_inserts_in_batches_where_local_infile_is_off(mariadb_server, mariadb_url):
    table = things(mariadb_url)
    with contextlib.ExitStack() as stack:
        mariadb_server.execute("SET GLOBAL local_infile = 0")
        stack.callback(mariadb_server.execute, "SET GLOBAL local_infile = 1")
        assert load(table, {"text": TEXTS * 6}) == 6 * len(TEXTS)
        assert held(table) == sorted(((text,) for text in TEXTS * 6), key=repr)
        load(table, VALUES)
        batched = held(table)
    load(table, VALUES)
    assert held(table) == batched


def test_mysql_rolls_back_at_a_warning(mariadb_server, mariadb_url):
    table = things(mariadb_url).partition(p=1)
    load(table, {"text": ["ab"]})
    mariadb_server.execute("ALTER TABLE things MODIFY text VARCHAR(2)", database(mariadb_url))
    with pytest.raises(EtlError, match=r"would not store the rows.*column 'text'"):
        load(table, {"text": ["abc"]})
    assert held(table) == [(1, "ab")]


def test_mysql_counts_a_copy_only_once_it_is_swapped_in(mariadb_server, mariadb_url, monkeypatch):
    table = things(mariadb_url)
    load(table, ONE)
    before = table.receipt()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(MySQLSession, "swap", lambda session, *_: (session.run("COMMIT"), 1 / 0))
        load(table, "SELECT 'a' AS other")
    assert (table.receipt(), table.count()) == (before, 1)
    load(Table(table.warehouse, "others"), ONE)
    left = mariadb_server.execute("SHOW TABLES", database(mariadb_url))
    assert sorted(left) == [("_etl_loads",), ("others",), ("things",)]


def test_mysql_leaves_a_users_copy_of_a_table_alone(mariadb_server, mariadb_url):
    load(table := things(mariadb_url), ONE)
    mariadb_server.execute("CREATE TABLE others LIKE things", database(mariadb_url))
    with pytest.raises(EtlError, match="etl did not create"):
        load(Table(table.warehouse, "others"), ONE)


def test_postgresqls_own_types_come_back_as_it_writes_them(postgres_url):
    warehouse = Warehouse.at(postgres_url)
    found = warehouse.query("""SELECT '{"a": true}'::jsonb AS j, INTERVAL '1 month' AS i""")
    assert found.to_pylist() == [{"j": '{"a": true}', "i": "1 mon"}]
    with pytest.raises(EtlError, match="no column"):
        warehouse.query("SELECT FROM pg_class")
