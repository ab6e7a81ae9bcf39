"""What is known of a table from its receipts: its neighbours, and the states of its partitions."""

import textwrap
import time
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import luigi
from hypothesis import given
from hypothesis import strategies as st

import etl
from etl.core.receipt import Receipt, Recipe
from etl.operate import dependencies, runs, stale_check
from etl.operate.dependencies import Graph, Neighbours
from etl.operate.partition_states import Failure, partitions_of, unresolved_failures
from etl.operate.quarantined import quarantine_among
from etl.operate.tables import StoredTable, tables_in
from etl.warehouse.prepared_load import partition_key
from tests.support.forking import fails, succeeds
from tests.support.projects import HEADER

LOADED = datetime(2025, 1, 1, tzinfo=UTC)
LATER = LOADED + timedelta(1)

SHOP = """
    class Fetch(etl.Fetch):
        def output(self):
            return self.raw("sales.csv")

        def request(self):
            return "sales"

        def fetch(self):
            self.output().write_text(Path("sales.csv").read_text())

    class Stage(etl.StageTask):
        checks = [etl.not_null("amount").quarantine()]

        def requires(self):
            return Fetch()

        def output(self):
            return self.staged("sales.parquet")

        def build(self):
            self.input().to_pandas().to_parquet(self.output())

    class Load(etl.LoadTask):
        def requires(self):
            return Stage()

        def output(self):
            return self.table("sales")

    class Total(etl.LoadTask):
        def requires(self):
            return Load()

        def output(self):
            return self.table("total")

        def build(self):
            self.replace(self.output().warehouse.query("SELECT count(*) AS n FROM sales"))

    class Summary(etl.Task):
        def requires(self):
            return Total()

        def output(self):
            return self.report("summary.txt")

        def build(self):
            self.output().write_text(str(self.input().count()))
"""


def table_of(*partitions):
    """Each is its values, and the parameters of its task."""
    receipts = {}
    for values, options in partitions:
        label = ", ".join(f"{name}={text}" for name, text in options.items() if name != "source")
        stored = {"partition": values, "rows": 1}
        receipts[partition_key(values)] = Receipt(
            Recipe(f"Load({label})"), LOADED, stored=stored, builder=["shop", "Load", options]
        )
    return StoredTable(None, "sales", "", receipts, [], exists=True)


def states(table, *failed, at=LATER):
    found = partitions_of(table, [Failure(task, at, "no", "shop", "run") for task in failed])
    return {each.name: each.state for each in found.each}


def months(*pairs):
    return table_of(*(({"c": c, "m": f"{m}-01"}, {"month": m, "color": c}) for c, m in pairs))


def test_a_table_knows_the_tasks_and_tables_on_each_side_and_the_quarantine_upstream():
    Path("shop.py").write_text(HEADER + textwrap.dedent(SHOP))
    Path("sales.csv").write_text("item,amount\ntea,1\njam,\n")
    succeeds("run", "shop:Summary")
    sales, total = tables_in(etl.Warehouse.of("shop"))
    graph = Graph([*dependencies.file_outputs(), *sales.outputs, *total.outputs])
    upstream = graph.upstream([("shop", "Load()")])
    assert graph.before("sales", upstream) == Neighbours(["Load", "Stage", "Fetch"], [])
    assert graph.after("sales") == Neighbours(["Total"], ["total"])
    assert graph.before("total", [("shop", "Total()")]) == Neighbours(["Total"], ["sales"])
    assert graph.after("total") == Neighbours(["Summary"], [])

    def quarantined(task):
        upstream = graph.upstream([("shop", task)])
        return quarantine_among(output for each in upstream for output in graph.outputs[each]).rows

    assert (quarantined("Load()"), quarantined("Total()")) == (1, 0)


def test_a_failure_stands_until_the_same_run_succeeds():
    Path("shop.py").write_text(HEADER + textwrap.dedent(SHOP))
    fails("run", "shop:Load")
    tasks = [("shop", "Load()"), ("shop", "Fetch()")]
    assert [failure.task for failure in unresolved_failures(tasks)] == ["Fetch()"]
    assert unresolved_failures([("shop", "Total()")]) == []
    assert unresolved_failures([("other", "Fetch()")]) == []
    Path("sales.csv").write_text("item,amount\ntea,1\n")
    succeeds("run", "shop:Load")
    assert unresolved_failures(tasks) == []

    Path("shop.py").write_text("1 / 0")
    found = stale_check.check([("shop", "sales"), ("other", "absent")]).tables
    assert "division by zero" in found["shop", "sales"].error
    assert found["other", "absent"] == stale_check.TableResult()


