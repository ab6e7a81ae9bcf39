"""What every warehouse does alike."""

from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime
from decimal import Decimal

import pyarrow
import pytest

from etl import EtlError, Table
from tests.support.databases import WITH_HIVE_AND_POOLER
from tests.support.kills import polling
from tests.warehouse.loading import held, load

pytestmark = WITH_HIVE_AND_POOLER

TEXTS = [
    *(None, "", " ", "NULL", "null", "\\N", "\\.", "\\", 'a"b', '"', '""', "it's", "a,b", "a\tb"),
    *("line\nbreak", "\r\n", "\n\\.\n", "🚕 naïve 東京", "%s $1 ? ${x}", "\x1a\x01", "x" * 200_000),
]
VALUES = {
    "flag": pyarrow.array([True, False, None]),
    "small": pyarrow.array([-32768, 32767, None], pyarrow.int16()),
    "whole": pyarrow.array([-(2**31), 2**31 - 1, None], pyarrow.int32()),
    "big": pyarrow.array([-(2**63), 2**63 - 1, None]),
    "ratio": pyarrow.array([0.1 + 0.2, -1.7976931348623157e308, None]),
    "money": pyarrow.array(
        [Decimal("12345678901234567890123456789012.3456"), Decimal("-0.0001"), None],
        pyarrow.decimal128(36, 4),
    ),
    "day": pyarrow.array([date(1743, 11, 1), date(9999, 12, 31), None]),
    "moment": pyarrow.array(
        [datetime(2021, 3, 14, 2, 30, 0, 999_999), datetime(1969, 12, 31, 0, 0, 0, 1), None]
    ),
}
JANUARY, FEBRUARY = date(2021, 1, 1), date(2021, 2, 1)


def numbers(count, start=0):
    return f"SELECT range AS n FROM range({start}, {start + count})"


def test_text_comes_back_as_it_went_in(table):
    load(table, {"text": TEXTS})
    assert held(table) == sorted(((text,) for text in TEXTS), key=repr)


def test_every_type_comes_back_exactly(table):
    assert load(table, VALUES) == 3
    assert held(table) == sorted(
        zip(*(v.to_pylist() for v in VALUES.values()), strict=True), key=repr
    )
    assert list(table.columns().values()) == [
        *(
            "BOOLEAN",
            "SMALLINT",
            "INTEGER",
            "BIGINT",
            "DOUBLE",
            "DECIMAL(36,4)",
            "DATE",
            "TIMESTAMP",
        )
    ]


def test_other_types_become_portable_ones(table):
    load(
        table,
        "SELECT [1, 2] AS list, TIMESTAMPTZ '2021-01-01 01:00+01' AS moment, TIME '12:00' AS noon,"
        " 200::UTINYINT AS byte;",
    )
    assert held(table) == [("[1,2]", datetime(2021, 1, 1), "12:00:00", 200)]


def test_reserved_words_are_names(warehouse):
    table = Table(warehouse, "order").partition(group="a")
    load(table, {"select": [1], "from": [2], "given": [3]})
    assert held(table, '"group", "select", "from", given') == [("a", 1, 2, 3)]


def test_text_compares_and_groups_exactly(table):
    texts = ["a", "A", "a ", "á", "ß", "ss", "🚕", "🚖", "x" * 5000 + "1", "x" * 5000 + "2"]
    load(table, {"text": texts})
    query = table.warehouse.query
    assert query("SELECT text FROM things GROUP BY text ORDER BY text")[0].to_pylist() == sorted(
        texts
    )
    many = ", ".join(f"text || '{number}'" for number in range(20))
    assert query(f"SELECT text FROM things ORDER BY {many}").num_rows == len(texts)
    assert query("SELECT count(DISTINCT text) FROM things")[0].to_pylist() == [len(texts)]
    assert query("SELECT text FROM things WHERE text = $a", {"a": "a"})[0].to_pylist() == ["a"]


def test_a_replace_replaces_rows_and_columns(table):
    load(table, numbers(3))
    load(table, numbers(1, 7))
    assert held(table) == [(7,)]
    load(table, {"word": ["new"]})
    assert (held(table), table.columns()) == ([("new",)], {"word": "VARCHAR"})
    assert table.warehouse.tables() == ["things"]


def test_no_rows_make_an_empty_table(table):
    assert load(table, numbers(0)) == 0
    assert (held(table), table.receipt().stored["rows"]) == ([], 0)


def test_a_partition_replaces_only_itself(table):
    january, february = (table.partition(color="a", month=m) for m in (JANUARY, FEBRUARY))
    load(january, numbers(2))
    load(february, numbers(1, 5))
    load(january, numbers(1, 9))
    assert held(table, "color, month, n") == [("a", JANUARY, 9), ("a", FEBRUARY, 5)]
    assert Table.of(table.warehouse, "things", january.receipt()).count() == 1
    load(january, numbers(0))
    assert (january.count(), january.receipt().stored["rows"], table.count()) == (0, 0, 1)


