"""The pipeline that benchmarks/folder.py times."""

import os

import etl


class FetchStock(etl.FolderFetch):
    pattern = "stock_*.csv"

    def address(self):
        return os.environ["INBOX"]


class LoadStock(etl.LoadTask):
    columns = {"shop": "INTEGER", "item": "VARCHAR", "quantity": "INTEGER"}

    def requires(self):
        return FetchStock()

    def output(self):
        return self.table("stock")
