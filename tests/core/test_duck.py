import os
from datetime import date

import pytest

import etl
from etl import duck

THREADS = "SELECT current_setting('threads')"


def test_a_reused_engine_starts_as_a_new_one(tmp_path):
    with duck.connect(tmp_path, shared=True) as db:
        threads = db.execute(THREADS).fetchall()
        db.execute("CREATE TABLE a (n INT); CREATE TEMP TABLE b (n INT); SET threads = 7")
        with duck.connect(tmp_path, shared=True) as other:
            assert other.execute(THREADS).fetchall() == threads
            assert other.execute("SHOW ALL TABLES").fetchall() == []
    with (
        pytest.raises(etl.EtlError, match="nothing"),
        duck.connect(tmp_path, shared=True) as db,
    ):
        assert db.execute(THREADS).fetchall() == threads
        assert db.execute("SHOW ALL TABLES").fetchall() == []
        db.execute("CREATE TABLE a (n INT); FROM nothing")
    with duck.connect(tmp_path, shared=True) as db:
        assert db.execute("SHOW ALL TABLES").fetchall() == []


@pytest.mark.parametrize("change", ["SET default_null_order = 'nulls_first'", "ATTACH 'other.db'"])
def test_no_change_to_an_engine_outlasts_its_connection(tmp_path, change):
    for _ in range(2):
        with duck.connect(tmp_path) as db:
            assert db.execute("FROM (VALUES (1), (NULL)) ORDER BY 1").fetchone() == (1,)
            db.execute(change)


def test_a_reused_engine_follows_the_settings_and_does_not_cross_a_fork(tmp_path, monkeypatch):
    asked = "SELECT current_setting('temp_directory'), current_setting('memory_limit')"
    for size in (200, 300):
        monkeypatch.setenv("ETL_MEMORY", f"{size}MiB")
        with duck.connect(tmp_path / str(size), shared=True) as db:
            assert db.execute(asked).fetchone() == (f"{tmp_path}/{size}/spill", f"{size}.0 MiB")
    if not (child := os.fork()):
        with duck.connect(tmp_path, shared=True) as db:
            os._exit(
                db.execute("SELECT count(DISTINCT range % 7) FROM range(500000)").fetchone()[0]
            )
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_an_engine_that_has_spilled_leaves_nothing_in_the_folder(tmp_path, monkeypatch):
    with duck.connect(shared=True) as db:
        db.execute("SELECT 1")
    monkeypatch.setattr("etl.core.memory.limit", lambda: 30 << 20)
    for scratch in (tmp_path / "first", tmp_path / "second"):
        scratch.mkdir()
        with duck.connect(scratch, shared=True) as db:
            db.execute("SET threads = 1; CREATE TABLE t AS SELECT hash(range) FROM range(5000000)")
            assert list(scratch.glob("spill/*"))
        assert not list(scratch.glob("spill/*"))


def test_a_query_takes_a_list_and_is_one_statement():
    with duck.connect() as db:
        rows = etl.Rows.of("FROM range(5) WHERE range IN $wanted", {"wanted": [1, 3]})
        assert db.execute(rows.sql).fetchall() == [(1,), (3,)]
    with pytest.raises(etl.EtlError, match="syntax error"), duck.connect() as db:
        db.execute(etl.Rows.of("SELECT 1 AS a; FROM range(3)").subquery)


def test_a_querys_values_stay_values():
    values = {"city": "x'); $day --", "day": date(2026, 1, 5)}
    query = "SELECT $city, $day, '$city', n FROM numbers; -- $unknown"
    rows = etl.Rows.of(query, values, numbers=etl.Rows("SELECT 7 AS n;"))
    with duck.connect() as db:
        assert db.execute(rows.sql).fetchall() == [(*values.values(), "$city", 7)]
    with pytest.raises(etl.EtlError, match=r"uses \$day, and the parameters are: \$city"):
        etl.Rows.of(query, {"city": "Bern"})
