"""Small pipelines for the tests, importable by the `luigi` command."""

import os
from datetime import timedelta
from pathlib import Path

import luigi

import etl
from etl.core import duck


class FetchDeliveries(etl.Fetch):
    """Takes each file in the folder `inbox` as a batch, once."""

    def output(self):
        return self.batches("deliveries.csv")

    def request(self):
        return "inbox"

    def max_age(self):
        return timedelta(0)

    def fetch(self):
        for path in sorted(Path("inbox").iterdir())[self.output().count() :]:
            self.output().draft.write_bytes(path.read_bytes())
            self.output().add({})


class LoadDeliveries(etl.LoadTask):
    modes = ("replace", "append")

    def requires(self):
        return FetchDeliveries()

    def output(self):
        return self.table("deliveries")

    def byproducts(self):
        return [self.staged("notes.txt")]

    def depends_on(self):
        return {"factor": os.environ.get("FACTOR", "1")}

    def build(self):
        [batches], follows = self.new_batches(self.input())
        files = duck.files(*(batch.path for batch in batches))
        rows = etl.Rows(f"SELECT n * {self.depends_on()['factor']} AS n FROM read_csv({files})")
        (self.append if follows else self.replace)(rows)
        self.byproducts()[0].write_text("loaded")


class FillNumbers(etl.LoadTask):
    """As many rows as the variable ROWS says, as a whole table or as the partition `part`."""

    part = luigi.IntParameter(default=0)

    def output(self):
        table = self.table("numbers")
        return table.partition(part=self.part) if self.part else table

    def depends_on(self):
        return {"rows": os.environ["ROWS"]}

    def build(self):
        self.replace(etl.Rows(f"SELECT range AS n FROM range({os.environ['ROWS']})"))
