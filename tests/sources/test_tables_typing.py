import csv
import tempfile
from dataclasses import replace
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path

import duckdb
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etl import EtlError
from etl.core import duck, parquet_pages
from etl.sources import tables
from etl.sources.tables import Column, Spelling


def table_of(**columns):
    folder = Path(tempfile.mkdtemp(dir=".")).absolute()
    with (folder / "f").open("w", newline="") as file:
        rows = enumerate(zip(*columns.values(), strict=True))
        csv.writer(file).writerows([("n", *columns), *((n, *row) for n, row in rows)])
    return tables.read(folder / "f", folder)


def outcome(table, column="x"):
    """Each row's value, or "bad"."""
    with duck.connect() as db:
        rows = db.execute(f"SELECT {column}, _fault FROM ({table.traced})").fetchall()
    return ["bad" if fault else value for value, fault in rows]


def typed(kind, values, **spelling):
    return outcome(table_of(x=values).typed({"x": kind}, Spelling(**spelling)))


def pairs(kind, cases, **spelling):
    assert dict(zip(cases, typed(kind, list(cases), **spelling), strict=True)) == cases


def test_integers():
    good = {"1": 1, "1.0": 1, "007": 7, " -3 ": -3, "+4": 4, "1,234,567": 1234567, "1e+05": 100000}
    bad = ["1.5", "1_0", "0x10", "N/A", "99999999999", "1.23457E+8", "1 2", "-", "--1", "true"]
    pairs("INTEGER", {**good, **dict.fromkeys(bad, "bad"), "": None, "  ": None})


def test_amounts():
    good = {"1,234.5": "1234.5", "$5.25": "5.25", "-$5": "-5", "$-5": "-5", "(7.10)": "-7.1"}
    good |= {"\u22122.5": "-2.5", "2.5-": "-2.5", ".5": ".5", "1'234.5": "1234.5", "1e2": "100"}
    good |= {"12,34,567.00": "1234567", "0.120": "0.12"}
    bad = ["NaN", "inf", "123456789.0", "5%", "1.2.3", "(-5)", "$", "0.126"]
    cases = {text: Decimal(value) for text, value in good.items()} | dict.fromkeys(bad, "bad")
    pairs("DECIMAL(10,2)", cases)


def test_decimal_commas():
    pairs("DOUBLE", {"1,5": 1.5, "1.234": 1234, "1\xa0234,5 €": 1234.5, "1e999": "bad", "7": 7})


def test_a_column_that_does_not_show_its_spelling_follows_the_file():
    table = table_of(x=["1.234"], y=["0,5"], d=["01/02/2024"], e=["13/02/2024"])
    table = table.typed({"x": "INTEGER", "y": "DOUBLE", "d": "DATE", "e": "DATE"})
    assert outcome(table, "[x::VARCHAR, d::VARCHAR]") == [["1234", "2024-02-01"]]


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        ("DOUBLE", ["7", "1.234"], "x is '1.234' in row 3.*decimal="),
        ("BIGINT", ["1,234"], "x is '1,234' in row 2.*decimal="),
        ("DOUBLE", ["1.5", "2,5"], "mixes decimal marks"),
        ("DOUBLE", ["$1", "€2"], "mixes \\$ and €"),
        ("DATE", ["01/01/2024", "01/02/2024"], "x is '01/02/2024' in row 3.*dates="),
        ("DATE", ["13/01/2024", "01/13/2024"], "mixes orders of day and month"),
        ("DATE", ["13/01/24"], "x is '13/01/24' in row 2.*first_year="),
        ("DATE", ["1-Feb-24"], "first_year="),
        ("MONEY", ["1"], "no DuckDB type"),
    ],
)
def test_what_cannot_be_known_is_not_guessed(kind, values, message):
    with pytest.raises(EtlError, match=message):
        typed(kind, values)


def test_a_stated_spelling_holds():
    assert typed("DOUBLE", ["1.234", "1,5"], decimal=".") == [1.234, "bad"]
    assert typed("DOUBLE", ["1.234"], decimal=",") == [1234]
    assert typed("DATE", ["01/02/2024", "02/13/2024"], dates="dmy") == [date(2024, 2, 1), "bad"]
    assert typed("DATE", ["1/2/50", "1-Feb-49"], dates="mdy", first_year=1950) == [
        date(1950, 1, 2),
        date(2049, 2, 1),
    ]
    assert typed("INTEGER", ["NA", "-99", "1"], nulls=["NA", "-99"]) == [None, None, 1]
    assert typed("INTEGER", ["-99", "1"], nulls=["-99"]) == [None, 1]


