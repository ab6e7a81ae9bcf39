"""The Tables page, without a browser."""

import shlex
import time
from datetime import date, timedelta

import pytest

import etl
from etl.dashboard import reading
from etl.operate import runs, stale_check
from tests.dashboard.market import MARKUP, deliver, write_pipeline
from tests.dashboard.viewing import checked, markup, notices, opened, tiles
from tests.support.forking import succeeds
from tests.support.running import wait_until


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    """The test in a browser has the real check, which takes a new process."""
    monkeypatch.setattr(reading, "FRESH_FOR", timedelta(0))
    monkeypatch.setattr(reading, "PATIENCE_SECONDS", 60)

    def finds_nothing(tables):
        results, now = dict.fromkeys(tables, stale_check.TableResult()), time.time()
        return stale_check.StaleCheck(results, [], now, now, runs.activity())

    monkeypatch.setattr(stale_check, "check", finds_nothing)


def frame_with(app, column):
    return next(table.value for table in app.dataframe if column in table.value)


def load_sales(*lines):
    write_pipeline("market")
    deliver("market", date(2024, 1, 1), *lines)
    succeeds("run", "market:LoadSales", "--day", "2024-01-01")


def test_every_table_of_the_demo_shows_the_rows_that_it_holds(demo):
    app, warehouse = opened("tables"), etl.Warehouse.of("any")
    listed = dict(app.dataframe[0].value[["table", "rows"]].itertuples(index=False))
    assert listed == {name: warehouse.count(name, {}) for name in warehouse.tables()}
    for name, rows in listed.items():
        app.selectbox(key="table").select(name)
        assert tiles(checked(app))["Rows"] == f"{rows:,}"
        assert list(frame_with(app, "type")["column"]) == list(warehouse.columns(name))
        assert name != "taxi_trips" or app.text[0].value == "FetchTrips, LoadTrips"


def test_a_table_has_its_checks_nulls_and_quarantined_rows(warehouse_url):
    load_sales("tea,1", "tea,2", ",3", "jam,")
    app = opened("tables", table="market_sales")
    assert (tiles(app)["Rows"], tiles(app)["Quarantined"]) == ("3", "1")
    outcomes = dict(frame_with(app, "outcome")[["check", "outcome"]].itertuples(index=False))
    assert (outcomes["not_null(amount)"], outcomes["unique(item)"]) == ("quarantined", "warned")
    assert frame_with(app, "nulls").set_index("column")["nulls"]["item"] == 1
    assert sorted(frame_with(app, "amount")["amount"]) == ["1", "2", "3"]
    assert "jam" in frame_with(app, "original")["original"][0]


@pytest.mark.parametrize("warehouse_url", ["duckdb", "postgresql"], indirect=True)
def test_a_view_is_never_run_and_a_dropped_table_is_still_listed(outsider):
    load_sales("tea,1")
    name = "x'; <b>*y*</b>"
    outsider(f'CREATE VIEW "{name}" AS SELECT CAST(\'{MARKUP}\' AS VARCHAR) AS "a""b"')
    outsider("DROP TABLE market_sales")
    app = opened("tables", table=name)
    assert list(frame_with(app, "type")["column"]) == ['a"b']
    assert MARKUP in succeeds(*shlex.split(app.code[0].value)[1:])

    app = opened("tables", table="market_sales")
    assert notices(app) == ["market_sales is lost from the warehouse. Run:"]
    assert "1 missing" in markup(app)
    assert not tiles(app) and not app.text


def test_the_overview_and_a_table_share_one_stale_check_and_its_error_is_shown(monkeypatch):
    checks = []

    def fails(tables):
        checks.append(tables)
        results, now = dict.fromkeys(tables, stale_check.TableResult(error="Broken.")), time.time()
        return stale_check.StaleCheck(results, [], now, now, runs.activity())

    load_sales("tea,1")
    monkeypatch.setattr(stale_check, "check", fails)
    opened("overview")
    app = opened("tables", table="market_sales")
    [notice] = wait_until(lambda: notices(checked(app)))
    assert notice == "Cannot tell which partitions of market_sales are stale. Broken."
    assert "? stale" in markup(app)
    assert checks == [{("market", "market_sales")}]


def test_a_page_keeps_its_figures_while_a_load_holds_duckdb(monkeypatch):
    load_sales("tea,1")
    app = opened("tables", table="market_sales")
    monkeypatch.setattr(reading, "PATIENCE_SECONDS", 0.05)
    with etl.Warehouse.of("market")._session(write=True):
        assert "The warehouse is busy" in markup(checked(app))
        assert list(frame_with(app, "amount")["amount"]) == ["1"]


def test_a_warehouse_that_cannot_be_read_leaves_the_others(monkeypatch, tmp_path):
    load_sales("tea,1")
    (tmp_path / "other.duckdb").write_text("no database")
    monkeypatch.setenv("ETL_TAXI__WAREHOUSE", "duckdb:///other.duckdb")
    app = opened("tables", faults=True)
    assert "other.duckdb" in notices(app)[0]
    assert list(app.dataframe[0].value["table"]) == ["market_sales"]
