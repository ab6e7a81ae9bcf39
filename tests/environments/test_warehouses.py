"""An environment's tables beside production's, in each warehouse."""

import contextlib
import datetime
from pathlib import Path

import pytest

import etl
from etl.core import run
from etl.operate import environments
from etl.warehouse.environments.diff import compare
from tests.environments.project import production, rows
from tests.support.running import attempt, build

ON_SERVERS = pytest.mark.parametrize("warehouse_url", ["postgresql", "mariadb"], indirect=True)
ON_ALL_IN_SOAK = pytest.mark.parametrize(
    "warehouse_url",
    ["duckdb", *(pytest.param(kind, marks=pytest.mark.soak) for kind in ("postgresql", "mariadb"))],
    indirect=True,
)

LOADS = """
class Load(etl.LoadTask):
    def output(self):
        return self.table("things")

    def build(self):
        self.replace(etl.Rows(Path("things.sql").read_text()), key=Path("key").read_text().split())

class LoadDay(etl.LoadTask):
    day = luigi.DateParameter()

    def output(self):
        return self.table("days").partition(day=self.day)

    def build(self):
        self.replace(etl.Rows(Path(f"{self.day}.sql").read_text()))

class Merge(etl.LoadTask):
    def output(self):
        return self.table("merged")

    def build(self):
        self.merge(etl.Rows(Path("merge.sql").read_text()), key=["id"])
"""


@pytest.fixture
def tasks(shop, warehouse_url):
    return shop(LOADS)


def within(name="dev"):
    return run.pinned(run.RunOptions(env=name))


def load(tasks, query, key="", env=""):
    Path("things.sql").write_text(query)
    Path("key").write_text(key)
    with within(env):
        build(tasks.Load())


def diff_of(table, **options):
    with within():
        return compare(etl.Warehouse.of("shop"), table, **options)


def test_a_diff_by_key(tasks, outsider):
    long = "repeat('x', 20000)"
    old = f"(1, 'a', true, 1), (2, NULL, true, 2), (3, 'c', true, 3), (4, {long} || 'a', true, 4)"
    new = f"(1, 'a', true, 1), (2, 'b', false, 2), (5, 'e', NULL, 5), (4, {long} || 'b', true, 4)"
    load(tasks, f'SELECT *, 1 AS gone FROM (VALUES {old}) v (id, "It\'s", side, n)', "id")
    outsider("ALTER TABLE things ADD COLUMN reviewed INTEGER")
    typed = "* REPLACE (n::VARCHAR AS n), 'x' AS fresh"
    load(tasks, f'SELECT {typed} FROM (VALUES {new}) v (id, "It\'s", side, n)', "id", "dev")

    diff = diff_of("things", samples=1)

    assert (diff.columns_added, diff.columns_removed) == ({"fresh": "VARCHAR"}, {"gone": "INTEGER"})
    assert diff.columns_retyped == {"n": ("INTEGER", "VARCHAR")}
    assert (diff.key, diff.rows_added, diff.rows_removed, diff.rows_changed) == (["id"], 1, 1, 2)
    assert diff.changes_by_column == {"It's": 2, "side": 1}
    before, after = {"It's": None, "side": True}, {"It's": "b", "side": False}
    assert diff.samples == {
        "added": [{"id": 5, "It's": "e", "side": None, "n": "5"}],
        "removed": [{"id": 3, "It's": "c", "side": True, "n": "3"}],
        "changed": [{"key": {"id": 2}, "before": before, "after": after}],
    }


@ON_ALL_IN_SOAK
def test_a_diff_with_no_key_counts_repeated_rows(tasks):
    load(tasks, "FROM (VALUES (1, 'a'), (1, 'a'), (1, 'a'), (2, NULL), (3, 'c')) v (n, t)")
    assert not diff_of("things").is_built
    load(tasks, "FROM (VALUES (1, 'a'), (2, NULL), (3, 'C')) v (n, t)", env="dev")

    diff = diff_of("things")

    assert (diff.rows_before, diff.rows_after, diff.rows_added, diff.rows_removed) == (5, 3, 1, 3)
    assert diff.samples["removed"] == [{"n": 1, "t": "a"}, {"n": 3, "t": "c"}]
    with pytest.raises(etl.EtlError, match="no key"):
        diff_of("things", key=["n"])
    with pytest.raises(etl.EtlError, match="There is no table"):
        diff_of('things"; DROP TABLE things')


def test_one_changed_partition_is_read_with_productions_others(tasks, tmp_path):
    days = [datetime.date(2026, 1, day) for day in (1, 2, 3)]
    for day in days:
        Path(f"{day}.sql").write_text(f"SELECT {day.day} AS n")
    build(*map(tasks.LoadDay, days))
    before = production()
    for day in days[1:]:
        Path(f"{day}.sql").write_text("SELECT 20 AS n, 'new' AS note")
    with within():
        assert len(build(*map(tasks.LoadDay, days)).tasks) == 2
    Path(f"{days[2]}.sql").write_text("SELECT 3 AS n")
    with within():
        assert build(*map(tasks.LoadDay, days)).built == []
        warehouse = etl.Warehouse.of("shop")
        assert warehouse.own.count("days", {}) == 1
        copied = etl.Table(warehouse, "days").copy(tmp_path)

    expected = [(1, None), (3, None), (20, "new")]
    assert rows("SELECT days.n, note FROM days ORDER BY n", "dev") == expected
    with etl.duck.connect() as db:
        assert db.sql(f"SELECT n, note FROM {copied.subquery} ORDER BY n").fetchall() == expected
    diff = diff_of("days")
    assert (diff.rows_after, diff.rows_added, diff.rows_removed) == (3, 1, 1)
    assert production() == before


