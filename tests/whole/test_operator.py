"""A simulated operator changes everything that can be changed, and loses nothing unawares.

The model reads the raw layer as docs/formats.md describes it, and works the tables out in Python.
"""

import csv
import json
import os
import shutil
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import etl
from etl.warehouse import partition_list, partitions
from etl.warehouse.publishing import guards, reshaping
from tests.support.forking import forked

DAYS = range(1, 7)
FILES = ["prices", *map(str, DAYS)]


class Operator(RuleBasedStateMachine):
    def __init__(self, new_warehouse, tally):
        super().__init__()
        self.new_warehouse, self.tally = new_warehouse, tally
        self.home = tempfile.mkdtemp(dir=Path.cwd())
        os.chdir(self.home)
        Path("sources/events").mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("operated.py"), "shop.py")
        self.url, self.folder, self.today = new_warehouse(), "server", 2
        self.rate, self.offset, self.column, self.is_text = 1, 0, "amount", False
        self.clock = 0
        # The code and settings that last loaded each table or partition.
        self.loaded_with = {}
        # The days that each data folder or backup has published.
        self.days_of = defaultdict(set)
        self.has_two_histories = False
        self.write_query()
        for name in FILES:
            self.write_file(name, 12)
        self.add_event_file([(1, 1)])

    def teardown(self):
        os.chdir(Path(self.home).parent)
        shutil.rmtree(self.home)

    @invariant()
    def count_the_step(self):
        self.tally["steps"] += 1

    # The sources, the code and the settings

    def tick(self):
        self.clock += 1
        return self.clock

    def write_file(self, name, rows):
        stamp = self.tick()
        lines = "".join(f"{number},{stamp}\n" for number in range(rows))
        Path(f"sources/{name}.csv").write_text(f"id,amount\n{lines}")

    def add_event_file(self, versions):
        rows = [{"id": key, "version": version} for key, version in versions]
        Path(f"sources/events/{self.tick():05}").write_text(json.dumps(rows))

    def write_query(self):
        value = f"(amount * $rate + {self.offset}){'::VARCHAR' * self.is_text}"
        Path("stage_rows.sql").write_text(f"SELECT id, {value} AS {self.column} FROM source")

    @property
    def logic(self):
        return self.rate, self.offset, self.column, self.is_text

    @rule(name=st.sampled_from(FILES), rows=st.sampled_from([11, 12, 13, 0]))
    def edit_a_file(self, name, rows):
        self.write_file(name, rows)

    @rule(
        keys=st.lists(st.integers(0, 30), min_size=1, max_size=3), kind=st.sampled_from([1, 0, -1])
    )
    def new_events_come_and_old_ones_expire(self, keys, kind):
        """Their versions are new, late or bad."""
        for path in Path("sources/events").iterdir():
            path.unlink()
        self.add_event_file([(key, kind * self.tick()) for key in keys])

    @rule(what=st.sampled_from(["query", "setting", "name", "type", "python"]))
    def edit_the_pipeline(self, what):
        self.offset += what == "query"
        self.rate += what == "setting"
        self.is_text ^= what == "type"
        if what == "name":
            self.column = "total" if self.column == "amount" else "amount"
        if what == "python":
            # The checks of the keyed load change, and its rows do not.
            code = Path("shop.py").read_text()
            limit = f'between("version", 0, {10**6 + self.tick()}'
            start = code.index('between("version", 0')
            Path("shop.py").write_text(code[:start] + limit + code[code.index(")", start) :])
        self.write_query()

    @rule()
    def a_day_passes(self):
        self.today = min(self.today + 1, DAYS[-1])

    # Accidents

    @rule(part=st.sampled_from(["staged", "warehouse"]))
    def lose(self, part):
        if part == "warehouse":
            self.url, self.loaded_with = self.new_warehouse(), {}
        else:
            shutil.rmtree(Path(self.folder, part), ignore_errors=True)

    @precondition(lambda self: Path(self.folder).exists())
    @rule(restore=st.booleans())
    def back_up_or_restore(self, restore):
        source, target = ("backup", self.folder) if restore else (self.folder, "backup")
        if Path(source).exists():
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(source, target)
            self.days_of[target] = set(self.days_of[source])
            self.has_two_histories |= restore

    @rule()
    def go_to_the_other_folder(self):
        self.folder = "laptop" if self.folder == "server" else "server"
        self.has_two_histories = True

    # Commands

    @initialize()
    def first_run(self):
        self.run([], None)

    @rule(
        options=st.sampled_from(
            [
                *[[]] * 4,
                ["--offline"],
                *(["--force", task] for task in ("Get", "StageRows", "LoadDay", "LoadEvents")),
                ["--allow-shrink", "StageRows"],
                ["--start-over", "LoadEvents"],
            ]
        ),
        kill_at=st.none() | st.none() | st.integers(1, 150),
    )
    def run(self, options, kill_at):
        before = self.tables()
        code, output = self.etl(
            "run", "shop:Summary", "--today", self.today, *options, kill_at=kill_at
        )
        after = self.check(before, options, output)
        is_offline = "--offline" in options
        self.tally[{0: "succeeded", 1: "failed"}.get(code, "killed")] += 1
        if code:
            assert code == -9 or self.explains(output, is_offline), output
            return
        for place in ["prices", "events", self.today - 1, self.today]:
            assert after.get(place, []) in self.expected(place, is_offline), (place, output)
            if not is_offline and place != "events":
                assert self.current_edition(place) == Path(f"sources/{place}.csv").read_text()
        for day in after.keys() & self.days_of[self.folder] if not self.has_two_histories else ():
            assert after[day] in self.expected(day, offline=True), (day, output)
        report = Path(self.folder, f"reports/shop/{self.today}/Summary.json")
        reported = [json.loads(row) for row in json.loads(report.read_text())["sales"]]
        assert len(reported) == sum(len(after.get(day, [])) for day in DAYS)
        for row in reported:
            day = int(row.pop("day")[-2:])
            assert filled(row) in after[day]

    @rule()
    def run_plainly(self):
        self.run([], None)

    @rule(
        command=st.sampled_from(["prune --yes", "verify --repair", "backfill shop:LoadDay --stale"])
    )
    def maintain(self, command):
        before = self.tables()
        code, output = self.etl(*command.split())
        after = self.check(before, [], output)
        self.tally[command.split()[0]] += 1
        assert not code or self.has_two_histories or self.explains(output, False), output
        if command == "verify --repair" and not code:
            assert self.days_of[self.folder] <= after.keys(), output

    def etl(self, *arguments, kill_at=None):
        env = {"ETL_DATA_DIR": self.folder, "ETL_WAREHOUSE": self.url, "ETL_SHOP__RATE": self.rate}
        env |= {"ETL_PRUNE__STAGED_DAYS": 0, "ETL_PRUNE__SUPERSEDED_DAYS": 0}
        code, output = forked(*arguments, env=env, kill_at=kill_at)
        assert "Traceback" not in output, output
        return code, output

    def explains(self, output, is_offline):
        """A command may fail only for one of these reasons."""
        has_empty_file = any(
            text.count("\n") == 1 for name in FILES for text in self.editions(name)[-1:]
        )
        reasons = {
            "would shrink to 0": has_empty_file,
            "cannot be rebuilt": self.has_two_histories,
            "does not hold what it was made from": self.has_two_histories,
            "the run is offline": is_offline,
        }
        return any(holds and text in output for text, holds in reasons.items())

    # What has to hold after any command

    def check(self, before, options, output):
        after = self.tables()
        for place in before.keys() | after.keys():
            old, new = before.get(place, []), after.get(place, [])
            if place in after and (new != old or place not in before):
                assert new in self.expected(place, offline=True), (place, output)
            if place == "events" and "--start-over" not in options:
                versions = {dict(row)["id"]: dict(row)["version"] for row in new}
                lost = [
                    row for row in map(dict, old) if versions.get(row["id"], -1) < row["version"]
                ]
                assert not lost, output
            elif place != "events" and old and not new:
                has_new_logic = self.loaded_with[place] != self.logic
                assert has_new_logic or "--allow-shrink" in options, (place, output)
            if new != old:
                self.loaded_with[place] = self.logic
                if place in DAYS:
                    self.days_of[self.folder].add(place)
            if place in DAYS and not new:
                for days in self.days_of.values():
                    days.discard(place)
        names = {name for day in DAYS for row in after.get(day, []) for name, _ in row}
        assert len(names) <= 2, f"The days have different columns.\n{output}"
        return after

    def tables(self):
        """The rows of each table, and of each day of sales."""
        warehouse, found = etl.Warehouse.at(self.url), defaultdict(list)
        for table in {"prices", "events", "sales"}.intersection(warehouse.tables()):
            for row in warehouse.query(f"SELECT * FROM {table}").to_pylist():
                found[row.pop("day").day if table == "sales" else table].append(filled(row))
        return {place: sorted(rows) for place, rows in found.items()}

    # The model

    def editions(self, name):
        return [p.read_text() for p in sorted(Path(self.folder).glob(f"raw/shop/{name}/rows/2*"))]

    def current_edition(self, name):
        folder = Path(self.folder, f"raw/shop/{name}/rows")
        receipt = json.loads((folder / ".receipt").read_text())
        return (folder / receipt["stored"]["edition"]).read_text()

    def expected(self, place, offline):
        """The contents that would be right. Offline, an empty file gives way to an earlier one."""
        if place == "events":
            newest = {}
            for manifest in sorted(Path(self.folder).glob("raw/shop/events/*.batch")):
                batch = manifest.with_name(json.loads(manifest.read_text())["file"])
                for row in json.loads(batch.read_text()):
                    if row["version"] >= newest.get(row["id"], 0):
                        newest[row["id"]] = row["version"]
            return [sorted(filled({"id": key, "version": v}) for key, v in newest.items())]
        texts = [self.current_edition(place)]
        texts += self.editions(place) if offline and texts[0].count("\n") == 1 else []
        kind = str if self.is_text else int
        return [
            sorted(
                filled({"id": int(key), self.column: kind(int(amount) * self.rate + self.offset)})
                for key, amount in csv.reader(text.splitlines()[1:])
            )
            for text in texts
        ]


