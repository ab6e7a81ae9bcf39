"""Writes one invented project twice, for etl and for dbt, with the same tables and checks.

Two CSV files are loaded. The first model joins them, and the others form a binary tree below it.
Each is a table whose `id` is unique and not null, and the first has two more checks.
"""

import json
import re
from pathlib import Path

import duckdb

CUSTOMERS, ORDERS = 100, 1_000
STATUSES = ["open", "paid", "shipped"]

ROOT = """\
SELECT o.id, o.customer_id, c.region, o.status, o.amount
FROM <orders> o JOIN <customers> c ON c.id = o.customer_id
"""
BRANCH = """\
SELECT id, customer_id, region, status, amount + {added} AS amount,
    rank() OVER (PARTITION BY region ORDER BY amount DESC) AS place
FROM <model_{parent}>
"""
HEADER = """\
from datetime import timedelta
from pathlib import Path

import etl
"""
LOAD = """

class Fetch{title}(etl.Download):
    def address(self):
        return str(Path(__file__).with_name("{name}.csv"))

    def max_age(self):
        return timedelta(0)

    def output(self):
        return self.raw("{name}.csv")


class Load{title}(etl.LoadTask):
    columns = {columns}

    def requires(self):
        return Fetch{title}()

    def output(self):
        return self.table("{name}")
"""
COLUMNS = {
    "customers": {"id": "INTEGER", "region": "VARCHAR"},
    "orders": {"id": "INTEGER", "customer_id": "INTEGER", "status": "VARCHAR", "amount": "INTEGER"},
}


class Project:
    def __init__(self, folder: Path, models: int) -> None:
        self.for_etl, self.for_dbt = folder / "etl", folder / "dbt"
        # What each model adds to its parent's amounts.
        self._added = {number: number - 1 for number in range(1, models + 1)}
        for place in ("etl", "dbt/models", "dbt/seeds", "dbt/data"):
            (folder / place).mkdir(parents=True)
        self._write_files()
        self._write_tasks()
        self._write_dbt_settings()
        for number in self._added:
            self._write_query(number)

    def edit_leaf(self) -> None:
        self._added[leaf := len(self._added)] += 1
        self._write_query(leaf)

    def totals(self, db: duckdb.DuckDBPyConnection) -> list[tuple[int, int]]:
        selects = (f"SELECT count(*), sum(amount) FROM model_{number}" for number in self._added)
        return [db.execute(select).fetchall()[0] for select in selects]

    def expected_totals(self) -> list[tuple[int, int]]:
        totals = {0: sum(map(_amount, range(ORDERS)))}
        for number, added in self._added.items():
            totals[number] = totals[number // 2] + ORDERS * added
        return [(ORDERS, totals[number]) for number in self._added]

    def _write_files(self) -> None:
        lines = {
            "customers": [f"{n},region {n % 7}" for n in range(CUSTOMERS)],
            "orders": [
                f"{n},{n % CUSTOMERS},{STATUSES[n % 3]},{_amount(n)}" for n in range(ORDERS)
            ],
        }
        for name, rows in lines.items():
            for folder in (self.for_etl, self.for_dbt / "seeds"):
                (folder / f"{name}.csv").write_text("\n".join([",".join(COLUMNS[name]), *rows, ""]))

    def _write_query(self, number: int) -> None:
        query = BRANCH.format(added=self._added[number], parent=number // 2) if number > 1 else ROOT
        (self.for_etl / f"model_{number}.sql").write_text(re.sub(r"<(\w+)>", r"\1", query))
        with_refs = re.sub(r"<(\w+)>", r"{{ ref('\1') }}", query)
        (self.for_dbt / f"models/model_{number}.sql").write_text(with_refs)

    def _write_tasks(self) -> None:
        code = HEADER
        for name, columns in COLUMNS.items():
            code += LOAD.format(name=name, title=name.title(), columns=columns)
        for number in self._added:
            checks = 'etl.unique("id"), etl.not_null("id")'
            if number == 1:
                checks += f', etl.accepted("status", {STATUSES})'
                checks += ', etl.references("customer_id", "customers.id")'
            code += f"\n\nclass Model_{number}(etl.Model):\n    checks = [{checks}]\n"
        leaves = ", ".join(f"Model_{n}()" for n in self._added if 2 * n not in self._added)
        code += (
            f"\n\nclass Everything(etl.Task):\n    def requires(self):\n        return [{leaves}]\n"
        )
        (self.for_etl / "project.py").write_text(code)

    def _write_dbt_settings(self) -> None:
        key = {"name": "id", "data_tests": ["unique", "not_null"]}
        models = [{"name": f"model_{number}", "columns": [key]} for number in self._added]
        accepted = {"accepted_values": {"arguments": {"values": STATUSES}}}
        related = {"relationships": {"arguments": {"to": "ref('customers')", "field": "id"}}}
        models[0]["columns"] += [
            {"name": "status", "data_tests": [accepted]},
            {"name": "customer_id", "data_tests": [related]},
        ]
        database = {"type": "duckdb", "path": str(self.for_dbt / "data/warehouse.duckdb")}
        files = {
            "dbt_project.yml": {
                "name": "project",
                "profile": "project",
                "flags": {"send_anonymous_usage_stats": False},
                "models": {"project": {"+materialized": "table"}},
                "seeds": {"project": {n: {"+column_types": types} for n, types in COLUMNS.items()}},
            },
            "profiles.yml": {"project": {"target": "only", "outputs": {"only": database}}},
            "models/schema.yml": {"version": 2, "models": models},
        }
        # JSON is YAML too.
        for name, content in files.items():
            (self.for_dbt / name).write_text(json.dumps(content, indent=2))


def _amount(order: int) -> int:
    return order * 37 % 1009
