import json
import subprocess
import sys
from datetime import date
from pathlib import Path

import duckdb
import pytest
from pydantic import ValidationError

import etl
from etl import stage
from etl.core import duck
from etl.sources import tables
from tests.support.running import attempt, build

HEADER = "Order ID,Amount,State\n"


def orders(*lines, good=0):
    more = [f"{1000 + n},1.50,CA" for n in range(good)]
    Path("orders.csv").write_text(HEADER + "".join(f"{line}\n" for line in (*lines, *more)))


def staged(task, columns="*"):
    return duckdb.sql(f"SELECT {columns} FROM {duck.parquet(task.output())}").fetchall()


def quarantined(columns="source_row, reason, original"):
    return duckdb.sql(f"SELECT {columns} FROM ({stage.quarantined_rows()})").fetchall()


def test_clean_rows_are_loaded_and_a_rerun_does_nothing(pipeline):
    shop = pipeline('unique("order_id"), not_null("amount"), row_count(2)')
    orders("1,2.50,CA", "2,3,NA")
    build(shop.LoadOrders())
    table = shop.LoadOrders().output()
    assert table.warehouse.query("SELECT * FROM orders").to_pydict() == {
        "order_id": [1, 2],
        "amount": [2.5, 3],
        "state": ["CA", "NA"],
    }
    assert (table.facts["rows_read"], table.facts["rows_quarantined"]) == (2, 0)
    assert quarantined() == []
    assert build(shop.LoadOrders()).built == []


@pytest.mark.parametrize(
    "query",
    [
        "SELECT * FROM source",
        "SELECT order_id, amount, lower(state) AS state FROM source WHERE amount <> $minimum; -- é",
        "WITH a AS (FROM source) SELECT order_id, amount, state FROM a ORDER BY order_id",
        "SELECT s.* FROM source s LEFT JOIN source t ON t.order_id = -s.order_id ORDER BY 1",
    ],
)
def test_bad_rows_keep_their_values_place_and_reason(pipeline, query):
    checks = 'unique("order_id").quarantine(), between("amount", 0, 10).quarantine()'
    shop = pipeline(checks, query)
    orders("1,-2.5,CA", "", "1,2,CA", "1,3,NY", "2,free,CA", "3,4", good=100)
    build(task := shop.StageOrders())

    def original(*values):
        return dict(zip(HEADER.strip().split(","), values, strict=True))

    assert [(row, reason, json.loads(text)) for row, reason, text in quarantined()] == [
        (2, "amount is '-2.50', which breaks between(amount, 0, 10)", original("1", "-2.5", "CA")),
        (5, "order_id is '1', which breaks unique(order_id)", original("1", "3", "NY")),
        (6, "Amount is 'free', which is not a valid DECIMAL(10,2)", original("2", "free", "CA")),
        (
            7,
            "the header has 3 fields and this row has 2. "
            "To read the missing ones as NULL, state etl.Spelling(pad_short_rows=True)",
            {"_text": "3,4"},
        ),
    ]
    [(label, file)] = quarantined("DISTINCT task, source_file")
    assert (label, Path("data", file).read_text()) == (str(task), Path("orders.csv").read_text())
    assert staged(task, "order_id, amount")[:2] == [(1, 2), (1000, 1.5)]
    assert len(staged(task)[0]) == 3
    facts = task.output().facts
    assert (facts["rows_read"], facts["rows_quarantined"], len(staged(task))) == (105, 4, 101)
    assert [(check["failed"], check["passed"]) for check in facts["checks"]] == [
        (1, False),
        (1, False),
        (4, True),
    ]


@pytest.mark.parametrize(
    ("query", "rows"),
    [
        ("SELECT DISTINCT * FROM source", [(1, 2, "CA")]),
        ("FROM source UNION FROM source", [(1, 2, "CA")]),
        ("SELECT amount, len(json_keys(to_json(s))) FROM source s", [(2, 3), (2, 3)]),
        ("SELECT amount, _row AS line FROM source ORDER BY line DESC", [(2, 3), (2, 2)]),
    ],
)
def test_tracing_a_bad_row_does_not_change_what_the_query_means(pipeline, query, rows):
    shop = pipeline('between("amount", 0).quarantine()', query)
    orders("1,2,CA", "1,2,CA", "2,-1,CA")
    build(shop.StageOrders())
    assert staged(shop.StageOrders()) == rows
    assert len(quarantined()) == 1


