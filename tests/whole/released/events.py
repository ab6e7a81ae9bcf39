"""The incremental source in the manual of release 0.1.0."""

import json
from datetime import timedelta

import etl
from etl.sources import tables

# JSON leaves out what it has no value for, so a whole batch may lack a column.
COLUMNS = {"id": "BIGINT", "kind": etl.Column("VARCHAR", required=False)}
# An event may come twice. A rebuild must end as the merges did: with the last version.
NEWEST = """
    SELECT id, kind FROM source
    QUALIFY id IS NULL OR row_number() OVER (PARTITION BY id ORDER BY _file DESC, _row DESC) = 1
"""


class EventSettings(etl.PipelineSettings):
    section = "events"

    url: etl.Url


class FetchEvents(etl.Fetch):
    def output(self):
        return self.batches("events.json")

    def request(self):
        return EventSettings.load().url

    def max_age(self):
        return timedelta(0)

    def fetch(self):
        last = self.output().last()
        after = last.cursor["id"] if last else 0
        body = etl.Http().get(self.request(), {"after": after}, parse=lambda reply: reply.body)
        if events := json.loads(body):
            self.output().draft.write_bytes(body)
            self.output().add({"id": max(event["id"] for event in events)})


class LoadEvents(etl.StageTask, etl.LoadTask):
    modes = ("replace", "merge")
    checks = [etl.not_null("id").quarantine()]

    def requires(self):
        return FetchEvents()

    def output(self):
        return self.table("events")

    def build(self):
        [batches], holds_earlier = self.new_batches(self.input())
        table = tables.read([batch.path for batch in batches], self.scratch).typed(COLUMNS)
        rows = self.stage(table, NEWEST, accumulate=holds_earlier)
        (self.merge if holds_earlier else self.replace)(rows, key=["id"])


class EventReport(etl.Report):
    credit = "Source: our shop."

    def requires(self):
        return LoadEvents()

    def compose(self):
        query = "SELECT kind, count(*) AS n FROM events GROUP BY kind ORDER BY kind"
        return {"kinds": self.input().warehouse.query(query).to_pylist()}

    def as_text(self, content):
        return "\n".join(f"{row['n']:>6} {row['kind']}" for row in content["kinds"])
