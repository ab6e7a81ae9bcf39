"""The fan-out, the chain and the small loads in etl."""

from datetime import timedelta

import luigi

import etl


class Square(etl.Task):
    number = luigi.IntParameter()

    def output(self):
        return self.staged("square.txt")

    def build(self):
        self.output().write_text(str(self.number**2))


class Total(etl.Task):
    width = luigi.IntParameter(default=200)

    def requires(self):
        return [Square(number) for number in range(self.width)]

    def output(self):
        return self.report("total.txt")

    def build(self):
        self.output().write_text(str(sum(int(square.read_text()) for square in self.input())))


class Link(etl.Task):
    number = luigi.IntParameter()

    def requires(self):
        return [Link(self.number - 1)] if self.number > 1 else []

    def output(self):
        return self.staged("link.txt")

    def build(self):
        self.output().write_text(str(1 + sum(int(link.read_text()) for link in self.input())))


class LoadPart(etl.LoadTask):
    part = luigi.IntParameter()

    def output(self):
        return self.table("parts").partition(part=self.part)

    def build(self):
        self.replace(etl.Rows("SELECT range AS n FROM range(100)"))


class TenLoads(etl.Task):
    first = luigi.IntParameter()

    def requires(self):
        return [LoadPart(self.first + number) for number in range(10)]


class FetchEvents(etl.Fetch):
    """Adds this many batches of ten rows."""

    count = luigi.IntParameter(default=1, significant=False)

    def output(self):
        return self.batches("events.csv")

    def request(self):
        return "events"

    def max_age(self):
        return timedelta(0)

    def fetch(self):
        first = self.output().count()
        for number in range(first, first + self.count):
            rows = "".join(f"{10 * number + row},{row}\n" for row in range(10))
            self.output().draft.write_text(f"id,amount\n{rows}")
            self.output().add({})


class LoadEvents(etl.LoadTask):
    count = luigi.IntParameter(default=1, significant=False)
    columns = {"id": "BIGINT", "amount": "INTEGER"}
    primary_key = "id"

    def requires(self):
        return FetchEvents(self.count)

    def output(self):
        return self.table("events")