def test_parameters_are_values_and_never_sql(pipeline):
    more = """
    class PickOrders(StageOrders):
        text = luigi.Parameter()
        day = luigi.DateParameter()
    """
    query = (
        "SELECT 'é😀 $text;' AS a, /* $no; */ $text AS \"$b\", $day + 1, 1-$minimum FROM source;"
    )
    orders(good=1)
    text = "'; DROP VIEW source; -- $day \\"
    build(task := pipeline(query=query, more=more).PickOrders(-1, text, date(2024, 2, 28)))
    assert staged(task) == [("é😀 $text;", text, date(2024, 2, 29), 2)]


def test_vetting_fails_as_staging_would_and_keeps_nothing(pipeline):
    more = """
    class VetOrders(FetchOrders):
        def verify(self, path):
            vet(self, tables.read(path, self.scratch).typed({"amount": "INTEGER"}))
    """
    task = pipeline(more=more).VetOrders(source="orders.csv")
    orders(good=2)
    assert "row 2: Amount is '1.50'" in attempt(task).error
    orders("1,2,CA", "1,x,CA")
    build(task)
    assert "checks" not in task.output().facts
    assert not Path("data/quarantine").exists()


def test_a_row_that_is_a_sum_is_quarantined_with_its_own_values(pipeline):
    query = "SELECT state, sum(amount) AS total FROM source GROUP BY ALL"
    shop = pipeline('satisfies("total > 0", "positive").quarantine()', query)
    orders("1,-2,NY", "2,1,NY", "3,1,CA")
    build(shop.StageOrders())
    assert staged(shop.StageOrders()) == [("CA", 1)]
    assert quarantined() == [(None, "the row breaks positive", '{"state":"NY","total":"-1.00"}')]


@pytest.mark.parametrize(
    ("check", "message"),
    [
        ('not_null("state", "amount")', "row 3: state is 'WE' and amount is NULL"),
        ('unique("order_id")', "row 3: order_id is '1', which breaks unique(order_id)"),
        ('between("amount", low=3)', "broken by 1 of 2 rows"),
        ('accepted("state", ["CA", "O\'R"])', "row 3: state is 'WE'"),
        ('satisfies("amount < order_id -- small")', "row 2: the row breaks satisfies"),
        ("row_count(3)", "there are 2 rows, and should be at least 3"),
        ("row_count(at_most=1)", "should be at most 1"),
        ('not_null("zip")', "needs a column zip, and the columns are: order_id, amount, state"),
        ('satisfies("zip > 0")', "The check satisfies(zip > 0) cannot be run"),
        ('satisfies("zip >")', "The check satisfies(zip >) cannot be run"),
    ],
)
def test_a_failed_check_says_why_and_publishes_nothing(pipeline, check, message):
    shop = pipeline(check)
    orders("1,2,CA", "1,,WE")
    assert message in attempt(shop.LoadOrders()).error
    assert not shop.StageOrders().output().path.exists()


def test_null_passes_all_but_not_null(pipeline):
    checks = 'unique("amount"), unique("state", "amount"), between("amount", 5), '
    shop = pipeline(checks + 'accepted("amount", [5]), satisfies("amount > 0")')
    orders("1,,CA", "2,,CA")
    build(shop.StageOrders())
    assert len(staged(shop.StageOrders())) == 2


def test_a_warning_is_recorded_and_loads_every_row(pipeline):
    shop = pipeline('accepted("state", ["CA"]).warn(), row_count(9).warn()')
    orders("1,2,WE", good=2)
    build(task := shop.StageOrders())
    assert len(staged(task)) == 3
    assert task.output().facts["checks"][:2] == [
        {"check": "accepted(state)", "action": "warn", "failed": 1, "passed": False},
        {"check": "row_count(9, None)", "action": "warn", "failed": 0, "passed": False},
    ]


