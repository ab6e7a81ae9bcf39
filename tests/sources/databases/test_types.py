"""Values arrive as they are, in the catalogue's types or else as text."""

import random
from datetime import date, datetime
from decimal import Decimal

from tests.sources.databases.support import on

LEAST_NORMAL = -2.2250738585072014e-308
MOMENT = datetime(2024, 2, 29, 21, 59, 59, 999999)
# The source's type, a value in its SQL, and the type and the value in the table.
CASES = {
    "postgres": [
        ("boolean", "true", "BOOLEAN", True),
        ("smallint", "-32768", "SMALLINT", -32768),
        ("bigint", "9223372036854775807", "BIGINT", 2**63 - 1),
        ("real", "16777215", "DOUBLE", 16777215.0),
        ("float8", repr(LEAST_NORMAL), "DOUBLE", LEAST_NORMAL),
        ("numeric(30,12)", "1.123456789012", "DECIMAL(30,12)", Decimal("1.123456789012")),
        ("date", "'0001-01-01'", "DATE", date.min),
        ("timestamptz", "'2024-02-29 23:59:59.999999+02'", "TIMESTAMP", MOMENT),
        ("numeric", "1.50", "VARCHAR", "1.50"),
        ("numeric(50,0)", "1e45", "VARCHAR", str(10**45)),
        ("numeric(5,-2)", "1234", "VARCHAR", "1200"),
        ("numeric(5,2)", "'NaN'", "VARCHAR", "NaN"),
        ("float8", "'-Infinity'", "VARCHAR", "-Infinity"),
        ("timestamp", "'infinity'", "VARCHAR", "infinity"),
        ("timestamp", "'0044-03-15 12:00 BC'", "VARCHAR", "0044-03-15 12:00:00 BC"),
        ("date", "'0044-03-15 BC'", "VARCHAR", "0044-03-15 BC"),
        ("date", "'10000-01-01'", "VARCHAR", "10000-01-01"),
        ("int[][]", "'{{1,2},{3,NULL}}'", "VARCHAR", "{{1,2},{3,NULL}}"),
        ("interval", "'1 month 2 days'", "VARCHAR", "1 mon 2 days"),
        ("jsonb", "'{\"a\": 1.10}'", "VARCHAR", '{"a": 1.10}'),
        ("bytea", r"'\x00ff'", "VARCHAR", r"\x00ff"),
    ],
    "mariadb": [
        ("tinyint(1)", "5", "SMALLINT", 5),
        ("int unsigned zerofill", "42", "BIGINT", 42),
        ("bigint unsigned", str(2**64 - 1), "DECIMAL(20,0)", 2**64 - 1),
        ("float", "16777215", "DOUBLE", 16777215.0),
        ("double", repr(LEAST_NORMAL), "DOUBLE", LEAST_NORMAL),
        ("decimal(30,12)", "-1.123456789012", "DECIMAL(30,12)", Decimal("-1.123456789012")),
        ("decimal(5,0) unsigned", "99999", "DECIMAL(5,0)", 99999),
        ("bit(9)", "b'100000001'", "BIGINT", 257),
        ("year", "2024", "SMALLINT", 2024),
        ("datetime(6)", f"'{MOMENT}'", "TIMESTAMP", MOMENT),
        ("timestamp(6) NULL", "from_unixtime(1709243999.999999)", "TIMESTAMP", MOMENT),
        ("decimal(65,0)", str(10**45), "VARCHAR", str(10**45)),
        ("date", "'0000-00-00'", "VARCHAR", "0000-00-00"),
        ("datetime", "'2024-00-10'", "VARCHAR", "2024-00-10 00:00:00"),
        ("time", "'838:59:59'", "VARCHAR", "838:59:59"),
        ("enum('a', 'b')", "'b'", "VARCHAR", "b"),
        ("varchar(9) CHARSET latin1", "'é€'", "VARCHAR", "é€"),
        ("varchar(9) COLLATE utf8mb4_bin", "'🙂'", "VARCHAR", "🙂"),
        ("json", "'{\"a\": 1.10}'", "VARCHAR", '{"a": 1.10}'),
        ("blob", "x'00ff'", "VARCHAR", r"\x00ff"),
    ],
    "sqlite": [
        ("INT", "9223372036854775807", "BIGINT", 2**63 - 1),
        ("REAL", "0.1 + 0.2", "DOUBLE", 0.1 + 0.2),
        ("DOUBLE", "1e300", "DOUBLE", 1e300),
        ("BOOLEAN", "true", "BOOLEAN", True),
        ("DECIMAL(10, 2)", "39.9", "DECIMAL(10,2)", Decimal("39.90")),
        ("DATE", "'2024-02-29'", "DATE", MOMENT.date()),
        ("DATETIME", f"'{MOMENT.isoformat()}Z'", "TIMESTAMP", MOMENT),
        ("", "7", "BIGINT", 7),
        ("", "'007'", "VARCHAR", "007"),
        ("INT", "1.5", "VARCHAR", "1.5"),
        ("INT", "x'12'", "VARCHAR", r"\x12"),
        ("REAL", "9e999", "VARCHAR", "inf"),
        ("BOOLEAN", "5", "VARCHAR", "5"),
        ("DECIMAL(10,2)", "1.005", "VARCHAR", "1.005"),
        ("DECIMAL(3,0)", "1000", "VARCHAR", "1000"),
        ("DATE", "'2024-02-29 10:00'", "VARCHAR", "2024-02-29 10:00"),
        ("DATETIME", "'2024-02-29 10:00:00+02:00'", "VARCHAR", "2024-02-29 10:00:00+02:00"),
        ("DATETIME", "1709243999", "VARCHAR", "1709243999"),
    ],
}


