"""Rows go through pandas and Arrow, and come back as they were."""

from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pytest

import etl
from tests.support.running import attempt, build
from tests.warehouse.loading import held

ORDERS = """
class Get(etl.Download):
    def address(self):
        return "orders.csv"

    def output(self):
        return self.raw("orders.csv")

class Load(etl.LoadTask):
    columns = {
        "id": "BIGINT", "n": "INTEGER", "total": "DECIMAL(30,2)", "day": "DATE", "at": "TIMESTAMP",
        "paid": "BOOLEAN", "never": "DATE",
    }

    def requires(self):
        return Get()

    def output(self):
        return self.table("orders")

class Again(etl.LoadTask):
    how = luigi.Parameter()

    def requires(self):
        return Load()

    def output(self):
        return self.table("again")

    def build(self):
        self.replace(getattr(self.input(), self.how)())

class Large(Again):
    def build(self):
        orders = self.input().to_pandas()
        self.replace(orders.assign(is_large=orders.total > 100)[["n", "is_large"]])
"""
CSV = """id,n,total,day,at,paid,never,note
9007199254740993,1,1234567890123456789012345678.91,0001-01-01,9999-12-31 23:59:59.999999,yes,,007
,,,,,,,x
"""


@pytest.mark.parametrize("how", ["to_pandas", "to_arrow"])
def test_values_and_types_survive(shop, warehouse_url, how):
    Path("orders.csv").write_text(CSV)
    build(task := shop(ORDERS).Again(how))
    total, last = Decimal("1234567890123456789012345678.91"), datetime.max
    assert held(task.output()) == [
        (9007199254740993, 1, total, date.min, last, True, None, "007"),
        (*[None] * 7, "x"),
    ]
    assert task.output().columns() == task.input().columns()
    build(large := shop().Large(how))
    assert held(large.output()) == [(1, True), (None, None)]


def test_a_raw_file_is_text_until_its_columns_are_declared(shop):
    Path("orders.csv").write_text("Order ID;Note\n1;007\n;x\n")
    build(task := shop(ORDERS).Get())
    assert task.output().to_pandas()["Note"].tolist() == ["007", "x"]
    assert task.output().to_pandas({"order_id": "BIGINT"})["order_id"].tolist() == [1, pd.NA]
    with pytest.raises(etl.EtlError, match="row 3: Note is 'x', which is not a valid INTEGER"):
        task.output().to_arrow({"note": "INTEGER"})


def load_frame(shop, expression):
    code = f"""
    import pandas as pd
    from decimal import Decimal

    class Frame(etl.LoadTask):
        def output(self):
            return self.table("frame")

        def build(self):
            self.replace({expression})
    """
    return shop(code).Frame()


def test_a_frame_of_pandas_own_types_is_loaded(shop):
    frame = (
        "pd.DataFrame({'k': ['a', 'b'], 'x': [1.5, float('nan')], 'd': [Decimal('1.10'), None]})"
    )
    build(task := load_frame(shop, f"{frame}.set_index('k')"))
    assert held(task.output()) == [("a", 1.5, Decimal("1.10")), ("b", None, None)]
    assert task.output().columns()["d"] == "DECIMAL(38,2)"


@pytest.mark.parametrize(
    ("rows", "message"), [("pd.DataFrame({'v': [1, 'x']})", "column v"), ("[1]", "not as list")]
)
def test_what_cannot_be_loaded_is_named(shop, rows, message):
    [error] = attempt(load_frame(shop, rows)).errors
    assert isinstance(error, etl.EtlError) and message in str(error)
