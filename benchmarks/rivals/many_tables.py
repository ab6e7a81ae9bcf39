"""A pipeline of many small tables, and one with a partition for each day."""

import luigi

import etl


class FetchDay(etl.Fetch):
    day = luigi.DateParameter()

    def output(self):
        return self.raw("sales.csv")

    def request(self):
        return "sales"

    def fetch(self):
        rows = "".join(f"item {number},{number}\n" for number in range(100))
        self.output().write_text(f"item,amount\n{rows}no amount,\n")


class LoadDay(etl.LoadTask):
    day = luigi.DateParameter()
    columns = {"item": "VARCHAR", "amount": "BIGINT"}
    checks = [etl.not_null("amount").quarantine()]

    def requires(self):
        return FetchDay(self.day)

    def output(self):
        return self.table("sales").partition(day=self.day)


class LoadSmall(etl.LoadTask):
    count = luigi.IntParameter()

    def output(self):
        return [self.table(f"small_{number}") for number in range(self.count)]

    def build(self):
        for table in self.output():
            self.replace(etl.Rows("SELECT range AS n FROM range(100)"), into=table)
