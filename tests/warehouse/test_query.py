"""`query()` means the same everywhere, and changes nothing anywhere."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow
import pytest

from etl import EtlError
from tests.support.databases import WITH_HIVE_AND_POOLER
from tests.warehouse.loading import held, load, tuples

pytestmark = WITH_HIVE_AND_POOLER

TRIPS = """
    SELECT * REPLACE (fare::DECIMAL(12,2) AS fare) FROM (VALUES
        (TIMESTAMP '2021-01-01 23:59:59.5', 0.10, 1, 'a', true),
        (TIMESTAMP '2021-01-01 23:00:00', 0.20, 2, 'b', false),
        (TIMESTAMP '2021-01-02 00:00:00', 9999999999.99, 4, NULL, false)
    ) AS trips (moment, fare, riders, zone, is_odd)
"""
BY_HOUR = """
    SELECT CAST(moment AS DATE) AS "day", EXTRACT(HOUR FROM moment) AS "hour", count(*) AS trips,
        sum(fare) AS fares, sum(riders) AS riders, avg(CAST(riders AS DOUBLE)) AS mean,
        sum(CASE WHEN is_odd THEN 1 ELSE 0 END) AS odd, coalesce(max(zone), '?') || '!' AS zone,
        max(moment) AS latest
    FROM things WHERE moment >= $since
    GROUP BY 1, 2 ORDER BY 1, 2; -- a last word
"""


def test_an_aggregate_has_the_same_values_and_types(table):
    load(table, TRIPS)
    result = table.warehouse.query(BY_HOUR, {"since": date(2021, 1, 1)})
    late = datetime(2021, 1, 1, 23, 59, 59, 500_000)
    assert tuples(result) == [
        (date(2021, 1, 1), 23, 2, Decimal("0.30"), 3, 1.5, 1, "b!", late),
        (date(2021, 1, 2), 0, 1, Decimal("9999999999.99"), 4, 4.0, 0, "?!", datetime(2021, 1, 2)),
    ]
    assert list(map(str, result.schema.types)) == [
        *("date32[day]", "int64", "int64", "decimal128(38, 2)", "int64", "double", "int64"),
        *("string", "timestamp[us]"),
    ]
    typed = BY_HOUR.replace("sum(fare)", "CAST(sum(fare) AS DECIMAL(18,2))")
    empty = table.warehouse.query(typed, {"since": date(2030, 1, 1)})
    assert (empty.num_rows, empty.schema) == (0, result.schema)


def test_the_sql_that_the_manual_calls_portable_is(table):
    load(table, TRIPS)
    result = table.warehouse.query(
        """
        WITH ranked AS (
            SELECT t.*, row_number() OVER (PARTITION BY is_odd ORDER BY riders) AS place
            FROM things t LEFT JOIN (SELECT 1 AS one UNION ALL SELECT 2) u ON u.one = t.riders
        )
        SELECT CAST(riders AS VARCHAR), CAST('7' AS BIGINT),
            CAST(CAST(moment AS DATE) AS TIMESTAMP),
            EXTRACT(YEAR FROM moment), upper(zone), substr('a🚕c', 2, 1), replace(zone, 'b', 'c'),
            abs(-riders), round(fare, 1), nullif(riders, 2), is_odd, moment + INTERVAL '1' DAY
        FROM ranked WHERE place = 1 AND NOT is_odd AND zone LIKE 'b%' LIMIT 1
        """
    )
    assert tuples(result) == [
        (
            *("2", 7, datetime(2021, 1, 1), 2021, "B", "🚕", "c"),
            *(2, Decimal("0.2"), None, False, datetime(2021, 1, 2, 23)),
        )
    ]


def test_values_are_bound_and_literals_left_alone(table):
    load(table, TRIPS)
    values = {
        "text": "it's \\' -- $n ${x} %s; \n🚕",
        "n": -5,
        "ratio": 0.1,
        "money": Decimal("1.10"),
        "day": date(2021, 2, 3),
    }
    result = table.warehouse.query(
        "SELECT $text, $n, $ratio, $money, $day, $moment, '100% $n \\ ;', $$it's$$, "
        '1-$n AS "a$n" /* $unbound \' */ FROM things WHERE zone IN $zones',
        {**values, "zones": ["a", "z"], "moment": datetime(2021, 1, 1, tzinfo=UTC), "unused": 1},
    )
    assert tuples(result) == [(*values.values(), datetime(2021, 1, 1), "100% $n \\ ;", "it's", 6)]
    assert result.column_names[-1] == "a$n"


def test_a_query_changes_nothing(table, tmp_path):
    load(table, "SELECT 1 AS n")
    file = tmp_path / "out"
    for sql in [
        "DELETE FROM things",
        "/* SELECT */ DROP TABLE things",
        "SELECT 1; COMMIT; DELETE FROM things",
        "SELECT '\\'; COMMIT; DELETE FROM things; -- '",
        "SELECT E'\\''; COMMIT; DELETE FROM things; --'",
        "WITH gone AS (DELETE FROM things RETURNING n) SELECT * FROM gone",
        "WITH one AS (SELECT 1) DELETE FROM things",
        "EXPLAIN ANALYZE DELETE FROM things",
        "EXPLAIN ANALYZE CREATE TABLE other AS SELECT 1 AS n",
        "SELECT * INTO other FROM things",
        f"SELECT 1 # '\n INTO OUTFILE '{file}' -- '",
        f"COPY things TO '{file}'",
        f"EXPLAIN ANALYZE COPY things TO '{file}'",
        f"EXPLAIN ANALYZE COPY (SELECT 1) TO '{file}'",
        f"ATTACH '{file}'",
    ]:
        with pytest.raises(EtlError):
            table.warehouse.query(sql)
    assert (held(table), table.warehouse.tables(), file.exists()) == ([(1,)], ["things"], False)


def test_mistakes_are_named(table):
    load(table, "SELECT 1 AS n")
    assert table.warehouse.query("EXPLAIN SELECT n FROM things").num_rows
    for sql, message in {
        "": "Start with SELECT",
        "SELECT $n": r"uses \$n",
        "SELECT 'open": "unclosed",
        "SELECT * FROM elsewhere": "elsewhere",
    }.items():
        with pytest.raises(EtlError, match=message):
            table.warehouse.query(sql)


def test_a_large_result_comes_in_chunks(table):
    load(table, "SELECT range AS n FROM range(60000)")
    result = table.warehouse.query("SELECT n FROM things ORDER BY n")
    assert result[0].equals(pyarrow.chunked_array([range(60_000)]))
    assert [chunk.num_rows for chunk in table.warehouse.stream("SELECT n FROM things")] == [
        50_000,
        10_000,
    ]