def test_a_stray_value_is_a_fault_and_does_not_turn_its_column():
    assert typed("DATE", ["01/13/2024"] * 30 + ["01/02/2024", "13/01/2024"])[-2:] == [
        date(2024, 1, 2),
        "bad",
    ]


@pytest.mark.parametrize("written", [["1/2/1900", "1/3/1900"], ["2/1/1900", "3/1/1900"]])
def test_what_the_values_usually_are_settles_the_order(written):
    column = Column("DATE", usually="day(value) = 1")
    assert typed(column, ["1750-01-01", *written]) == [
        date(1750, 1, 1),
        date(1900, 2, 1),
        date(1900, 3, 1),
    ]


def test_dates():
    good = ["2024-02-13", "2024/2/13", "20240213", "13.02.2024", "13 Feb 2024", "13-FEB-2024"]
    good += ["February 13, 2024", "Tuesday, Feb. 13th, 2024", "2024-02-13T23:30:00-08:00"]
    bad = ["2024-02-30", "infinity", "epoch", "2024", "45335", "13 Foo 2024", "2024-02-13 x"]
    pairs("DATE", dict.fromkeys(good, date(2024, 2, 13)) | dict.fromkeys(bad, "bad"))


def test_times():
    cases = {
        "2024-02-13T21:05:00.000": datetime(2024, 2, 13, 21, 5),
        "2024-02-13 21:05:01,25": datetime(2024, 2, 13, 21, 5, 1, 250000),
        "02/13/2024 09:05:00 PM": datetime(2024, 2, 13, 21, 5),
        "2/13/2024 12:05 a.m.": datetime(2024, 2, 13, 0, 5),
        "2/13/2024 0:05": datetime(2024, 2, 13, 0, 5),
        "Feb 13, 2024 at 12pm": datetime(2024, 2, 13, 12),
        "2024 Feb 13 09:05:00 PM": datetime(2024, 2, 13, 21, 5),
        "2024-02-13T21:05:00Z": datetime(2024, 2, 13, 21, 5),
        "2024-02-13 21:05:00-05:30": datetime(2024, 2, 14, 2, 35),
        "2024-02-13": datetime(2024, 2, 13),
    }
    bad = ["2/13/2024 13:05 PM", "2/13/2024 25:00", "2/13/2024 9", "2024-02-13 21:05 EST"]
    pairs("TIMESTAMP", cases | dict.fromkeys(bad, "bad"))
    pairs("TIME", {"9:05 pm": time(21, 5), "09:05:07": time(9, 5, 7), "9": "bad"})


def test_the_first_values_layout_admits_no_more_than_any_other():
    good = ["2/13/2024 9:05"] * 30
    assert typed("TIMESTAMP", [*good, "2/13/24 9:05", "2/13/2024 9:5", "epoch"])[29:] == [
        datetime(2024, 2, 13, 9, 5),
        *["bad"] * 3,
    ]


def test_booleans_and_text():
    pairs("BOOLEAN", {"TRUE": True, " no": False, "1": True, "maybe": "bad"})
    pairs("VARCHAR", {"007": "007", " NA ": " NA "}, nulls=["NA"])


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        ("[1.0, 1.5, 'nan', 1e12, NULL]::DOUBLE[]", "INT", [1, "bad", "bad", "bad", None]),
        ("['1.25', 'nan', '-inf', '100']::DOUBLE[]", "DECIMAL(4,2)", [1.25, "bad", "bad", "bad"]),
        ("[99.5, 99.999]::DOUBLE[]", "DECIMAL(4,2)", [99.5, "bad"]),
        ("['1', 'nan']::DOUBLE[]", "DOUBLE", [1, "bad"]),
        ("[1, 70000]", "SMALLINT", [1, "bad"]),
        ("[1, 2]", "BOOLEAN", [True, "bad"]),
        ("[1]", "DATE", ["bad"]),
        ("['2024-01-02', 'infinity']::DATE[]", "TIMESTAMP", [datetime(2024, 1, 2), "bad"]),
        ("['2024-01-02 00:00+01']::TIMESTAMPTZ[]", "TIMESTAMP", [datetime(2024, 1, 1, 23)]),
        ("[{a: 1}]", "VARCHAR", ['{"a":1}']),
        ("['1.0', 'x']", "INTEGER", [1, "bad"]),
    ],
)
def test_values_that_have_a_type_already(values, kind, expected, tmp_path):
    duckdb.sql(f"SELECT unnest({values}) AS x").write_parquet("f")
    assert outcome(tables.read("f", tmp_path).typed({"x": kind})) == expected