def test_too_many_bad_rows_leave_the_last_good_table(pipeline):
    shop = pipeline()
    orders("1,x,CA", good=2)
    build(shop.LoadOrders())
    orders("1,\x1b[2J,CA", "2,y,CA", good=20)
    error = attempt(shop.LoadOrders()).error
    assert "2 of 22 rows are bad, which is more than 5%" in error
    assert r"row 2: Amount is '\x1b[2J'" in error
    assert shop.LoadOrders().output().warehouse.query("FROM orders").num_rows == 2
    assert len(quarantined()) == 1


def test_a_shrink_is_refused_until_it_is_allowed(pipeline, monkeypatch):
    shop = pipeline("shrinks_at_most(0.2)")
    for count in (10, 8):
        orders(good=count)
        build(shop.StageOrders())
    orders(good=6)
    for _ in range(2):
        error = attempt(shop.StageOrders()).error
        assert "8 rows would shrink to 6" in error
        assert "ETL_ALLOW_SHRINK=StageOrders" in error
    with monkeypatch.context() as once:
        once.setenv("ETL_ALLOW_SHRINK", "Other,StageOrders")
        build(shop.StageOrders())
    assert build(shop.StageOrders()).built == []
    with pytest.raises(etl.EtlError, match="100 rows would shrink to 79"):
        stage.guard_shrinkage(shop.StageOrders(), 100, 79)


def test_an_edited_query_is_staged_again_and_the_same_rows_go_no_further(pipeline):
    shop = pipeline()
    orders(good=3)
    build(shop.LoadOrders())
    Path("stage_orders.sql").write_text("SELECT order_id, amount, state FROM source")
    assert build(shop.LoadOrders()).built == ["StageOrders"]
    Path("stage_orders.sql").write_text("SELECT order_id FROM source")
    assert build(shop.LoadOrders()).built == ["LoadOrders", "StageOrders"]


@pytest.mark.parametrize(
    ("query", "checks"),
    [
        ("FROM source", ""),
        ("FROM source", 'satisfies("order_id % 100 > 0").quarantine()'),
        ("SELECT order_id % 50000 AS k, sum(x) FROM source GROUP BY k", ""),
    ],
)
def test_large_results_are_the_same_bytes_each_time(pipeline, monkeypatch, query, checks):
    shop = pipeline(checks, query)
    duckdb.sql(
        "COPY (SELECT range AS order_id, 1 AS amount, range / 7 AS x FROM range(700000)) "
        "TO 'orders.csv' (FORMAT parquet, ROW_GROUP_SIZE 20000)"
    )
    monkeypatch.setenv("ETL_FORCE", "StageOrders")
    contents = set()
    for _ in range(3):
        assert "StageOrders" in build(shop.StageOrders()).built
        contents.add(shop.StageOrders().output().path.read_bytes())
    assert len(contents) == 1
    if checks:
        ids = staged(shop.StageOrders(), "order_id")
        assert ids == [(number,) for number in range(700_000) if number % 100]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (None, "needs a query in stage_orders.sql"),
        ("SELECT 1; SELECT 2", "must be one SELECT"),
        ("SELECT $day", "uses $day, and the parameters are: $minimum"),
        ("SELECT price FROM source", "SELECT price FROM source"),
        ("SELECT amount, 1 AS Amount FROM source", "two columns named amount"),
    ],
)
def test_mistakes_in_the_query_are_named(pipeline, query, message):
    orders(good=1)
    assert message in attempt(pipeline(query=query).StageOrders()).error


def test_a_dict_of_inputs_gives_a_view_each(pipeline):
    more = """
    class JoinOrders(SqlTask):
        def requires(self):
            return {"typed": StageOrders(), "raw": FetchOrders(source="orders.csv")}
    """
    Path("join_orders.sql").write_text(
        "SELECT t.amount, r.amount AS text FROM typed t JOIN raw r USING (state)"
    )
    orders("1,02.5,CA")
    build(task := pipeline(more=more).JoinOrders())
    assert staged(task) == [(2.5, "02.5")]