def filled(row):
    return tuple(sorted((name, value) for name, value in row.items() if value is not None))


@pytest.fixture
def simulate(request, warehouse_url, tmp_path):
    kind = {"postgresql": "postgres", "mysql": "mariadb"}.get(warehouse_url.partition(":")[0])

    def new_warehouse():
        if kind:
            return request.getfixturevalue(f"{kind}_server").new_database()
        return f"duckdb:///{tempfile.mkdtemp(dir=tmp_path)}/warehouse.duckdb"

    def simulate(steps, first_seed):
        tally = Counter()
        options = settings(
            max_examples=1 + steps // 200,
            stateful_step_count=min(steps, 50),
            phases=[Phase.generate],
            derandomize=False,
            suppress_health_check=list(HealthCheck),
            report_multiple_bugs=False,
        )
        while tally["steps"] < steps:
            make = seed(first_seed + tally["steps"])(lambda: Operator(new_warehouse, tally))
            run_state_machine_as_test(make, settings=options)
        print(dict(tally))
        return tally

    return simulate


@pytest.mark.parametrize(
    ("steps", "first_seed"),
    [(25, 0), *(pytest.param(850, n * 10_000, marks=pytest.mark.soak) for n in range(1, 5))],
)
def test_an_operator_loses_nothing_unawares(simulate, steps, first_seed):
    assert simulate(steps, first_seed)["succeeded"] >= steps / 25


FAULTS = {
    "a second folder replaces a fuller table": [(guards, "require_nothing_lost", None)],
    "an empty file empties its table": [(guards, "shrinkage", None)],
    "old partitions keep old code": [
        (partitions, "stale", []),
        (reshaping, "has_other_columns", 0),
    ],
    "a lost warehouse is not refilled": [(partition_list, "tables", [])],
}


@pytest.mark.soak
@pytest.mark.parametrize("warehouse_url", ["duckdb"], indirect=True)
@pytest.mark.parametrize("fault", FAULTS)
def test_the_simulation_catches_a_fault_that_is_put_in(simulate, monkeypatch, fault):
    for module, name, result in FAULTS[fault]:
        monkeypatch.setattr(module, name, lambda *_, result=result: result)
    with pytest.raises(AssertionError) as caught:
        simulate(1500, 0)
    print(str(caught.value)[:300])
