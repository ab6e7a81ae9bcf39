from datetime import date

import pytest

import etl
from etl import duck

THREADS = "SELECT current_setting('threads')"


def test_a_reused_engine_starts_as_a_new_one(tmp_path):
    with duck.reusing(tmp_path):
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
    with duck.reusing(tmp_path):
        for _ in range(2):
            with duck.connect(tmp_path) as db:
                assert db.execute("FROM (VALUES (1), (NULL)) ORDER BY 1").fetchone() == (1,)
                db.execute(change)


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
