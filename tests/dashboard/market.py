"""A user's own pipeline on invented sales, with text that a page must not take for markup."""

from pathlib import Path

MARKUP = "**bold** <img src=x id=planted> ![a](/planted) :red[x] $1$"
PLANTED = "#planted, img[src*=planted], strong, .katex"

_CODE = """
from pathlib import Path

import luigi

import etl


class FetchSales(etl.Fetch):
    day = luigi.DateParameter()

    def output(self):
        return self.raw("sales.csv")

    def request(self):
        return str(self.day)

    def fetch(self):
        self.output().write_bytes(Path(f"NAME-{self.day}.csv").read_bytes())


class LoadSales(etl.LoadTask):
    day = luigi.DateParameter()
    columns = {"item": "VARCHAR", "amount": "BIGINT"}
    checks = [etl.not_null("amount").quarantine(), etl.unique("item").warn()]

    def requires(self):
        return FetchSales(self.day)

    def output(self):
        return self.table("NAME_sales").partition(day=self.day)


class CountItems(etl.LoadTask):
    def output(self):
        return self.table("NAME_items")

    def build(self):
        warehouse = self.output().warehouse
        self.replace(warehouse.query("SELECT item, count(*) AS sales FROM NAME_sales GROUP BY 1"))
"""


def write_pipeline(name):
    """The module `name`, whose tables are NAME_sales and NAME_items."""
    Path(f"{name}.py").write_text(_CODE.replace("NAME", name))


def deliver(name, day, *lines):
    Path(f"{name}-{day}.csv").write_text("\n".join(["item,amount", *lines, ""]))
