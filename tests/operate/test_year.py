"""A year of scheduled runs on a fake clock."""

import os
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
import time_machine

import etl
from etl.core import run
from etl.operate import prune, runs, schedule
from etl.operate.pipelines import Pipeline
from etl.operate.status import status_of
from tests.support.running import attempt

BERLIN = ZoneInfo("Europe/Berlin")
START = datetime(2027, 1, 1, tzinfo=UTC)


def days(first, last):
    return {first + timedelta(n) for n in range((last - first).days + 1)}


OUTAGE = days(date(2027, 2, 10), date(2027, 2, 12))
HICCUP = date(2027, 5, 5)
DOWNTIME = days(date(2027, 7, 1), date(2027, 7, 9))
FROZEN = days(date(2027, 9, 1), date(2027, 9, 6))


def source():
    return Path("source.txt").read_text()


class FetchToday(etl.Fetch):
    def output(self):
        return self.raw("today.txt")

    def max_age(self):
        return timedelta(0)

    def request(self):
        return "today"

    def fetch(self):
        if source() == "down":
            raise etl.EtlError("The source is down.")
        self.output().write_text(source())


class StageToday(etl.Task):
    def requires(self):
        return FetchToday()

    def output(self):
        return self.staged("today.parquet")

    def build(self):
        self.output().write_text(self.input().read_text())


@pytest.fixture
def sent(monkeypatch):
    """Delivery itself is tested with a real mail server in test_schedule.py."""
    sent = []
    monkeypatch.setenv("ETL_ALERTS__URLS", "mailto://127.0.0.1:1?from=never-used@example.org")
    monkeypatch.setattr(
        "etl.core.alerts.send",
        lambda title, body, *_, only: sent.append((date.today(), title, body)),
    )
    return sent


@pytest.mark.slow
def test_a_year_with_outages_clock_changes_and_downtime(sent, monkeypatch):
    monkeypatch.setenv("ETL_PRUNE__SUPERSEDED_DAYS", "30")
    monkeypatch.setenv("ETL_PRUNE__HISTORY_DAYS", "30")
    # 02:30 does not exist on 28 March, and comes twice on 31 October.
    daily = Pipeline(
        task="year:StageToday",
        cron="30 2 * * *",
        timezone=BERLIN,
        retry_minutes=20,
        max_data_age_hours=100,
    )
    launched, files, journals_read = [], {}, Counter()
    read = runs.read
    monkeypatch.setattr(runs, "read", lambda path: journals_read.update("n") or read(path))

    def launch(name, pipeline):
        now = datetime.now(BERLIN)
        is_down = now.date() in OUTAGE or (now.date() == HICCUP != launched[-1].date())
        content = min(FROZEN) if now.date() in FROZEN else now.date()
        Path("source.txt").write_text("down" if is_down else str(content))
        launched.append(now)
        with run.pinned(run.RunOptions(pipeline="daily")):
            result = attempt(StageToday())
        runs.journal.wait_until_closed()
        return None if result.ok else "It failed."

    with time_machine.travel(START) as clock:
        for day in sorted(days(START.date(), date(2027, 12, 31)) - DOWNTIME):
            # Every half hour through the night, and once at noon.
            for half_hours in [*range(7), 24]:
                clock.move_to(
                    datetime(*day.timetuple()[:3], 0, 0, 5, tzinfo=UTC)
                    + half_hours * timedelta(minutes=30)
                )
                with run.pinned():
                    schedule.tick("daily", daily, launch)
            if day.day == 28:
                for candidate in prune.candidates():
                    candidate.remove()
                journals_read.clear()
                runs._summaries.clear()
                assert status_of("daily", daily).health == "ok"
                assert journals_read["n"] == 1
                files[day.month] = sum(len(names) for _, _, names in os.walk("data"))

    per_day = Counter(moment.date() for moment in launched)
    assert per_day.keys() == days(START.date(), date(2027, 12, 31)) - DOWNTIME
    # At the first start and after the downtime there is one run at once, then the day's own.
    caught_up = {START.date(): 2, max(DOWNTIME) + timedelta(1): 2}
    assert {day: n for day, n in per_day.items() if n > 1} == {
        **caught_up,
        **dict.fromkeys(OUTAGE, 3),
        HICCUP: 2,
    }
    times = {moment.date(): f"{moment:%H:%M %Z}" for moment in launched}
    assert [times[date(2027, 3, 28)], times[date(2027, 10, 31)]] == ["03:00 CEST", "02:30 CEST"]
    assert [(day, title) for day, title, _ in sent] == [
        (min(OUTAGE), "etl: daily is failing"),
        (max(OUTAGE) + timedelta(1), "etl: daily has recovered"),
        (date(2027, 9, 5), "etl: daily is overdue"),
        (max(FROZEN) + timedelta(1), "etl: daily has recovered"),
    ]
    assert "The source is down." in sent[0][2]
    assert files[12] <= files[4] + 2 < 100


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/New_York", "Australia/Lord_Howe"])
@pytest.mark.parametrize("cron", ["30 1 * * *", "15 2 * * *", "0 3 * * *"])
def test_no_clock_change_skips_or_doubles_a_daily_time(zone, cron):
    pipeline = Pipeline(cron=cron, timezone=zone)
    moments = (START + timedelta(minutes=35 * n) for n in range(365 * 41))
    near_a_change = [m for m in moments if m.month in (3, 4, 10, 11)]
    times = {pipeline.next_time(moment) for moment in near_a_change[::2]}
    assert all(pipeline.next_time(moment) > moment for moment in near_a_change[1::2])
    assert set(Counter(t.astimezone(pipeline.timezone).date() for t in times).values()) == {1}
    spring = {t.astimezone(pipeline.timezone).date() for t in times}
    assert days(date(2027, 3, 3), date(2027, 4, 29)) <= spring