def test_aliases_optional_columns_and_the_others(tmp_path):
    Path("f").write_text('[{"CaseID": 1.000, "Status Notes": "a", "Point": {"lat": 1.234}}]')
    columns = {
        "id": Column("int", ["number", "case id"]),
        "lat": Column("DOUBLE", ["point"], sql="value ->> 'lat'"),
        "fee": Column("DOUBLE", required=False),
    }
    table = tables.read("f", tmp_path)
    assert table.typed(columns).columns == {
        "id": "INTEGER",
        "lat": "DOUBLE",
        "fee": "DOUBLE",
        "status_notes": "VARCHAR",
    }
    assert outcome(table.typed(columns, others=False), "[id, lat, fee]") == [[1, 1.234, None]]
    with pytest.raises(
        EtlError, match=r"has no column fee\. Its columns are: CaseID, Status Notes"
    ):
        table.typed({"fee": "DOUBLE"})


def test_a_wide_table():
    table = table_of(x=["1,5", "?"], **{f"c{number}": "ab" for number in range(160)})
    assert outcome(table.typed({"x": "DOUBLE"})) == [1.5, "bad"]


def test_the_reason_names_the_column_and_the_value():
    table = table_of(Fare=["free"]).typed({"fare": "DECIMAL(6,2)"})
    assert duckdb.sql(f"SELECT _fault FROM ({table.traced})").fetchall() == [
        ("Fare is 'free', which is not a valid DECIMAL(6,2)",)
    ]


@settings(max_examples=20)
@given(
    st.lists(st.datetimes(datetime(1000, 1, 1)).map(lambda d: d.replace(microsecond=0))),
    st.sampled_from(["%m/%d/%Y %I:%M:%S %p", "%d.%m.%Y %H:%M:%S", "%a %d %b %Y %X", "%FT%T"]),
)
def test_any_moment_comes_back(moments, layout):
    moments = [*moments, datetime(2024, 1, 31)]
    assert typed("TIMESTAMP", [moment.strftime(layout) for moment in moments]) == moments


@settings(max_examples=20)
@given(
    st.lists(st.decimals(-(10**9), 10**9, places=3)),
    st.sampled_from([(",", "."), (".", ","), (" ", ","), ("", ","), ("", "."), ("'", ".")]),
)
def test_any_amount_comes_back(amounts, marks):
    amounts = [*amounts, Decimal("0.125")]
    spelled = [f"{a:,}".translate({ord(","): marks[0], ord("."): marks[1]}) for a in amounts]
    assert typed("DECIMAL(14,3)", spelled) == amounts


def test_a_stray_mark_does_not_turn_decimals_into_thousands():
    prices = ["1.459"] * 40 + ["1,46"]
    with pytest.raises(EtlError, match="decimals or thousands"):
        typed("DOUBLE", prices)
    table = table_of(x=prices, y=["0.5"] * 41).typed({"x": "DOUBLE", "y": "DOUBLE"})
    assert outcome(table) == [1.459] * 40 + ["bad"]
    assert typed("DOUBLE", ["1.459"] * 40 + ["1.459,5"])[0] == 1459


def test_local_times_stay_as_they_are_written():
    cases = {"2024-02-13T21:05:00-05:00": datetime(2024, 2, 13, 21, 5)}
    pairs("TIMESTAMP", cases, local_times=True)


NOISE = {
    "12.300000000000001": "12.30",
    "-0.09999999999999432": "-0.10",
    "5.551115123125783e-17": "0",
    "1.230000000000000071e+01": "12.30",
    "1234567890.1200001": "1234567890.12",
    "1.5000": "1.5",
    "125e-2": "1.25",
}
DIGITS = ["0.004", "4e-3", "0.0000001", "9.999", "100000000.0001", "123456789012345.678", ".005"]


