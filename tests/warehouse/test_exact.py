"""A value arrives exact, or is refused or quarantined."""

import csv
import json
import random
import textwrap
import uuid
from collections import Counter
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from etl import EtlError, Rows
from etl.core import duck
from etl.warehouse.portable import portable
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


def test_a_file_with_a_decimal_of_more_than_38_digits_is_not_loaded_as_floats():
    wide = pyarrow.array([Decimal("1.10")], pyarrow.decimal256(60, 2))
    pyarrow.parquet.write_table(pyarrow.table({"x": wide}), "wide.parquet")
    with duck.connect() as db, pytest.raises(EtlError, match="more than 38 digits"):
        portable(Rows.parquet("wide.parquet"), db)


def test_a_frames_nanoseconds_are_rounded_where_that_is_declared(shop):
    code = """
        import pandas

        class Load(etl.LoadTask):
            columns = {"at": etl.Column("TIMESTAMP", round=True)}

            def output(self):
                return self.table("times")

            def build(self):
                self.replace(pandas.DataFrame({"at": pandas.to_datetime([1001], unit="ns")}))
    """
    build(task := shop(textwrap.dedent(code)).Load())
    assert held(task.output()) == [(datetime(1970, 1, 1, microsecond=1),)]


# Random values of every type, through every format

ROUND_TRIP = """
class Get(etl.Download):
    name = luigi.Parameter()

    def address(self):
        return self.name

    def output(self):
        return self.raw("rows")

class Stage(etl.SqlTask):
    name = luigi.Parameter()
    columns = COLUMNS
    spelling = etl.Spelling(decimal=".")

    def requires(self):
        return Get(self.name)

class Load(etl.LoadTask):
    name = luigi.Parameter()

    def requires(self):
        return Stage(self.name)

    def output(self):
        return self.table(self.name)
"""


def whole(low, high):
    return lambda dice: dice.choice([low, high, 0, *(dice.randint(low, high) for _ in range(5))])


def decimal(digits, scale):
    def make(dice):
        most = 10 ** dice.choice([digits, dice.randint(1, digits)]) - 1
        return Decimal(f"{whole(-most, most)(dice)}e-{scale}")

    return make, pyarrow.decimal128(digits, scale)


def moment(dice):
    return datetime.min + timedelta(microseconds=whole(0, 315_537_897_599_999_999)(dice))


def words(dice):
    return "w" + "".join(dice.choices(" ,;|\t\n\"'\\é😀=1.0N", k=dice.randrange(12)))


TYPES = {
    "BOOLEAN": (lambda dice: dice.random() < 0.5, pyarrow.bool_()),
    **{
        kind: (whole(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1), f"int{bits}")
        for kind, bits in {"TINYINT": 8, "SMALLINT": 16, "INTEGER": 32, "BIGINT": 64}.items()
    },
    **{
        kind: (whole(0, 2**bits - 1), f"uint{bits}")
        for kind, bits in {"UTINYINT": 8, "USMALLINT": 16, "UINTEGER": 32, "UBIGINT": 64}.items()
    },
    "HUGEINT": (whole(-LONGEST, LONGEST), pyarrow.decimal128(38, 0)),
    "UHUGEINT": (whole(0, LONGEST), pyarrow.decimal128(38, 0)),
    **{
        f"DECIMAL({p},{s})": decimal(p, s) for p, s in [(4, 4), (12, 2), (18, 1), (38, 0), (38, 18)]
    },
    "FLOAT": (lambda dice: dice.randint(-(2**24), 2**24) / 1024, "float32"),
    "DOUBLE": (lambda dice: dice.uniform(-1, 1) * 10.0 ** dice.randint(-300, 300), "float64"),
    "VARCHAR": (words, "string"),
    "DATE": (lambda dice: moment(dice).date(), "date32"),
    "TIMESTAMP": (moment, "timestamp[us]"),
    "TIMESTAMPTZ": (moment, pyarrow.timestamp("us", "UTC")),
    "TIME": (lambda dice: moment(dice).time().replace(microsecond=123_457), "time64[us]"),
    "UUID": (lambda dice: str(uuid.UUID(int=dice.getrandbits(128))), "string"),
}
NAMES = [f"c{number}" for number in range(len(TYPES))]


def save_csv(rows, path):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([NAMES, *rows])


def save_json(rows, path):
    def spelled(value):
        return str(value) if isinstance(value, Decimal) else json.dumps(value, default=str)

    objects = (",".join(f'"c{n}":{spelled(value)}' for n, value in enumerate(row)) for row in rows)
    path.write_text("[{" + "},\n{".join(objects) + "}]")


def save_parquet(rows, path):
    columns = zip(zip(*rows, strict=True), TYPES.values(), strict=True)
    arrays = [pyarrow.array(values, kind) for values, (_, kind) in columns]
    pyarrow.parquet.write_table(pyarrow.table(arrays, NAMES), path)


def save_xlsx(rows, path):
    def cell(value):
        """As text, if a spreadsheet's own number or date cannot hold it."""
        if isinstance(value, int | float | Decimal):
            return value if len(str(value)) <= 15 else str(value)
        is_native = type(value) is date and value.year > 1900
        return value if is_native or value is None else str(value)

    book = openpyxl.Workbook()
    for row in [NAMES, *rows]:
        book.active.append(list(map(cell, row)))
    book.save(path)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.soak) for n in (1, 2, 3))])
@pytest.mark.parametrize("save", [save_csv, save_json, save_parquet, save_xlsx])
def test_random_values_of_every_type_come_back_exact(shop, warehouse_url, save, seed):
    dice = random.Random(f"{seed}{save.__name__}")
    rows = [
        [None if dice.random() < 0.1 else make(dice) for make, _ in TYPES.values()]
        for _ in range(60)
    ]
    save(rows, Path("things"))
    module = shop(ROUND_TRIP.replace("COLUMNS", repr(dict(zip(NAMES, TYPES, strict=True)))))
    Path(module.__file__).with_name("stage.sql").write_text("FROM source")
    build(task := module.Load("things"))
    # A time of day is stored as text.
    expected = [tuple(str(v) if isinstance(v, time) else v for v in row) for row in rows]
    assert Counter(held(task.output())) == Counter(expected)
