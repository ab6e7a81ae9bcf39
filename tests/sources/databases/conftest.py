import contextlib
import sqlite3
from pathlib import Path

import pytest

import etl
from tests.support.running import attempt, build

PIPELINE = """
class FetchThings(etl.DatabaseFetch):
    source_table = "things"
{fetch}
    def address(self):
        return os.environ["SOURCE"]

class LoadThings(etl.LoadTask):
    {load}
    def requires(self):
        return FetchThings()

    def output(self):
        return self.table("things")
"""


class Source:
    """An empty database, and a pipeline that follows its table `things`."""

    def __init__(self, kind, server, shop, monkeypatch):
        self.kind, self.server, self._shop, self._monkeypatch = kind, server, shop, monkeypatch
        self.url = server.new_database() if server else "sqlite:///source.db"
        self.database = self.url.rpartition("/")[2]
        self.use(self.url)
        self.declare()

    def use(self, url):
        self._monkeypatch.setenv("SOURCE", url)

    def declare(self, *lines, load=""):
        fetch = "".join(f"    {line}\n" for line in lines)
        self.module = self._shop(PIPELINE.format(fetch=fetch, load=load))

    def connect(self):
        if self.server:
            return self.server.connect(self.database)
        return sqlite3.connect(Path("source.db").absolute(), isolation_level=None, timeout=30)

    def execute(self, *statements):
        """The rows of the last statement."""
        with contextlib.closing(self.connect()) as connection:
            cursor = connection.cursor()
            for statement in statements:
                cursor.execute(statement)
            return list(cursor.fetchall()) if cursor.description else []

    def sync(self):
        """The table after a run."""
        build(self.module.LoadThings())
        return self.table()

    def table(self):
        rows = etl.Warehouse.of("shop").query("SELECT * FROM things ORDER BY 1")
        return [tuple(row.values()) for row in rows.to_pylist()]

    def refusal(self):
        result = attempt(self.module.LoadThings())
        assert not result.ok and all(isinstance(error, etl.EtlError) for error in result.errors)
        return result.error

    @property
    def batches(self):
        return self.module.FetchThings().output()

    @property
    def fetched(self):
        """How many rows the last run read."""
        return self.batches.facts["rows_fetched"]

    @property
    def types(self):
        return etl.Table(etl.Warehouse.of("shop"), "things").columns()


@pytest.fixture(params=["postgres", "mariadb", "sqlite"])
def source(request, shop, monkeypatch):
    kind = request.param
    server = None if kind == "sqlite" else request.getfixturevalue(f"{kind}_server")
    return Source(kind, server, shop, monkeypatch)