@pytest.mark.parametrize("other", ["7", "$1,234.5"])
def test_a_decimal_takes_a_floats_noise_and_drops_no_digit(other):
    cases = {text: Decimal(value) for text, value in NOISE.items()} | dict.fromkeys(DIGITS, "bad")
    assert typed("DECIMAL(20,2)", [*cases, other])[:-1] == list(cases.values())


def test_plain_numbers_and_decimal_commas_drop_no_digit():
    assert typed("DECIMAL(10,2)", ["0.004", "12.300000000000001"]) == ["bad", Decimal("12.3")]
    assert typed("DECIMAL(10,2)", ["0,004", "1.234,50"]) == ["bad", Decimal("1234.5")]
    assert typed("HUGEINT", ["9" * 38, "1" + "0" * 38]) == [10**38 - 1, "bad"]


def test_a_column_may_ask_for_rounding_and_the_reason_says_so():
    rounded = Column("DECIMAL(10,2)", round=True)
    assert typed(rounded, ["0.004", "0.126", "$0.005"]) == [0, Decimal("0.13"), Decimal("0.01")]
    table = table_of(x=["0.004"]).typed({"x": "DECIMAL(10,2)"})
    [(reason,)] = duckdb.sql(f"SELECT _fault FROM ({table.traced})").fetchall()
    assert reason.endswith('etl.Column("DECIMAL(10,2)", round=True)')


@pytest.mark.parametrize("zone", ["", "Z"])
def test_a_time_drops_no_digit(zone):
    times = [f"2024-02-13T21:05:00.{part}{zone}" for part in ("1234560", "1234561")]
    moment = datetime(2024, 2, 13, 21, 5, 0, 123456)
    assert typed("TIMESTAMP", times) == [moment, "bad"]
    assert typed(Column("TIMESTAMP", round=True), times) == [moment, moment]


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        ("[0.004, 0.1::DOUBLE + 0.2, 2.5]", "DECIMAL(10,2)", ["bad", "0.30", "2.50"]),
        ("[0.004::DOUBLE, 0.126]", Column("DECIMAL(10,2)", round=True), ["0.00", "0.13"]),
        ("[1e22]", "DECIMAL(38,2)", ["1e22"]),
        ("[0.1::DOUBLE, 1e17, 'nan']", "DECIMAL(38,20)", ["0.1", "1e17", "bad"]),
        ("[0.1::FLOAT]", "DECIMAL(12,10)", ["0.1"]),
        ("[1.230, 1.234]", "DECIMAL(10,2)", ["1.23", "bad"]),
    ],
)
def test_a_typed_number_drops_no_digit(values, kind, expected, tmp_path):
    duckdb.sql(f"SELECT unnest({values}) AS x").write_parquet("f")
    found = outcome(tables.read("f", tmp_path).typed({"x": kind}))
    assert found == [value if value == "bad" else Decimal(value) for value in expected]


def test_a_typed_time_drops_no_digit(tmp_path):
    duckdb.sql("SELECT make_timestamp_ns(unnest([1000, 1001])) AS x").write_parquet("f")
    found = outcome(tables.read("f", tmp_path).typed({"x": "TIMESTAMP"}))
    assert found == [datetime(1970, 1, 1, microsecond=1), "bad"]


def test_a_file_that_was_checked_is_typed_alike_with_no_search_for_faults(tmp_path):
    days = pyarrow.array([-(10**6), 5, None], pyarrow.date32())
    columns = {"a": [1, 2, 70000], "b": [1, float("nan"), 2], "c": [1, 1.5, 2], "d": days}
    # Its footer gives b a range that leaves out NaN.
    pyarrow.parquet.write_table(pyarrow.table(columns), "f")
    money = Column("DECIMAL(4,1)", round=True)
    kinds = [("a", "SMALLINT"), ("b", "DOUBLE"), ("b", money), ("c", "INT"), ("d", "TIMESTAMP")]
    kinds += [("c", "DECIMAL(4,0)"), ("a", "BIGINT"), ("c", money)]

    def each():
        return [
            tables.read("f", tmp_path).typed(
                {"x": Column(k, [n]) if isinstance(k, str) else replace(k, aliases=[n])}
            )
            for n, k in kinds
        ]

    before = list(map(outcome, each()))
    parquet_pages.require_sound(Path("f"))
    assert list(map(outcome, after := each())) == before
    assert ["not a valid" in table.traced for table in after] == [
        "bad" in found for found in before
    ]