def test_a_stale_check_is_repeated_after_an_edit_or_a_run_that_may_change_its_answer():
    def made(seconds_ago, **stale):
        at, tables = time.time() - seconds_ago, {("shop", "sales"): stale_check.TableResult(stale)}
        return stale_check.StaleCheck(tables, ["."], at, at, runs.activity())

    clean, older, with_stale = made(5), made(100), made(5, key="time")
    assert [each.is_outdated() for each in (clean, older, with_stale)] == [False] * 3
    assert made(700).is_outdated()
    runs.record_failure("shop", datetime.now(UTC), "Down")
    assert [each.is_outdated() for each in (clean, older, with_stale)] == [False, True, True]
    Path("shop.sql").touch()
    assert clean.is_outdated()


def test_each_series_has_its_own_gaps_and_failures():
    table = months(("green", "2023-12"), ("green", "2024-02"), ("yellow", "2024-02"))
    failed = "Fetch(month=2024-04, color=yellow)", "Load(month=2024-02, color=green)", "Zones()"
    assert states(table, *failed) == {
        "green 2023-12": "present",
        "green 2024-01": "missing",
        "green 2024-02": "failed",
        "yellow 2024-02": "present",
        "yellow 2024-03": "missing",
        "yellow 2024-04": "failed",
    }


def test_a_failure_before_the_load_is_over():
    table, earlier = months(("green", "2024-02")), LOADED - timedelta(1)
    assert states(table, "Load(month=2024-02, color=green)", at=earlier) == {
        "green 2024-02": "present"
    }


def test_partitions_that_are_no_periods_have_no_gaps():
    shops = table_of(*(({"shop": n}, {"shop": str(n)}) for n in (1001, 1005)))
    assert states(shops, "Fetch(shop=7, page=2)") == {
        "1001": "present",
        "1005": "present",
        "7": "failed",
    }
    assert states(table_of(({}, {})), "Fetch(page=2)") == {"": "failed"}


def test_a_class_that_loads_several_tables_fails_only_the_one_that_it_was_for():
    table = table_of(({}, {"dataset": "cases", "day": "2024-01-01"}))
    assert states(table, "Load(dataset=other, day=2024-01-02)") == {"": "present"}
    assert states(table, "Load(dataset=cases, day=2024-01-02)") == {"": "failed"}


def test_mondays_are_weeks():
    mondays = ["2024-01-01", "2024-01-08", "2024-01-22"]
    found = states(table_of(*(({"week": day}, {"day": day}) for day in mondays)))
    assert found == dict.fromkeys(mondays, "present") | {"2024-01-15": "missing"}


def test_a_backfill_is_not_offered_the_file_that_one_month_was_imported_from():
    pairs = [({"m": f"{m}-01"}, {"month": m, "source": "a.csv"}) for m in ("2024-01", "2024-03")]
    assert partitions_of(table_of(*pairs), []).each[1].options == {"month": "2024-02"}


@given(
    st.sampled_from(["Year", "Month", "Date", "DateHour"]),
    st.datetimes(datetime(1990, 1, 1), datetime(2040, 1, 1)),
    st.sets(st.integers(2, 70)),
)
def test_the_gaps_are_the_periods_that_luigi_counts_between_the_ends(kind, first, places):
    parameter = getattr(luigi, f"{kind}Parameter")()
    periods: list[date] = [parameter.normalize(first)]
    places |= {0, 1}
    while len(periods) <= max(places):
        periods.append(parameter.next_in_enumeration(periods[-1]))
    held = [
        ({"at": str(periods[n])}, {kind.lower(): parameter.serialize(periods[n])}) for n in places
    ]
    assert states(table_of(*held)) == {
        parameter.serialize(period): "present" if n in places else "missing"
        for n, period in enumerate(periods)
    }
