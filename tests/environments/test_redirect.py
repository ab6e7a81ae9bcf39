"""A redirected query gives what the query as written gives on the other table."""

import duckdb
import pytest

from etl.warehouse.environments.redirect import redirected

QUERIES = [
    "SELECT orders.n FROM orders",
    'SELECT o.n FROM "orders" AS o JOIN Orders p ON o.n = p.n',
    "SELECT count(*) FROM other, main.orders WHERE orders.n > 1",
    "SELECT count(*) FROM orders LEFT JOIN other USING (n)",
    "SELECT 'FROM orders' AS orders, (SELECT max(n) FROM orders) -- FROM orders",
    "WITH orders AS (SELECT n + 1 AS n FROM orders) SELECT * FROM orders",
    "WITH a AS (FROM orders), orders (n) AS MATERIALIZED (SELECT 7) FROM a, orders, main.orders o",
    "SELECT * FROM (WITH orders AS (SELECT 7 AS n) SELECT n FROM orders) a, orders",
    "WITH RECURSIVE orders AS (SELECT 1 n UNION SELECT n + 1 FROM orders WHERE n < 3) FROM orders",
    "SELECT * FROM range(1) WITH ORDINALITY AS r (a, b), orders",
    "SELECT * FROM elsewhere.orders",
]


@pytest.fixture(scope="module")
def databases():
    common = (
        "CREATE TABLE other AS SELECT 2 AS n; CREATE TABLE own AS SELECT 2 AS n; "
        "CREATE SCHEMA elsewhere; CREATE TABLE elsewhere.orders AS SELECT 9 AS n"
    )
    with duckdb.connect() as production, duckdb.connect() as clean:
        production.execute(f"{common}; CREATE TABLE orders AS FROM (VALUES (0), (1)) v (n)")
        clean.execute(f"{common}; CREATE TABLE orders AS FROM own")
        yield production, clean


@pytest.mark.parametrize("query", QUERIES)
def test_only_the_names_of_the_table_itself_are_replaced(databases, query):
    def source(qualifier, table, spelled):
        return "(FROM own)" if table == "orders" and qualifier in ((), ("main",)) else None

    production, clean = databases
    assert production.sql(redirected(query, source)).fetchall() == clean.sql(query).fetchall()
