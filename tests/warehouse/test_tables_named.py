import pytest

from etl.warehouse.sql_tokens import tables_named


@pytest.mark.parametrize(
    ("sql", "names"),
    [
        ('SELECT a, b FROM x, "Y" y JOIN s.z ON f(a, b) = c, w WHERE p IN (q, r)', "x y s.z w"),
        ("SELECT (SELECT max(a) FROM x), b FROM (SELECT c, d FROM y) t, z ORDER BY e, f", "x y z"),
        ("FROM (x JOIN y USING (a, b)) LEFT JOIN LATERAL (FROM z) t ON true", "x y z"),
        ("SELECT EXTRACT(YEAR FROM t.a), a IS DISTINCT FROM b, 'FROM no' FROM t -- FROM no", "t"),
        ("WITH a AS (SELECT 1 FROM x), b AS (TABLE y) SELECT c, d FROM a UNION FROM z", "x y a z"),
        ("SELECT * FROM range(3), unnest([a, b]), (VALUES (c, d), (e, f)) v, `x`", "x"),
        (
            "SELECT extract(day FROM (SELECT max(a) FROM x)) FROM y JOIN z ON y.order = 1, w",
            "x y z w",
        ),
    ],
)
def test_the_tables_of_a_query(sql, names):
    assert [table.name for table in tables_named(sql)] == names.split()