INCREMENTAL = """
from pathlib import Path

class FetchSales(etl.Fetch):
    def output(self):
        return self.batches("sales.csv")

    def request(self):
        return Path("orders.csv").read_text()

    def source_id(self):
        return "the shop"

    def fetch(self):
        self.output().draft.write_text(self.request())
        self.output().add({})

class LoadSales(etl.StageTask, etl.LoadTask):
    modes = ("replace", "append")

    def requires(self):
        return FetchSales()

    def output(self):
        return self.table("sales")

    def depends_on(self):
        return {"type": Path("type").read_text()}

    def build(self):
        (new,), kept = self.new_batches(self.input())
        table = tables.read([batch.path for batch in new], self.scratch)
        typed = table.typed({"amount": self.depends_on()["type"]})
        staged = self.stage(typed, checks=[quarantined_at_most(1)], accumulate=kept)
        (self.append if kept else self.replace)(staged)
"""


def test_an_incremental_quarantine_accumulates_and_is_rebuilt_with_the_table(pipeline):
    load = pipeline(more=INCREMENTAL).LoadSales()
    Path("type").write_text("INTEGER")

    def state():
        build(load)
        amounts = [amount for (amount,) in quarantined("original ->> 'Amount'")]
        return amounts, load.output().warehouse.query("FROM sales").num_rows

    for amount in ("1.5", "2", "x"):
        orders(f"1,{amount},CA", "2,7,CA")
        last = state()
    assert last == (["1.5", "x"], 4)
    # As after a kill between the table's commit and the quarantine's.
    load.quarantine.path.unlink()
    assert state() == last
    Path("type").write_text("DOUBLE")
    assert state() == (["x"], 5)


def test_a_quarantine_from_a_later_release_is_refused():
    Path("data/quarantine").mkdir(parents=True)
    duckdb.sql("COPY (SELECT 1) TO 'data/quarantine/q.parquet' (KV_METADATA {etl_quarantine: '2'})")
    with pytest.raises(etl.EtlError, match="Upgrade etl"):
        stage.quarantined_rows()


@pytest.mark.parametrize(
    ("setting", "check"),
    [
        ({"not_null": "id"}, stage.not_null("id")),
        ({"unique": ["a", "b"], "action": "warn"}, stage.unique("a", "b").warn()),
        ({"between": "d", "low": date(2020, 1, 1)}, stage.between("d", date(2020, 1, 1))),
        (
            {"accepted": "s", "values": ["1", 2], "action": "quarantine"},
            stage.accepted("s", ["1", 2]).quarantine(),
        ),
        ({"satisfies": "a < b", "name": "order"}, stage.satisfies("a < b", "order")),
        ({"row_count": 5, "high": 9}, stage.row_count(5, 9)),
        ({"shrinks_at_most": 0}, stage.shrinks_at_most(0.0)),
        ({"quarantined_at_most": 0.5}, stage.quarantined_at_most(0.5)),
    ],
)
def test_checks_in_settings(setting, check):
    assert stage.CheckSetting(**setting).check() == check


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({}, "exactly one of"),
        ({"unique": "a", "not_null": "a"}, "exactly one of"),
        ({"unique": "a", "low": 1}, "unique takes no low"),
        ({"accepted": "a"}, "at least one value"),
        ({"between": "a"}, "needs a low end"),
        ({"shrinks_at_most": 20}, "between 0 and 1"),
        ({"row_count": 1, "action": "quarantine"}, "only warn or fail"),
    ],
)
def test_mistakes_in_a_check_setting(setting, message):
    with pytest.raises(ValidationError, match=message):
        stage.CheckSetting(**setting)


def test_importing_is_light():
    code = "import sys, etl.stage; print({'duckdb', 'pyarrow', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_checks_of_the_class_judge_a_source_with_no_batch_yet():
    class StageNothing(etl.StageTask):
        checks = [etl.row_count(1)]

        def output(self):
            return self.staged("nothing.parquet")

        def build(self):
            self.stage(tables.read([], self.scratch).typed({"n": "INT"}), to=self.output().draft)

    assert "there are 0 rows" in attempt(StageNothing()).error
