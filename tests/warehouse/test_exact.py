"""A value arrives exact, or is refused or quarantined."""

from decimal import Decimal
from pathlib import Path

import pandas
import pyarrow
import pytest

from etl import EtlError, Rows
from etl.core import duck
from tests.support.running import attempt, build
from tests.warehouse.loading import held, load, tuples

STAGED = """
class Get(etl.Download):
    def address(self):
        return "in.csv"

    def output(self):
        return self.raw("in.csv")

class Totals(etl.SqlTask):
    columns = {"account": "VARCHAR", "nanos": "BIGINT"}

    def requires(self):
        return Get()

class Load(etl.LoadTask):
    def requires(self):
        return Totals()

    def output(self):
        return self.table("totals")
"""
LONGEST = 10**38 - 1


@pytest.fixture
def staged(shop):
    def write(query):
        Path("in.csv").write_text(f"account,nanos\nA,{2**53}\nA,1\nB,3\n")
        module = shop(STAGED)
        Path(module.__file__).with_name("totals.sql").write_text(query)
        return module.Load()

    return write


def test_sums_of_integers_keep_their_digits(staged, warehouse_url):
    task = staged(
        "SELECT account, sum(nanos) AS a, count_if(nanos > 0) AS b FROM source GROUP BY 1"
    )
    build(task)
    assert repr(held(task.output())) == repr([("A", 2**53 + 1, 2), ("B", 3, 1)])


def test_every_type_of_duckdb_is_staged_and_loaded_as_it_is(staged, warehouse_url):
    cases = {
        f"{-LONGEST}::HUGEINT": -LONGEST,
        f"{LONGEST}::UHUGEINT": LONGEST,
        f"{2**64 - 1}::UBIGINT": 2**64 - 1,
        f"{2**32 - 1}::UINTEGER": 2**32 - 1,
        "65535::USMALLINT": 65535,
        "255::UTINYINT": 255,
        "(-128)::TINYINT": -128,
        f"'{10**50}'::BIGNUM": str(10**50),
        f"[{LONGEST}::HUGEINT]": f"[{LONGEST}]",
        f"[{LONGEST}]::HUGEINT[1]": f"[{LONGEST}]",
        f"{{'HUGEINT': [{LONGEST}::HUGEINT]}}": f'{{"HUGEINT":[{LONGEST}]}}',
        f"MAP {{'a': {LONGEST}::HUGEINT}}": f'{{"a":{LONGEST}}}',
        "0.5::FLOAT": 0.5,
        "INTERVAL '1 month 2 days 1000 hours 0.001 seconds'": "1 month 2 days 1000:00:00.001",
        "'12:00:00.123456789'::TIME_NS": "12:00:00.123456789",
        "make_timestamp_ns(1000)": pandas.Timestamp(1000),
        "'1970-01-01 01:00:00+01'::TIMESTAMPTZ_NS": pandas.Timestamp(0),
        "'1970-01-01 00:00:01'::TIMESTAMP_S": pandas.Timestamp(10**9),
        "'0101'::BIT": "0101",
        "'b'::ENUM('a', 'b')": "b",
        "7::UNION(n INT, t TEXT)": "7",
        "1.10::VARIANT": "1.10",
        "'{\"a\":1.10}'::JSON": '{"a":1.10}',
    }
    task = staged(f"SELECT {', '.join(f'{sql} AS c{n}' for n, sql in enumerate(cases))}")
    build(task)
    assert dict(zip(cases, held(task.output())[0], strict=True)) == cases


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (f"{10**38}::HUGEINT", "x holds an integer of more than 38 digits"),
        ("make_timestamp_ns(1001)", "x holds nanoseconds"),
        ("INTERVAL 1 MICROSECOND", "x holds an interval"),
        ("INTERVAL 2000 HOURS", "x holds an interval"),
    ],
)
def test_a_value_that_would_be_altered_is_refused(staged, value, message):
    assert message in attempt(staged(f"SELECT {value} AS x")).error


def test_a_sum_of_more_than_38_digits_is_not_rounded(table):
    load(table, f"SELECT unnest([{LONGEST}, 2]::HUGEINT[]) AS n")
    query = "SELECT sum(n) FROM things"
    if str(table.warehouse).endswith(".duckdb"):
        with pytest.raises(EtlError, match="Overflow"):
            table.warehouse.query(query)
    else:
        assert tuples(table.warehouse.query(query)) == [(LONGEST + 2,)]


def test_long_numbers_of_a_frame_keep_their_digits(tmp_path):
    wide = pyarrow.array([Decimal("12345678901234567890.12")], pyarrow.decimal256(60, 2))
    frames = [pandas.DataFrame({"x": [LONGEST, None]}, dtype=object), pyarrow.table({"x": wide})]
    with duck.connect() as db:
        found = [db.execute(Rows.arrow(rows, tmp_path).sql).fetchall() for rows in frames]
    assert found == [[(LONGEST,), (None,)], [(wide[0].as_py(),)]]
    with pytest.raises(EtlError, match="at most 38 digits"):
        Rows.arrow(pandas.DataFrame({"x": [10**40]}), tmp_path)
