"""Whatever happens to the portal and to the runs, the table ends up equal to the portal."""

import itertools
import random
from collections import Counter
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from etl.demo.server import Response
from etl.sfgov import LoadDataset
from tests.sfgov.site import batches, cases, load, quarantine, rows, unfinished_reads
from tests.support.kills import KILLS, Killer
from tests.support.running import attempt, start

pytestmark = pytest.mark.slow

LOAD = ("luigi", "--module", "etl.sfgov", "LoadDataset")


class Turmoil:
    def __init__(self, site, seed):
        self.site, self.dice = site, random.Random(seed)
        self.fresh = itertools.count(100)
        self.removed = []
        changes = [self.insert, self.update, self.delete, self.tie, self.revive]
        changes = [*changes, *changes, site.republish, self.new_column]
        # A shuffled deck, so that every seed meets every kind of change.
        self.deck = itertools.cycle(self.dice.sample(changes, len(changes)))

    def strike(self):
        with self.site.lock:
            next(self.deck)()

    def insert(self):
        self.site.add(*itertools.islice(self.fresh, self.dice.randint(1, 9)))

    def update(self):
        for number in self.dice.sample(self.site.numbers(), 4):
            self.site.change(number, status_notes=self.dice.choice([None, 'a,\n"b"', "é"]))

    def delete(self):
        self.removed += (gone := self.dice.sample(self.site.numbers(), 2))
        self.site.remove(*gone)

    def revive(self):
        if self.removed:
            self.site.add(self.removed.pop())

    def tie(self):
        stamp = self.site.clock
        self.site.add(next(self.fresh), at=stamp - timedelta(minutes=self.dice.choice([0, 5])))
        self.site.change(self.dice.choice(self.site.numbers()), at=stamp, street="TIE ST")

    def new_column(self):
        """Filled without a change to any row's :updated_at."""
        name = f"extra_{next(self.fresh)}"
        self.site.cases.columns[name] = (name, "number")
        for row in self.dice.sample([*self.site.cases.rows.values()], 5):
            row[name] = "1.5"
        self.site.tick(seconds=1)

    def meddle(self, request):
        roll, reply = self.dice.random(), self.site.honestly(request)
        if roll < 0.06:
            self.strike()
        elif roll < 0.25:
            return self.dice.choice(
                [
                    Response(status=self.dice.choice([202, 429, 500, 503])),
                    replace(reply, body=reply.body[: len(reply.body) // 2]),
                    Response(b"[]", headers={**reply.headers, "X-SODA2-Data-Out-Of-Date": "true"}),
                ]
            )
        return None

    def killed_run(self):
        """The real command, killed when it makes one of its first few requests."""
        countdown = itertools.count(self.dice.randint(3, 6), -1)
        with start(*LOAD) as process:
            self.site.meddle = lambda _: next(countdown) == 0 and process.kill()
            process.communicate()


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(1, 8))]
)
def test_the_table_ends_equal_to_the_portal(site, warehouse_url, seed, monkeypatch):
    turmoil = Turmoil(site, f"{seed} {warehouse_url.partition(':')[0]}")
    site.set(page_rows=16)
    site.add(*range(1, 61))
    for turn in range(6):
        site.set(compare_hours=turmoil.dice.choice([0, 20]))
        turmoil.strike()
        turmoil.strike()
        if turn == 2:
            turmoil.killed_run()
        site.meddle = turmoil.meddle if turn % 3 else lambda request: None
        result = attempt(LoadDataset())
        assert result.ok or "Try again" in result.error, result.error
        if turn % 3 == 0:
            # Only deletions may wait for a comparison of keys.
            table = cases()
            assert {key: table.get(key) for key in site.numbers()} == site.expected()
    site.meddle = lambda request: None
    site.set(compare_hours=0)
    load()
    assert cases() == site.expected()
    monkeypatch.setenv("ETL_FORCE", "LoadDataset")
    load()
    assert cases() == site.expected()


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("kills", KILLS)
def test_a_kill_at_any_moment_loses_and_doubles_nothing(site, warehouse_url, kills):
    site.set(page_rows=100, compare_hours=0)
    site.add(*range(1, 301))
    killer = Killer()
    killer.undisturbed(*LOAD)
    bad = []
    for turn in killer.turns(kills):
        before = cases()
        site.remove(next(number for number in site.numbers() if number > 0))
        site.add(*range(1000 + 150 * turn, 1150 + 150 * turn))
        site.change(300, status_notes=f"Turn {turn}")
        bad.append(-1 - turn)
        site.add(bad[-1], status_description="Bad")
        after = {key: row for key, row in site.expected().items() if key not in bad}
        killer.kill(*LOAD)
        assert cases() in (before, after)
        load()
        assert cases() == after
    per_batch = Counter(row["_batch"] for row in rows("sfgov_cases_raw"))
    assert per_batch == {1: 300} | dict.fromkeys(range(2, turn + 2), 153)
    assert (len(batches()), len(quarantine())) == (turn + 1, turn)
    assert not [*Path("data").rglob("*.tmp*"), *unfinished_reads()]


@pytest.mark.parametrize("cleared", [".jsonl", ".json"])
def test_pages_that_a_kill_left_half_cleared_are_not_taken_for_all(site, monkeypatch, cleared):
    def clear_one(folder, **options):
        for file in Path(folder).rglob(f"*{cleared}"):
            file.unlink()

    site.set(page_rows=10, compare_hours=0)
    site.add(*range(1, 101))
    load()
    monkeypatch.setattr("etl.sources.api.custom_fetch.shutil", SimpleNamespace(rmtree=clear_one))
    for _ in range(2):
        load()
        assert [file for read in unfinished_reads() for file in read.iterdir()]
    assert cases() == site.expected()