@ON_ALL_IN_SOAK
def test_a_retyped_column_is_taken_back_while_one_partition_still_differs(tasks):
    days = [tasks.LoadDay(datetime.date(2026, 1, day)) for day in (1, 2)]

    def load_days(first, second, env):
        for task, value in zip(days, (first, second), strict=True):
            Path(f"{task.day}.sql").write_text(f"SELECT {value} AS v")
        with within(env):
            build(*days)
        return rows("SELECT v FROM days ORDER BY day", env)

    load_days("'a'", "'b'", "")
    assert load_days(1, 2, "dev") == [(1,), (2,)]
    assert load_days("'a'", "'c'", "dev") == [("a",), ("c",)]


@ON_ALL_IN_SOAK
def test_a_merge_goes_on_top_of_productions_merges(tasks):
    def merge(id_, value, env=""):
        Path("merge.sql").write_text(f"SELECT {id_} AS id, {value} AS v")
        with within(env):
            build(tasks.Merge())
        return rows("SELECT * FROM merged ORDER BY id", env)

    merge(1, 1)
    before = production()
    assert merge(2, 99, "dev") == [(1, 1), (2, 99)]
    assert production() == before
    merge(3, 3)
    assert merge(4, 4, "dev") == [(1, 1), (3, 3), (4, 4)]


@ON_ALL_IN_SOAK
def test_production_can_be_empty_and_can_change_its_columns(tasks):
    load(tasks, "SELECT 1 AS n", env="dev")
    assert rows("SELECT n FROM things", "dev") == [(1,)]
    assert etl.Warehouse.of("shop").tables() == []
    assert diff_of("things").rows_added == 1
    load(tasks, "SELECT 2 AS n")
    load(tasks, "SELECT 'text' AS other")
    with within():
        qualified = etl.Warehouse.of("shop").production_name("things")
    assert rows(f"SELECT * FROM {qualified}", "dev") == [(1,)]


@ON_SERVERS
def test_a_load_in_an_environment_holds_none_of_productions_locks(
    tasks, monkeypatch, warehouse_url
):
    monkeypatch.setenv("ETL_WAREHOUSE", f"{warehouse_url}?timeout=5")
    with contextlib.ExitStack() as held:
        with within():
            session = held.enter_context(etl.Warehouse.of("shop")._session(write=True))
            held.enter_context(etl.disk.lock("table things"))
        session.lock_loads("things", shared=False)
        load(tasks, "SELECT 2 AS n")
    assert rows("SELECT n FROM things") == [(2,)]


@ON_SERVERS
def test_only_what_the_environment_made_is_dropped(tasks, outsider, monkeypatch, warehouse_url):
    def tables(schema):
        found = f"SELECT table_name FROM information_schema.tables WHERE table_schema = '{schema}'"
        return {name for (name,) in outsider(found)}

    load(tasks, "SELECT 1 AS n")
    before, schemas = production(), outsider("SELECT count(*) FROM information_schema.schemata")
    load(tasks, "SELECT 2 AS n", env="dev")
    with within():
        schema = etl.Warehouse.of("shop").schema
    outsider(f"CREATE TABLE {schema}.notes (n INTEGER)")
    monkeypatch.delenv("ETL_WAREHOUSE")
    with pytest.raises(etl.EtlError, match="which no setting names"):
        environments.drop("dev")
    monkeypatch.setenv("ETL_WAREHOUSE", warehouse_url)

    assert environments.drop("dev") == [f"{schema}.notes"]
    assert tables(schema) == {"notes", "_etl_environment"}
    outsider(f"DROP TABLE {schema}.notes")
    load(tasks, "SELECT 2 AS n", env="dev")
    assert environments.drop("dev") == []
    assert outsider("SELECT count(*) FROM information_schema.schemata") == schemas
    assert (environments.names(), production()) == ([], before)

    outsider(f"CREATE SCHEMA {schema}")
    outsider(f"CREATE TABLE {schema}.things (n INTEGER)")
    with within():
        assert "that no environment made" in attempt(tasks.Load()).error
    environments.drop("dev")
    assert tables(schema) == {"things"}


def test_a_model_reads_own_and_production_tables_and_other_schemas(shop, outsider, warehouse_url):
    tasks = shop(
        LOADS,
        """
        class Doubled(etl.Model):
            checks = [etl.unique("n"), etl.references("n", "things.n").quarantine()]

        class Last(etl.Model):
            pass
        """,
    )
    other = "other_" + warehouse_url.rpartition("/")[2].partition(".")[0]
    outsider(f"CREATE SCHEMA {other}")
    outsider(f"CREATE TABLE {other}.rates AS SELECT 2 AS rate")
    function = {
        "duckdb": "CREATE MACRO same(n) AS n",
        "postgresql": "CREATE FUNCTION same(n bigint) RETURNS bigint RETURN n",
    }.get(warehouse_url.partition(":")[0])
    if function:
        outsider(function)
    same = "same" if function else "abs"
    load(tasks, "FROM range(1, 5) r (n)")
    Path("doubled.sql").write_text("SELECT n, n AS v FROM things")
    Path("last.sql").write_text("SELECT sum(v) AS total FROM doubled")
    build(tasks.Last())
    before = production()

    Path("doubled.sql").write_text("SELECT n, n + 0 AS v FROM things")
    with within():
        assert build(tasks.Last()).built == ["Doubled"]
    Path("doubled.sql").write_text(f"SELECT n, {same}(n) * rate AS v FROM things, {other}.rates")
    with within():
        assert build(tasks.Last()).built == ["Doubled", "Last"]

    assert rows("SELECT total FROM last", "dev") == [(20,)]
    assert (diff_of("doubled").key, diff_of("doubled").rows_changed) == (["n"], 4)
    assert production() == before
