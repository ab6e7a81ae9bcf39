import random

import pytest

from etl.core import duck
from etl.core.errors import EtlError
from etl.warehouse.dialect import Dialect
from etl.warehouse.models.query import parse

DIALECTS = ["duckdb", "postgres", "mysql", "hive"]


def names(sql, dialect="duckdb"):
    found = parse(sql, dialect)
    assert not found.unseen
    return [table.spelled.replace('"', "") for table in found.tables]


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    ("sql", "tables"),
    [
        ('SELECT "day" FROM "a" JOIN s.b USING (id) WHERE x IN $list LIMIT $n', ["a", "s.b"]),
        ("WITH a AS (SELECT * FROM a), b AS (SELECT * FROM a) SELECT * FROM b", ["a"]),
        ("WITH a AS (SELECT * FROM b), b AS (SELECT 1) SELECT * FROM a, b", ["b"]),
        ("WITH RECURSIVE r AS (SELECT 1 UNION SELECT n FROM r, t) SELECT * FROM r", ["t"]),
        ("WITH c AS (SELECT 1) SELECT * FROM c UNION SELECT * FROM c, d", ["d"]),
        ("SELECT (WITH a AS (SELECT 1) SELECT * FROM a) FROM a", ["a"]),
        ("SELECT E'\\' FROM x' FROM a", ["a"]),
        ("SELECT EXTRACT(HOUR FROM t), 'FROM x \\' FROM a -- FROM y", ["a"]),
        (
            "SELECT 1 FROM a WHERE EXISTS (SELECT 1 FROM b) AND d > $d - INTERVAL '1' DAY",
            ["a", "b"],
        ),
    ],
)
def test_the_tables_of_a_query(sql, tables, dialect):
    assert names(sql, dialect) == tables


@pytest.mark.parametrize(
    ("sql", "dialect"),
    [
        ("FROM a, range(3), unnest([1]), generate_series(1, 2)", "duckdb"),
        ("UNPIVOT a ON x, y", "duckdb"),
        ("SELECT * FROM A, generate_series(1, 2), LATERAL jsonb_array_elements(j) e", "postgres"),
        ("SELECT * FROM a, json_to_recordset(j) AS r(x int), unnest(l) u", "postgres"),
        ("SELECT * FROM a, JSON_TABLE(j, '$[*]' COLUMNS (x INT PATH '$')) t", "mysql"),
        ("SELECT * FROM a LATERAL VIEW explode(l) e AS x", "hive"),
    ],
)
def test_functions_that_only_make_rows_are_no_obstacle(sql, dialect):
    assert names(sql, dialect) == ["a"]


@pytest.mark.parametrize(
    ("sql", "fixed"),
    [
        ("FROM v WHERE day = $day AND (x OR y) AND $c = v.color", {"day": "day", "color": "c"}),
        ("FROM o LEFT JOIN v ON v.day = $day", {"day": "day"}),
        ("FROM o FULL JOIN v ON v.day = $day", {}),
        ("FROM o ASOF JOIN v USING (id, day) WHERE day = $day", {}),
        ("FROM v, o WHERE o.day = $day", {}),
        ("FROM v WHERE day = $day OR x", {}),
        ("FROM v WHERE day = $day - 1", {}),
        ("FROM v WHERE day = $day AND n > (SELECT avg(n) FROM v)", {}),
    ],
)
def test_the_columns_that_a_query_fixes(sql, fixed):
    assert parse(sql, "duckdb").tables[-1].fixed == fixed


@pytest.mark.parametrize(
    ("sql", "reads_clock"),
    [
        ("SELECT now()", True),
        ("SELECT 1 WHERE d > CURRENT_DATE - 7", True),
        ("SELECT age(born)", True),
        ("SELECT age(coalesce(born, max(seen)))", True),
        ("SELECT UTC_DATE", True),
        ("SELECT DATE 'yesterday'", True),
        ("SELECT age(max(a), b), today, unix_timestamp(t) -- now()", False),
    ],
)
def test_a_query_that_reads_the_clock(sql, reads_clock):
    assert parse(sql, "duckdb").reads_clock is reads_clock


def test_text_with_escapes_is_read_as_postgresql_reads_it(postgres_server):
    chance = random.Random(1)
    parts = [
        "a",
        "ü",
        "7",
        "''",
        *[
            r"\n",
            r"\t",
            r"\\",
            r"\'",
            r"\q",
            r"\101",
            r"\x41",
            r"\xc3\xbc",
            r"\u00e9",
            r"\U0001F600",
        ],
    ]
    texts = ["E'" + " ".join(chance.choices(parts, k=4)) + "'" for _ in range(50)]
    sql = "SELECT " + ", ".join(f"{text} AS c{n}" for n, text in enumerate(texts))
    assert postgres_server.execute(Dialect().read_only(sql, {})) == postgres_server.execute(sql)
    with pytest.raises(EtlError, match="are not UTF-8"):
        Dialect().read_only(r"SELECT E'\xff'", {})


def test_the_tables_found_are_those_without_which_duckdb_cannot_run_the_query():
    chance = random.Random(1)

    def select(depth):
        source = (
            f"({query(depth - 1)})" if depth and chance.random() < 0.5 else chance.choice("abc")
        )
        return f"SELECT n FROM {source}"

    def query(depth):
        defined = chance.sample("abc", chance.randrange(3) if depth else 0)
        body = " UNION ALL ".join(select(depth) for _ in range(chance.randint(1, 2)))
        # DuckDB does not look into a definition that nothing uses.
        body += "".join(f" UNION ALL SELECT n FROM {name}" for name in defined)
        ctes = ", ".join(f"{name} AS ({query(depth - 1)})" for name in defined)
        return f"WITH {ctes} {body}" if ctes else body

    with duck.connect() as db:
        for number, name in enumerate("abc"):
            db.execute(f"CREATE TABLE {name} AS SELECT '{name}' AS n, {number}")
        for sql in (query(3) for _ in range(60)):
            assert names(sql) == sorted({name for (name,) in db.execute(sql).fetchall()}), sql
