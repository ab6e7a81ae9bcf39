"""Paging, the cursor's spelling and the limiter, each with no task."""

import json
import random
import time
from datetime import UTC, datetime, timedelta

import pytest
import time_machine

import etl
from etl.demo.server import Response, Server
from etl.sources import api, rate_limit
from etl.sources.api.paging import RecordsShifted
from etl.sources.api.replies import Page, as_lines
from etl.sources.rate_limit import Limit, RateLimiter


def test_offset_paging_skips_no_record_that_was_there_throughout():
    paging, finished = api.offset("offset"), 0
    for dice in map(random.Random, range(300)):
        source, size, read = set(dice.sample(range(99), 30)), dice.randrange(2, 9), set()
        lasting, position = set(source), paging.first()
        try:
            while position:
                start = position.parameters["offset"]
                records = [{"id": n} for n in sorted(source)[start : start + size]]
                page = Page.of(api.Reply("http://shop", 200, {}, json.dumps(records).encode()), "")
                read |= {record["id"] for record in paging.new_records(page, position, ["id"])}
                position = paging.after(page, position, ["id"])
                source ^= set(dice.sample(range(99), dice.randrange(3)))
                lasting &= source
        except RecordsShifted:
            continue
        finished += 1
        assert read >= lasting
    assert finished > 150


@pytest.mark.parametrize(
    ("newest", "options", "sent"),
    [
        ("2026-01-05T10:30:00.123Z", {}, "2026-01-05T09:30:00Z"),
        ("2026-01-05 10:30:00", {}, "2026-01-05 09:30:00"),
        ("2026-01-05T10:30:00+02:00", {}, "2026-01-05T09:30:00+02:00"),
        ("2026-01-05T10:30:00+02:00", {"format": "%d %H:%MZ"}, "05 07:30Z"),
        ("2026-01-05", {}, "2026-01-04"),
        ("1767609000.5", {"unit": "seconds"}, 1767605400),
        ("1767609000123", {"unit": "milliseconds"}, 1767605400000),
    ],
)
def test_a_cursor_is_sent_as_the_source_spells_it(newest, options, sent):
    cursor = api.since("updated_at", "since", **options)
    assert cursor.start(cursor.mark(newest, timedelta(0), datetime(2030, 1, 1, tzinfo=UTC))) == sent


def test_a_limit_holds_when_old_calls_are_merged(monkeypatch):
    monkeypatch.setattr(rate_limit, "_MOST_ENTRIES", 12)
    limiter, moments = RateLimiter("shop", [Limit(30, 60), Limit(3, 1)]), []
    with time_machine.travel(datetime.now(UTC)) as clock:
        monkeypatch.setattr(time, "sleep", clock.shift)
        for _ in range(100):
            with limiter.call(free_on=ConnectionError):
                moments.append(time.time())
    for calls, seconds in [(30, 60), (3, 1)]:
        assert min(b - a for a, b in zip(moments, moments[calls:], strict=False)) >= seconds
    assert moments[-1] - moments[0] < 400


@pytest.mark.parametrize(("asked", "waited"), [("30", 30), ("3600", 0)])
def test_a_short_retry_after_holds_back_other_clients(monkeypatch, asked, waited):
    monkeypatch.setenv("ETL_HTTP__ATTEMPTS", "1")
    refusal = Response(status=429, headers={"Retry-After": asked})
    with Server(lambda request: refusal) as server, time_machine.travel(datetime.now(UTC)) as clock:
        with pytest.raises(api.Transient):
            etl.Http(limiter=RateLimiter("shop")).json(server.url)
        monkeypatch.setattr(time, "sleep", clock.shift)
        began = time.time()
        with RateLimiter("shop").call(free_on=ConnectionError):
            assert time.time() - began == pytest.approx(waited, abs=5)


def test_a_record_is_spelled_alike_whatever_its_page_holds():
    record = {"text": "".join(map(chr, range(300))) + "\u2028😀", "n": [10**30, None, True, {}]}
    [alone] = as_lines([record]).splitlines()
    assert json.loads(alone) == record
    assert as_lines([record, "\ud83d"]).splitlines() == [alone, b'"?"']
