"""The pipeline that the simulated operator runs. It is copied to shop.py, and edited there."""

import json
from datetime import date, timedelta
from pathlib import Path

import luigi

import etl


class ShopSettings(etl.PipelineSettings):
    section = "shop"
    rate: int = 1


class Get(etl.Download):
    name = luigi.Parameter()

    def address(self):
        return f"sources/{self.name}.csv"

    def output(self):
        return self.raw("rows.csv")


class StageRows(etl.SqlTask):
    name = luigi.Parameter()
    columns = {"id": "BIGINT", "amount": "BIGINT"}

    def requires(self):
        return Get(self.name)

    def parameters(self):
        return {"rate": ShopSettings.load().rate}


class LoadPrices(etl.LoadTask):
    def requires(self):
        return StageRows("prices")

    def output(self):
        return self.table("prices")


class LoadDay(etl.LoadTask):
    day = luigi.DateParameter()

    def requires(self):
        return StageRows(str(self.day.day))

    def output(self):
        return self.table("sales").partition(day=self.day)


class GetEvents(etl.Fetch):
    def output(self):
        return self.batches("events.json")

    def request(self):
        return "events"

    def max_age(self):
        return timedelta(0)

    def fetch(self):
        last = self.output().last()
        for path in sorted(Path("sources/events").iterdir()):
            if not last or path.name > last.cursor["file"]:
                self.output().draft.write_bytes(path.read_bytes())
                self.output().add({"file": path.name})


class LoadEvents(etl.LoadTask):
    columns = {"id": "BIGINT", "version": "BIGINT"}
    checks = [etl.between("version", 0).quarantine(), etl.quarantined_at_most(1)]
    primary_key = "id"
    newest_by = "version"

    def requires(self):
        return GetEvents()

    def output(self):
        return self.table("events")


class Summary(etl.Report):
    today = luigi.IntParameter()

    def requires(self):
        days = [LoadDay(date(2026, 1, self.today - back)) for back in (1, 0)]
        return LoadPrices(), LoadEvents(), days

    def compose(self):
        sales = etl.Warehouse.of("shop").query("SELECT * FROM sales").to_pylist()
        return {"sales": sorted(json.dumps(row, default=str, sort_keys=True) for row in sales)}
