"""Writes, rotates, truncates, compresses and kills at random. Each error must land once."""

import gzip
import random
import shutil
from collections import Counter
from datetime import datetime, timedelta

import pytest

from etl.logs import LoadErrors
from etl.logs.collect import rotation
from etl.logs.parse import scanner, table_rows
from tests.logs.support import TRACE, append, line, load, read_report, rows
from tests.support.kills import KILLS, Killer
from tests.support.running import build, command

pytestmark = pytest.mark.slow


class Application:
    """Writes one log, which is rotated under it. `written` counts its errors."""

    def __init__(self, log, dice):
        self.log, self.dice, self.written = log, dice, Counter()
        self._clock, self._unflushed = datetime(2026, 3, 1, 23, 59), b""
        self._begin()

    def act(self):
        for _ in range(self.dice.randint(1, 5)):
            steps = [self.write] * 4 + [self.rename, self.copytruncate, self.compress]
            self.dice.choice(steps)()

    def write(self):
        """Some events, of which the last may be cut anywhere."""
        text = self._unflushed + b"".join(self._event() for _ in range(self.dice.randint(1, 12)))
        cut = len(text) - self.dice.choice([0, self.dice.randrange(50)])
        append(self.log, text[:cut])
        self._unflushed = text[cut:]

    def flush(self, path=None):
        append(path or self.log, self._unflushed)
        self._unflushed = b""

    def rename(self):
        rotated = self.log.rename(self._make_room())
        self.flush(rotated)
        self._begin()

    def copytruncate(self):
        self.flush()
        shutil.copyfile(self.log, self._make_room())
        self.log.write_bytes(b"\0" * self.dice.choice([0, self.log.stat().st_size]))
        self._begin()

    def truncate(self):
        """With no copy, so call it only once the log has been read."""
        self.log.write_bytes(b"")
        self._begin()

    def compress(self):
        """As gzip does, which may be caught at any point before it removes the original."""
        for plain in sorted(self.log.parent.glob(f"{self.log.name}.*[0-9]")):
            packed = gzip.compress(plain.read_bytes())
            cut = self.dice.choice([None, None, len(packed), self.dice.randrange(len(packed))])
            plain.with_name(f"{plain.name}.gz").write_bytes(packed[:cut])
            if cut is None:
                plain.unlink()

    def _make_room(self):
        older = self.log.parent.glob(f"{self.log.name}.*")
        for path in sorted(older, key=lambda path: -int(path.suffixes[1][1:])):
            _, number, *packed = path.suffixes
            path.rename(f"{self.log}.{int(number[1:]) + 1}{''.join(packed)}")
        return self.log.with_name(f"{self.log.name}.1")

    def _begin(self):
        """Files begin alike, some for longer than the part that is compared first."""
        append(self.log, line("Starting " + "=" * self.dice.choice([0, 5000]), "INFO"))

    def _event(self):
        self._clock += timedelta(milliseconds=self.dice.randint(1, 999))
        level, trace = self.dice.choice(["INFO", "ERROR"]), self.dice.choice([None, TRACE])
        message, times = f"Заказ {self.dice.randrange(99)} 🚀", self.dice.choice([1, 1, 1, 2])
        if level == "ERROR":
            self.written[self.log.name, self._clock, message, trace] += times
        text = line(message, level, self._clock.isoformat(" ", "milliseconds"))
        return (text + (f"{trace}\n" if trace else "")).encode() * times


def assert_each_once(applications):
    written = sum((application.written for application in applications), Counter())
    assert Counter(rows('"log", occurred_at, error, trace')) == written
    return written


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(1, 40))]
)
def test_rotations(folder, seed, monkeypatch, request):
    monkeypatch.setattr(rotation, "BATCH_BYTES", 3000)
    monkeypatch.setattr(table_rows, "_LOOK_BACK", (100, 2 * scanner.MAX_EVENT_BYTES))
    dice = random.Random(seed)
    source = request.getfixturevalue("ssh").url(folder) if seed % 2 else folder
    application = Application(folder / "app.log", dice)
    for _ in range(20):
        application.act()
        if settles := dice.random() < 0.3:
            application.flush()
        load(source)
        if settles:
            assert_each_once([application])
            dice.choice([application.truncate, application.write])()
    application.flush()
    load(source)
    assert len(assert_each_once([application])) > 50

    step_by_step = rows()
    monkeypatch.setenv("ETL_FORCE", "LoadErrors")
    assert "LoadErrors" in build(LoadErrors(source=str(source))).built
    assert rows() == step_by_step


@pytest.mark.timeout(900)
@pytest.mark.parametrize("kills", KILLS)
def test_rotations_and_kills(folder, ssh, warehouse_url, kills):
    dice = random.Random(warehouse_url.partition(":")[0])
    applications = [Application(folder / name, dice) for name in ("app.log", "jobs.out")]
    run = ("luigi", "--module", "etl.logs", "ErrorReport", "--source", ssh.url(folder))
    killer = Killer(dice.random())
    for application in applications:
        application.write()
    killer.undisturbed(*run)
    for _ in killer.turns(kills):
        for application in applications:
            application.act()
        killer.kill(*run, "--workers", dice.choice([1, 2]))
    for application in applications:
        application.flush()
    command(*run)

    by_day = Counter(str(at.date()) for _, at, *_ in assert_each_once(applications).elements())
    for day, count in by_day.items():
        assert len(read_report(day, "logs")) == count
        assert sum(int(row["occurrence"]) for row in read_report(day, "stats")) == count
