from pathlib import Path

import pytest

LOADS = """
    class LoadOrders(etl.LoadTask):
        columns = {"id": "BIGINT", "shop": "VARCHAR", "day": "DATE", "total": "DECIMAL(12,2)"}

        def output(self):
            return self.table("orders")

        def build(self):
            self.replace(etl.Rows("FROM read_csv('orders.csv')"))
"""
ORDERS = "1,north,2026-01-01,10.50\n2,north,2026-01-02,4.25\n3,south,2026-01-02,7.00\n"


@pytest.fixture
def project(shop):
    """`project(code, name="SELECT ...")` is a shop with the table orders and these .sql files."""
    Path("orders.csv").write_text("id,shop,day,total\n" + ORDERS)

    def write(code="", **queries):
        for name, sql in queries.items():
            Path(f"{name}.sql").write_text(sql)
        return shop(LOADS, code)

    return write
