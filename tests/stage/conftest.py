import importlib
import itertools
import sys
import textwrap

import pytest

_numbers = itertools.count()

PIPELINE = """
import luigi

import etl
from etl.sources import tables
from etl.stage import *


class FetchOrders(etl.Fetch):
    source = etl.SourceParameter()

    def output(self):
        return self.raw("orders.csv")


class StageOrders(SqlTask):
    minimum = luigi.IntParameter(default=0)
    columns = {{"order_id": "BIGINT", "amount": "DECIMAL(10,2)"}}
    checks = [{checks}]

    def requires(self):
        return FetchOrders(source="orders.csv")


class LoadOrders(etl.LoadTask):
    def requires(self):
        return StageOrders()

    def output(self):
        return self.table("orders")
"""


@pytest.fixture
def pipeline(tmp_path, monkeypatch):
    """Writes and imports a user's pipeline, which reads orders.csv."""
    name = f"shop{next(_numbers)}"
    monkeypatch.syspath_prepend(tmp_path)

    def write(checks="", query="SELECT * FROM source", more=""):
        code = PIPELINE.format(checks=checks) + textwrap.dedent(more)
        (tmp_path / f"{name}.py").write_text(code)
        if query:
            (tmp_path / "stage_orders.sql").write_text(query)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield write
    sys.modules.pop(name, None)
