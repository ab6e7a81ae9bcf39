"""Edits models and source rows at random, with failed checks and kills, while a reader polls."""

import contextlib
import itertools
import json
import multiprocessing
import os
import random
import re
import signal
import sqlite3
import time
from pathlib import Path

import pytest

import etl
from etl.warehouse.duckdb.session import DuckDBSession
from etl.warehouse.mysql.session import MySQLSession
from etl.warehouse.postgres.session import PostgresSession
from tests.support.forking import forked
from tests.warehouse.loading import tuples

MODELS = ["ma", "mb", "mc", "md"]
SOURCES = ["left_rows", "right_rows"]
CODE = """
    class _Load(etl.LoadTask):
        def output(self):
            return self.table(self.name)

        def build(self):
            rows = json.loads(Path(f"{self.name}.json").read_text())
            self.replace(etl.Rows(f"FROM (VALUES {', '.join(map(str, map(tuple, rows)))}) t(k, v)"))

    class LeftRows(_Load):
        name = "left_rows"

    class RightRows(_Load):
        name = "right_rows"

    class _Checked(etl.Model):
        checks = [etl.between("v", 0)]

    class Ma(_Checked): pass
    class Mb(_Checked): pass
    class Mc(_Checked): pass
    class Md(_Checked): pass

    class Everything(etl.Task):
        def requires(self):
            return [Ma(), Mb(), Mc(), Md(), LeftRows(), RightRows()]
"""
# Each has one type for `v`, so equal rows are equal tables.
QUERIES = [
    "SELECT k, v FROM {0} WHERE v % {n} = 0",
    "SELECT k, max(v) AS v FROM {0} GROUP BY k",
    "SELECT k, v FROM {0} UNION SELECT k, v FROM {1}",
    "SELECT k, v FROM {0} WHERE k IN (SELECT k FROM {1} WHERE v > {n})",
    "SELECT v, k FROM {0} WHERE k < {n}",
]
BROKEN = "SELECT k, v FROM {0} UNION ALL SELECT 0, -1"


class Project:
    def __init__(self, chance):
        self.chance, self.rows, self.queries = chance, {}, {}
        for name in SOURCES:
            self.edit_rows(name)
        for name in MODELS:
            self.edit_query(name)

    def edit_rows(self, name):
        rows = self.rows.get(name, [[1, 6], [2, 4], [3, 9]])[-5:]
        rows[self.chance.randrange(len(rows))] = self._row()
        self.rows[name] = [*rows, self._row()]
        Path(f"{name}.json").write_text(json.dumps(self.rows[name]))

    def _row(self):
        return [self.chance.randrange(5), self.chance.randrange(9)]

    def edit_query(self, name, query=None):
        earlier = self.chance.choices([*SOURCES, *MODELS[: MODELS.index(name)] * 2], k=2)
        query = query or self.chance.choice(QUERIES)
        self.write(name, query.format(*earlier, n=self.chance.randint(1, 4)))

    def write(self, name, sql):
        self.queries[name] = sql
        Path(f"{name}.sql").write_text(sql)

    def clean_build(self):
        """Each table's columns and rows, by SQLite."""
        with contextlib.closing(sqlite3.connect(":memory:")) as db:
            for name, rows in self.rows.items():
                db.execute(f"CREATE TABLE {name} (k, v)")
                db.executemany(f"INSERT INTO {name} VALUES (?, ?)", rows)
            for name in MODELS:
                db.execute(f"CREATE TABLE {name} AS {self.queries[name]}")
            results = {name: db.execute(f"SELECT * FROM {name}") for name in [*SOURCES, *MODELS]}
            return {n: state([c[0] for c in r.description], r) for n, r in results.items()}


def state(columns, rows):
    return json.dumps([list(columns), sorted(rows)])


def held(url, name):
    result = etl.Warehouse.at(url).query(f"SELECT * FROM {name}")
    return state(result.column_names, tuples(result))


def poll(url):
    with Path("seen.jsonl").open("w", buffering=1) as seen:
        for name in itertools.cycle(MODELS):
            if Path("stop").exists():
                return
            seen.write(json.dumps([name, held(url, name)]) + "\n")
            time.sleep(0.1)


def run_and_kill(statements):
    """The run is killed before that many statements in the warehouse."""
    counter, parent = itertools.count(1), os.getpid()
    with pytest.MonkeyPatch.context() as patch:
        for session in (DuckDBSession, PostgresSession, MySQLSession):

            def run(self, sql, run=session.run):
                if self.__dict__.get("_write", True) and next(counter) == statements:
                    assert os.getpid() != parent
                    os.kill(os.getpid(), signal.SIGKILL)
                return run(self, sql)

            patch.setattr(session, "run", run)
        return forked("run", "shop:Everything")[0]


def built_by_a_run():
    code, output = forked("run", "shop:Everything")
    assert code == 0, output
    return set(re.findall(r"^(?:built|unchanged) +(M[a-d])\(", output, re.MULTILINE))


@pytest.mark.parametrize(
    ("seed", "steps"),
    [(0, 3), *(pytest.param(seed, 40, marks=pytest.mark.soak) for seed in range(1, 6))],
)
def test_each_table_equals_a_clean_build(shop, warehouse_url, outsider, seed, steps):
    shop(CODE)
    project = Project(chance := random.Random(f"{seed} {warehouse_url.partition(':')[0]}"))
    built_by_a_run()
    before = project.clean_build()
    good = {name: {before[name]} for name in MODELS}
    reader = multiprocessing.get_context("fork").Process(target=poll, args=[warehouse_url])
    reader.start()
    try:
        for step in range(steps):
            queries = dict(project.queries)
            for name in chance.sample([*SOURCES, *MODELS], 2):
                (project.edit_rows if name in SOURCES else project.edit_query)(name)
            now = project.clean_build()
            for name in MODELS:
                good[name].add(now[name])
            if step % 3 == 1:
                name = chance.choice(MODELS)
                sound = project.queries[name]
                project.edit_query(name, BROKEN)
                code, output = forked("run", "shop:Everything")
                assert code == 1 and "breaks between(v, 0, None)" in output, output
                assert held(warehouse_url, name) == before[name]
                project.write(name, sound)
            elif step % 3 == 2:
                assert run_and_kill(chance.randint(5, 40)) in (-signal.SIGKILL, 0)
            changed = {name for name in now if now[name] != before[name]}
            needed = {
                name.capitalize()
                for name, sql in project.queries.items()
                if sql != queries[name] or changed.intersection(re.findall(r"\w+", sql))
            }
            built = built_by_a_run()
            assert built <= needed if step % 3 else built == needed
            assert {name: held(warehouse_url, name) for name in now} == now
            before = now
    finally:
        Path("stop").touch()
        reader.join()
    assert reader.exitcode == 0
    seen = list(map(json.loads, Path("seen.jsonl").read_text().splitlines()))
    assert len(seen) > steps and all(rows in good[name] for name, rows in seen)
    names = outsider("SELECT table_name FROM information_schema.tables")
    assert not [name for (name,) in names if name.startswith("_etl_draft")]