def test_partition_values_stay_apart(table):
    places = ["a", "A", " a", "it's/a=b\\%41 🚕"]
    for number, place in enumerate(places):
        load(table.partition(place=place), numbers(1, number))
    assert held(table, "n, place") == list(enumerate(places))
    assert [table.partition(place=place).exists() for place in places] == [True] * len(places)


def test_a_table_has_one_way_of_partitioning(table):
    load(table.partition(a=1), numbers(1))
    with pytest.raises(EtlError, match="partitioned by a, and this load by b"):
        load(table.partition(b=1), numbers(1))
    load(table, numbers(2))
    assert not table.partition(a=1).exists()
    assert held(table) == [(0,), (1,)]


def test_columns_are_added_and_matched_by_name(table):
    load(table.partition(p=1), {"a": [1], "b": ["x"]})
    load(table.partition(p=2**40), "SELECT 0.5::DOUBLE AS c, 2::SMALLINT AS A")
    assert held(table, "p, a, b, c") == [(1, 1, "x", None), (2**40, 2, None, 0.5)]


def test_a_column_keeps_its_type(table):
    load(table.partition(p=1), {"a": [1]})
    with pytest.raises(EtlError, match="a of things is BIGINT, and the new rows have VARCHAR"):
        load(table.partition(p=1), {"a": ["x"]})
    assert held(table, "a") == [(1,)]


def test_dropping_a_table_voids_its_receipts(table, outsider):
    load(table.partition(p=1), numbers(1))
    outsider("DROP TABLE things")
    assert not table.partition(p=1).exists()
    assert table.absence() == "table does not exist"
    load(table.partition(p=2), numbers(1))
    assert (table.partition(p=1).exists(), table.partition(p=2).exists()) == (False, True)
    assert table.count() == 1


@pytest.mark.parametrize("kind", ["TABLE", "VIEW"])
def test_a_users_own_table_is_left_alone(table, outsider, kind):
    outsider(f"CREATE {kind} things AS SELECT 5 AS n")
    for target in (table, table.partition(p=1)):
        with pytest.raises(EtlError, match="etl did not create"):
            load(target, numbers(1))
    assert held(table) == [(5,)]


def test_forgetting_voids_one_receipt_and_keeps_the_rows(table):
    table.discard()
    one, two = table.partition(p=1), table.partition(p=2)
    load(one, numbers(1))
    load(two, numbers(1))
    one.discard()
    assert (one.exists(), two.exists(), table.count()) == (False, True, 2)


@pytest.mark.parametrize("partition", [{}, {"p": 1}])
def test_a_load_that_fails_late_changes_nothing(table, partition):
    table = table.partition(**partition)
    load(table, numbers(1))
    before = table.receipt()
    with pytest.raises(EtlError, match="the last row"):
        load(
            table, "SELECT if(range = 149999, error('the last row'), range) AS n FROM range(150000)"
        )
    assert (held(table, "n"), table.receipt()) == ([(0,)], before)


def test_what_not_all_can_store_is_refused_by_all(table):
    load(table, numbers(1))
    for rows, message in {
        "SELECT 'nan'::DOUBLE AS x": "x holds NaN or infinity",
        "SELECT '-inf'::FLOAT AS x": "x holds NaN or infinity",
        "SELECT 'a' || chr(0) AS x": "x holds a NUL character",
        "SELECT DATE 'infinity' AS x": "x holds a date outside",
        "SELECT TIMESTAMP '10000-01-01' AS x": "x holds a time outside",
        "SELECT 'a'::BLOB AS x": "x holds bytes",
        f"SELECT 1 AS {'x' * 64}": "cannot name a column",
        'SELECT 1 AS "x "': "cannot name a column",
        'SELECT 1 AS x, 2 AS "X"': "Two columns are named X",
    }.items():
        with pytest.raises(EtlError, match=message):
            load(table, rows)
    assert held(table) == [(0,)]


def test_partitions_race_to_create_and_widen_the_table(table):
    def one(number):
        load(table.partition(p=number), f"SELECT range AS n, 1 AS c{number % 3} FROM range(2000)")

    for _ in ("create", "replace"):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(one, range(4)))
    assert sorted(table.columns()) == ["c0", "c1", "c2", "n", "p"]
    assert [table.partition(p=p).receipt().stored["rows"] for p in range(4)] == [2000] * 4
    assert table.count() == 8000


@pytest.mark.parametrize("partition", [{}, {"p": 1}])
def test_a_reader_sees_the_old_rows_or_the_new(table, partition):
    table = table.partition(**partition)
    load(table, numbers(10_000))
    with polling(table.count) as seen:
        load(table, numbers(20_000))
        load(table, "SELECT range AS n, 1 AS more FROM range(10000)")
    assert seen and seen <= {10_000, 20_000}