def test_types_and_extreme_values(source):
    declared, given, types, values = zip(*CASES[source.kind], strict=True)
    columns = ", ".join(f"c{number} {kind}" for number, kind in enumerate(declared))
    source.execute(
        f"CREATE TABLE things (id int PRIMARY KEY, {columns})",
        f"INSERT INTO things VALUES (1, {', '.join(given)}), (2{', NULL' * len(given)})",
    )
    rows = source.sync()
    assert list(zip(declared, list(source.types.values())[1:], rows[0][1:], strict=True)) == list(
        zip(declared, types, values, strict=True)
    )
    assert rows[1] == (2, *[None] * len(given))
    assert (source.sync(), source.batches.count()) == (rows, 1)


def test_any_text_arrives_as_it_is(source):
    dice = random.Random(0)
    pieces = [*"\\\t\n\r\b\v\f\"',Nnst0. #é🙂\ufeff", r"\N", r"\.", "\r\n"]
    texts = ["".join(dice.choices(pieces, k=dice.randrange(6))) for _ in range(300)]
    rows = list(enumerate([*texts, None, "long\n" * 1_000_000]))
    kind = "longtext" if source.kind == "mariadb" else "text"
    source.execute(f"CREATE TABLE things (id int PRIMARY KEY, note {kind})")
    marks = "?, ?" if source.kind == "sqlite" else "%s, %s"
    cursor = (connection := source.connect()).cursor()
    cursor.execute("BEGIN")
    cursor.executemany(f"INSERT INTO things VALUES ({marks})", rows)
    cursor.execute("COMMIT")
    connection.close()
    assert source.sync() == rows


@on("sqlite")
def test_a_nul_character_is_stored_and_the_load_names_it(source):
    source.execute("CREATE TABLE things AS SELECT 'a' || char(0) || 'b' AS note")
    assert "note holds a NUL character" in source.refusal()
    assert source.batches.to_arrow()["note"].to_pylist() == ["a\0b"]


@on("postgres")
def test_a_column_becomes_text_at_a_value_that_does_not_fit_until_a_forced_run(source, monkeypatch):
    source.execute(
        "CREATE TABLE things (id int PRIMARY KEY, day date)",
        "INSERT INTO things VALUES (1, '2024-02-29')",
    )
    typed = source.sync()
    source.execute("INSERT INTO things VALUES (2, 'infinity')")
    assert source.sync() == [(1, "2024-02-29"), (2, "infinity")]
    source.execute("DELETE FROM things WHERE id = 2")
    assert source.sync() == [(1, "2024-02-29")]
    monkeypatch.setenv("ETL_FORCE", "FetchThings")
    assert source.sync() == typed == [(1, MOMENT.date())]


@on("postgres")
def test_a_load_may_type_and_rename_columns_and_the_key(source):
    source.declare(load='columns = {"n": etl.Column("BIGINT", "ID"), "total": "DECIMAL(9,2)"}')
    source.execute(
        'CREATE TABLE things ("ID" int PRIMARY KEY, total numeric)',
        "INSERT INTO things VALUES (1, 1.5), (2, 2)",
    )
    source.sync()
    source.execute('DELETE FROM things WHERE "ID" = 2')
    assert source.sync() == [(1, Decimal("1.50"))]
    assert source.types == {"n": "BIGINT", "total": "DECIMAL(9,2)"}


@on("postgres")
def test_names_stay_names(source):
    source.declare("""source_table = 'My schema.a "b"; %s'""")
    source.execute(
        'CREATE SCHEMA "My schema"',
        'CREATE TABLE "My schema"."a ""b""; %s" ("ThingID" int PRIMARY KEY, _deleted bool, '
        '"x""); %s" int, a int, "A" int)',
        'INSERT INTO "My schema"."a ""b""; %s" VALUES (1, true, 2, 3, 4)',
    )
    assert source.sync() == [(1, True, 2, 3, 4)]
    assert list(source.types) == ["thing_id", "deleted", "x_s", "a", "a_2"]
    source.execute('UPDATE "My schema"."a ""b""; %s" SET "ThingID" = 5')
    assert source.sync() == [(5, True, 2, 3, 4)]
