"""Whatever gives rows gives `etl.Rows`, and whatever takes rows takes them."""

from decimal import Decimal
from pathlib import Path

import pandas
import pytest

import etl
from etl.sources import tables
from etl.stage import write_csv
from tests.support.running import attempt, build

COLUMNS = {"id": "BIGINT", "total": "DECIMAL(8,2)"}


class LoadAsRead(etl.LoadTask):
    def output(self):
        return self.table("orders")

    def build(self):
        self.replace(tables.read(sorted(Path().glob("*.csv")), self.scratch).typed(COLUMNS))


class LoadChecked(LoadAsRead):
    primary_key = "id"
    checks = [etl.quarantined_at_most(0.5)]


class LoadStaged(etl.StageTask, LoadAsRead):
    checks = [etl.between("id", 1, 2).quarantine(), etl.quarantined_at_most(0.5)]
    given = None

    def build(self):
        self.replace(self.stage(self.given))


def loaded(task):
    return sorted(tuple(row.values()) for row in task.output().to_arrow().to_pylist())


def test_the_rows_of_a_file_can_be_queried_and_written(tmp_path):
    Path("a.csv").write_text("ID;Total\n1;2,50\n2;4,00\n")
    orders = tables.read("a.csv", tmp_path).typed(COLUMNS)

    assert isinstance(orders, etl.Rows)
    write_csv(etl.Rows.of("SELECT sum(total) AS total FROM orders", orders=orders), "sum.txt")
    assert Path("sum.txt").read_text() == "total\n6.50\n"


def test_a_load_with_no_checks_names_a_row_that_cannot_be_read():
    Path("a.csv").write_text("id,total\n1,2.50\n")
    build(LoadAsRead())
    Path("a.csv").write_text("id,total\n1,3.50\n2,much\n")

    [error] = attempt(LoadAsRead()).errors
    assert "a.csv, row 3" in str(error)
    assert loaded(LoadAsRead()) == [(1, Decimal("2.50"))]


def test_a_load_with_checks_keeps_each_rows_file_and_number():
    Path("a.csv").write_text("id,total\n1,2.50\n2,much\n3,1\n")
    Path("b.csv").write_text("id,total\n3,9\n")
    build(LoadChecked())

    assert loaded(LoadChecked()) == [(1, Decimal("2.50")), (3, 9)]
    [bad] = LoadChecked().quarantine.to_arrow().to_pylist()
    assert (Path(bad["source_file"]).name, bad["source_row"]) == ("a.csv", 3)


@pytest.mark.parametrize(
    "given", [etl.Rows("SELECT unnest([1, 2, 3]) AS id"), pandas.DataFrame({"id": [1, 2, 3]})]
)
def test_any_rows_can_be_staged(given, monkeypatch):
    monkeypatch.setattr(LoadStaged, "given", property(lambda _: given))
    build(LoadStaged())

    assert loaded(LoadStaged()) == [(1,), (2,)]
    assert [bad["source_row"] for bad in LoadStaged().quarantine.to_arrow().to_pylist()] == [3]
