"""One file, shared by loads, readers and programs that know nothing of etl."""

import contextlib
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from etl import EtlError, Table, Warehouse
from etl.core import duck
from tests.support.running import REPOSITORY, command, start, wait_until
from tests.warehouse.loading import held, load

OPEN = "import etl; table = etl.Table(etl.Warehouse.at('duckdb:///data/w.duckdb'), 'things')\n"


@pytest.fixture
def table():
    table = Table(Warehouse.at("duckdb:///data/w.duckdb"), "things")
    load(table, "SELECT 1 AS n")
    return table


def test_looking_creates_nothing(tmp_path):
    table = Table(Warehouse.at("duckdb:///data/w.duckdb"), "things")
    assert (table.exists(), table.columns(), list(tmp_path.glob("data"))) == (False, {}, [])
    with pytest.raises(EtlError, match="Run a pipeline"):
        table.warehouse.query("SELECT 1")


def test_receipts_are_read_without_duckdb(table):
    script = OPEN + "import sys; print(table.exists(), 'duckdb' in sys.modules)"
    assert command("python", "-c", script).split()[-2:] == ["True", "False"]


def test_after_an_outside_change_the_file_is_opened_once(table, monkeypatch):
    with duck.connect(database=table.warehouse.path) as outside:
        outside.execute("CREATE TABLE mine (n INTEGER)")
    opened, connect = [], duck.connect
    monkeypatch.setattr(duck, "connect", lambda *a, **k: opened.append(1) or connect(*a, **k))
    assert all(table.exists() for _ in range(120))
    assert (table.warehouse.tables(), opened) == (["mine", "things"], [1])


def test_an_outside_program_is_waited_for_and_then_named(table, monkeypatch, caplog):
    script = "import duckdb, time; c = duckdb.connect('data/w.duckdb'); print(1); time.sleep(200)"
    with start("python", "-uc", script) as outside, ThreadPoolExecutor(1) as pool:
        try:
            outside.stdout.readline()
            with monkeypatch.context() as patch, pytest.raises(EtlError) as caught:
                patch.setattr("etl.warehouse.duckdb.warehouse.OUTSIDER_SECONDS", 0.3)
                load(table, "SELECT 2 AS n")
            assert f"(PID {outside.pid})" in str(caught.value)
            caplog.clear()
            caplog.set_level(logging.INFO, "luigi-interface.etl")
            waiting = pool.submit(load, table, "SELECT 3 AS n")
            wait_until(lambda: "to close data/w.duckdb" in caplog.text)
        finally:
            outside.kill()
    assert (waiting.result(), held(table)) == (1, [(3,)])


def test_a_load_waits_for_a_reader_and_says_so(table, caplog, monkeypatch):
    monkeypatch.setattr("etl.warehouse.duckdb.warehouse.NOTICE_SECONDS", 0.05)
    reader = table.warehouse.stream("SELECT n FROM things")
    next(reader)
    with caplog.at_level(logging.INFO, "luigi-interface.etl"), ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(load, table, "SELECT 2 AS n")
        try:
            wait_until(lambda: f"(PID {os.getpid()}) that is using data/w.duckdb" in caplog.text)
        finally:
            reader.close()
    assert (waiting.result(), held(table)) == (1, [(2,)])


def test_a_load_gives_up_on_a_query_that_never_ends(table):
    impatient = Table(Warehouse.at("duckdb:///data/w.duckdb?timeout=1"), "things")
    with contextlib.closing(table.warehouse.stream("SELECT n FROM things")) as reader:
        next(reader)
        with pytest.raises(EtlError, match=rf"Gave up waiting for a query .*PID {os.getpid()}"):
            load(impatient, "SELECT 2 AS n")


def test_a_pager_that_is_left_open_blocks_nothing(table):
    load(table, "SELECT range AS n FROM range(120000)")
    url = "duckdb:///data/w.duckdb?timeout=30"
    arguments = "etl", "sql", "SELECT n FROM things", "--format", "csv"
    with start(*arguments, env={"ETL_WAREHOUSE": url}) as process:
        assert process.stdout.readline() == "n\n"
        load(Table(Warehouse.at(url), "things"), "SELECT 1 AS n")
        assert process.stdout.read().split() == [str(n) for n in range(120_000)]


@pytest.mark.parametrize("file", ["shop.duckdb", "Shop.v2.duckdb", "main.duckdb"])
def test_the_name_that_duckdb_gives_the_file_qualifies_its_tables(file):
    warehouse = Warehouse.at(f"duckdb:///{file}")
    load(Table(warehouse, "things"), "SELECT 1 AS n")
    [name] = warehouse.row("SELECT lower(current_database())")
    assert warehouse.is_own_schema(name) and warehouse.is_own_schema(f"{name}.main")


def test_older_programs_can_open_the_file(table):
    sql = "SELECT tags['storage_version'] FROM duckdb_databases() WHERE database_name = 'w'"
    assert table.warehouse.query(sql)[0].to_pylist() == ["v1.4.0+"]


def test_a_trigger_survives_in_a_file_of_the_newest_format():
    with duck.connect(database="new.duckdb"):
        table = Table(Warehouse.at("duckdb:///new.duckdb"), "things")
    load(table, {"n": [1], "old": [1]})
    with duck.connect(database="new.duckdb") as outside:
        outside.execute("CREATE TABLE log (n INTEGER)")
        outside.execute(
            "CREATE TRIGGER noted AFTER INSERT ON things FOR EACH STATEMENT "
            "INSERT INTO log VALUES (1)"
        )
    load(table, {"n": [2], "old": [1]})
    load(table, {"n": ["three"]})
    assert (held(table), Table(table.warehouse, "log").count()) == ([("three",)], 2)


@pytest.mark.parametrize("has_side_files", [True, False])
def test_a_read_only_folder_can_be_read(table, tmp_path, has_side_files):
    folder = tmp_path / "data"
    for path in folder.iterdir():
        path.chmod(0o444) if has_side_files or path.suffix == ".duckdb" else path.unlink()
    folder.chmod(0o555)
    # Root may write anywhere, until it gives up that right.
    bound = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    script = OPEN + "import os; print(os.access('data', os.W_OK), table.exists(), table.count())"
    done = subprocess.run([*bound, sys.executable, "-c", script], capture_output=True, text=True)
    folder.chmod(0o755)
    assert done.stdout.split() == ["False", "True", "1"], done.stderr


def test_a_full_disk_is_named_and_harms_nothing(table):
    script = OPEN + (
        "import resource; from tests.warehouse.loading import load\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, 3 << 20))\n"
        "load(table, 'SELECT hash(range)::DOUBLE AS n FROM range(1000000)')"
    )
    output = command("python", "-c", script, env={"PYTHONPATH": REPOSITORY}, code=1)
    assert "Free some disk space" in output
    assert (held(table), table.exists()) == ([(1,)], True)


def test_a_file_that_is_no_database_is_named_and_left(tmp_path):
    (tmp_path / "notes.duckdb").write_text("mine")
    with pytest.raises(EtlError, match=r"Cannot open the warehouse notes\.duckdb"):
        load(Table(Warehouse.at("duckdb:///notes.duckdb"), "things"), "SELECT 1 AS n")
    assert (tmp_path / "notes.duckdb").read_text() == "mine"
