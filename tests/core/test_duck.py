from datetime import date

import pytest

import etl
from etl import duck

THREADS = "SELECT current_setting('threads')"


def test_a_reused_engine_starts_as_a_new_one(tmp_path):
    with duck.reusing(tmp_path):
        with duck.connect(tmp_path) as db:
            threads = db.execute(THREADS).fetchall()
            db.execute("CREATE TABLE a (n INT); CREATE TEMP TABLE b (n INT); SET threads = 7")
            with duck.connect(tmp_path) as other:
                assert other.execute(THREADS).fetchall() == threads
                assert other.execute("SHOW ALL TABLES").fetchall() == []
        with pytest.raises(etl.EtlError, match="nothing"), duck.connect(tmp_path) as db:
            assert db.execute(THREADS).fetchall() == threads
            assert db.execute("SHOW ALL TABLES").fetchall() == []
            db.execute("CREATE TABLE a (n INT); FROM nothing")
        with duck.connect(tmp_path) as db:
            assert db.execute("SHOW ALL TABLES").fetchall() == []


def test_a_querys_values_stay_values():
    values = {"city": "x'); $day --", "day": date(2026, 1, 5)}
    query = "SELECT $city, $day, '$city', n FROM numbers; -- $unknown"
    rows = etl.Rows.of(query, values, numbers=etl.Rows("SELECT 7 AS n;"))
    with duck.connect() as db:
        assert db.execute(rows.sql).fetchall() == [(*values.values(), "$city", 7)]
    with pytest.raises(etl.EtlError, match=r"uses \$day, and the parameters are: \$city"):
        etl.Rows.of(query, {"city": "Bern"})
