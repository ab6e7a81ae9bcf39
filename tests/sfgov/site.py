"""A portal that tests can change and break, and ways to look at what was loaded from it."""

import csv
import gzip
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import etl
from etl.sfgov import FetchDataset, LoadDataset, demo
from etl.sfgov.demo_portal import Dataset, Portal, timestamp
from tests.support.running import attempt, build

KEY = "service_request_id"
NOW = datetime.now(UTC).replace(microsecond=0)


class Site(Portal):
    def __init__(self, monkeypatch):
        self.cases, self.contracts = (
            Dataset(dict(demo.CASE_COLUMNS)),
            Dataset(demo.CONTRACT_COLUMNS),
        )
        super().__init__({demo.CASES: self.cases, demo.CONTRACTS: self.contracts})
        self.clock = NOW - timedelta(days=10)
        # Sees each request first, and may answer it in the portal's place.
        self.meddle = lambda request: None
        self.rows_served = 0
        self._monkeypatch = monkeypatch

    def __call__(self, request):
        with self.lock:
            if response := self.meddle(request):
                return response
            response = self.honestly(request)
            if request.query.get("$limit", "1") != "1" and "*" in request.query["$select"]:
                self.rows_served += response.body.count(b'":id"')
            return response

    def honestly(self, request):
        return super().__call__(request)

    def set(self, **settings):
        """`cases__since=x` sets sfgov.datasets.cases.since."""
        for name, value in settings.items():
            name = f"datasets__{name}" if "__" in name else name
            text = json.dumps(value) if isinstance(value, list | dict) else str(value)
            self._monkeypatch.setenv(f"ETL_SFGOV__{name.upper()}", text)

    def tick(self, **span):
        self.clock += timedelta(**span or {"hours": 1})
        for dataset in self.datasets.values():
            dataset.modified = self.clock
        return self.clock

    def add(self, *numbers, days_ago=12, at=None, **values):
        now = self.tick(seconds=1) if at else self.tick()
        opened = NOW - timedelta(days=days_ago)
        self.cases.insert([demo.case(n, opened, now) | values for n in numbers], at or now)

    def change(self, number, at=None, **values):
        now = self.tick(seconds=1) if at else self.tick()
        values = {"updated_datetime": timestamp(now), **values}
        self.cases.update(self._place(number), values, at or now)

    def remove(self, *numbers):
        self.tick(seconds=1)
        for number in numbers:
            del self.cases.rows[self._place(number)]

    def republish(self):
        """A full replace: the same rows with new ids, in another order."""
        old, self.cases.rows = self.cases.rows, {}
        rows = [{k: v for k, v in row.items() if k[0] != ":"} for row in old.values()]
        self.cases.insert(reversed(rows), self.tick())

    def numbers(self):
        return sorted(int(row[KEY]) for row in self.cases.rows.values())

    def _place(self, number):
        return next(place for place, row in self.cases.rows.items() if row[KEY] == str(number))

    def expected(self):
        """The typed table that equals the portal, worked out without the pipeline's code."""
        read = {"number": float, "calendar_date": datetime.fromisoformat, "text": str}
        table = {}
        for row in self.cases.rows.values():
            typed = {
                name: read[kind](row[name])
                for name, (_, kind) in self.cases.columns.items()
                if kind in read and row.get(name) is not None
            }
            if (typed["lat"], typed["long"]) == (0, 0):
                del typed["lat"], typed["long"]
            else:
                typed |= {"point_latitude": typed["lat"], "point_longitude": typed["long"]}
            if row["media_url"]:
                typed["media_url"] = row["media_url"]["url"]
            table[int(row[KEY])] = typed
        return table


def fetch(dataset="cases"):
    build(FetchDataset(dataset))


def keys_in(batch):
    with gzip.open(batch, "rt", newline="") as file:
        return sorted(int(row[KEY]) for row in csv.DictReader(file))


def is_later_page(request):
    return ":id >" in request.query.get("$where", "")


def load(dataset="cases", source=None):
    return build(LoadDataset(dataset, source=source and str(source)))


def refusal(dataset="cases", source=None):
    result = attempt(LoadDataset(dataset, source=source and str(source)))
    assert not result.ok
    assert all(isinstance(error, etl.EtlError) for error in result.errors), result.errors
    return result.error


def rows(table):
    return etl.Warehouse.of("sfgov").query(f'SELECT * FROM "{table}"').to_pylist()


def cases():
    """The typed table by key, without its nulls."""
    found = rows("sfgov_cases")
    table = {row[KEY]: {k: v for k, v in row.items() if v is not None} for row in found}
    assert len(table) == len(found)
    return table


def batches(dataset="cases"):
    return sorted(Path(f"data/raw/sfgov/{dataset}/batches").glob("*.csv.gz"))


def unfinished_reads():
    return [*Path("data/state/api").glob("*/reads/*/*")]


def quarantine(dataset="cases"):
    import pyarrow.parquet

    path = f"data/quarantine/sfgov/{dataset}/load_dataset.parquet"
    return pyarrow.parquet.read_table(path).to_pylist()
