import shutil
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlencode

import pytest

from etl.demo.server import Response, Server
from etl.sfgov import LoadDataset, probes, report
from etl.sfgov.demo_portal import timestamp
from etl.sfgov.state import Position
from tests.sfgov.site import (
    KEY,
    NOW,
    batches,
    cases,
    fetch,
    is_later_page,
    keys_in,
    load,
    refusal,
    rows,
    unfinished_reads,
)


def test_every_page_is_read_and_only_changes_follow(site):
    site.set(page_rows=500)
    site.add(*range(1, 1200))
    site.add(1200)
    load()
    assert cases() == site.expected()

    site.rows_served = 0
    site.change(7, status_notes="Seen again")
    site.add(1201)
    load()
    assert cases() == site.expected()
    assert site.rows_served == 3
    assert keys_in(batches()[1]) == [7, 1201]
    raw = [row for row in rows("sfgov_cases_raw") if row[KEY] == "7"]
    assert [row["_batch"] for row in raw] == [1, 2]
    assert raw[1]["lat"] == site.cases.rows[7]["lat"]


def test_nothing_new_adds_nothing_even_after_a_full_replace(site):
    site.add(*range(1, 20))
    load()
    site.rows_served = 0
    assert load().built == ["FetchDataset"]
    assert site.rows_served == 0
    site.republish()
    shutil.rmtree("data/state")
    assert load().built == ["FetchDataset"]
    assert (site.rows_served, len(batches())) == (19, 1)
    fetch()
    assert site.rows_served == 19


def test_ties_and_late_rows_are_caught(site):
    site.add(1, 2, 3)
    cursor = site.clock
    fetch()
    site.add(4, at=cursor)
    site.add(5, at=cursor - timedelta(minutes=10))
    site.change(2, at=cursor, status_notes="Same stamp")
    site.add(6, at=cursor - timedelta(days=1))
    fetch()
    assert keys_in(batches()[-1]) == [2, 4, 5]
    site.set(compare_hours=0)
    fetch()
    assert keys_in(batches()[-1]) == [6]


def test_a_settled_bulk_upload_is_not_read_again(site, monkeypatch):
    monkeypatch.setattr("etl.sfgov.extract._BULK_UPLOAD_ROWS", 10)
    site.add(*range(1, 21))
    fetch()
    site.change(1, status_notes="Later")
    fetch()
    assert (site.rows_served, keys_in(batches()[1])) == (21, [1])


def test_a_bulk_upload_is_remembered_under_its_stored_name():
    assert Position.model_validate({"crowded": True}).has_bulk_upload


def test_a_future_date_does_not_hold_up_a_business_cursor(site):
    site.set(cases__cursor="updated_datetime")
    site.add(1, updated_datetime="2999-01-01T00:00:00.000")
    fetch()
    site.add(2, updated_datetime=timestamp(NOW + timedelta(hours=1)))
    fetch()
    assert keys_in(batches()[-1]) == [2]


def test_the_window_is_30_days_and_widening_it_backfills(site):
    site.add(1, days_ago=29)
    site.add(2, days_ago=32)
    site.add(3, days_ago=400)
    fetch()
    site.set(since=(NOW - timedelta(days=60)).date())
    fetch()
    assert [*map(keys_in, batches())] == [[1], [2]]


def test_deletions_keep_to_the_window_and_survive_a_rebuild(site, monkeypatch):
    site.set(cases__since="2020-01-01")
    site.add(*range(1, 11))
    site.add(11, days_ago=100)
    load()
    site.set(cases__since=(NOW - timedelta(days=30)).date())
    site.remove(3, 11)
    fetch()
    assert len(batches()) == 1
    site.set(compare_hours=0)
    load()
    kept = [1, 2, *range(4, 12)]
    assert sorted(cases()) == kept
    assert [row[KEY] for row in rows("sfgov_cases_raw") if row["_deleted"]] == ["3"]

    Path("data/warehouse.duckdb").unlink()
    monkeypatch.setenv("ETL_OFFLINE", "1")
    load()
    assert sorted(cases()) == kept


def test_a_sharp_shrink_waits_for_the_operator(site, monkeypatch):
    site.set(compare_hours=0)
    site.add(*range(1, 21))
    load()
    site.remove(*range(3, 21))
    assert "20 rows would shrink to 2" in refusal()
    assert (len(cases()), len(batches())) == (20, 1)
    monkeypatch.setenv("ETL_ALLOW_SHRINK", "FetchDataset")
    load()
    assert sorted(cases()) == [1, 2]


def test_a_dataset_with_no_key_is_replaced_whole(site):
    notices = [{"docusignid": "same", "filingtype": f"kind {n // 2}"} for n in range(10)]
    site.contracts.insert(notices, site.tick())
    load("contracts")
    site.contracts.rows.clear()
    site.contracts.insert(reversed(notices), site.tick())
    assert load("contracts").built == ["FetchDataset"]

    site.contracts.rows.popitem()
    site.tick()
    load("contracts")
    assert (len(rows("sfgov_contracts")), len(rows("sfgov_contracts_raw"))) == (9, 19)
    site.contracts.rows.clear()
    site.tick()
    assert "9 rows would shrink to 0" in refusal("contracts")


def test_an_interrupted_extract_is_no_batch_and_resumes(site):
    site.set(page_rows=5)
    site.add(*range(1, 21))
    site.meddle = lambda request: site.rows_served == 15 and Response(status=503)
    assert "503" in refusal()
    assert not batches()
    site.meddle = lambda request: None
    fetch()
    assert (site.rows_served, keys_in(*batches())) == (20, site.numbers())
    assert not unfinished_reads()


@pytest.mark.parametrize("says_version", [True, False])
def test_a_dataset_replaced_between_pages_is_read_again(site, says_version):
    site.set(page_rows=5)
    site.add(*range(1, 13))

    def meddle(request):
        if is_later_page(request) and 1 in site.numbers():
            site.remove(1)
            site.republish()
        return None if says_version else replace(site.honestly(request), headers={})

    site.meddle = meddle
    fetch()
    assert keys_in(*batches()) == list(range(2, 13))


def test_a_dataset_that_never_holds_still_is_an_error(site):
    site.add(1)
    site.meddle = lambda request: is_later_page(request) and site.republish()
    assert "changed on the portal during each of 4 attempts" in refusal()


def test_passing_faults_are_asked_again(site):
    site.set(page_rows=2)
    site.add(*range(1, 10))
    stale = site.cases.headers([]) | {"X-SODA2-Data-Out-Of-Date": "true"}
    older = {"X-SODA2-Truth-Last-Modified": "Mon, 01 Jan 2001 00:00:00 GMT"}
    faults = [
        *(Response(b"[]", headers=stale), Response(b"[]", headers=older), None),
        *(Response(b"[]", 202), Response(status=429), Response(status=500), None),
        *(Response(b'[{":id": "row-1"}'), Response(b"<html>"), Response(b'[{"a": }]'), None),
        *(Response(b"null"), Response(status=204), None),
    ]
    site.meddle = lambda request: faults.pop(0) if faults and is_later_page(request) else None
    fetch()
    assert (faults, keys_in(*batches())) == ([], site.numbers())


def test_a_portal_that_serves_short_pages_is_read_to_the_end(site):
    site.add(*range(1, 10))
    site.meddle = lambda r: site.honestly(replace(r, query=r.query | {"$limit": "4"}))
    fetch()
    assert keys_in(*batches()) == site.numbers()


def test_the_token_stays_with_its_host(site):
    site.add(1)

    def moved(request):
        there = f"{site.url}{request.path}?{urlencode(request.query)}"
        return Response(status=301, headers={"Location": there})

    with Server(moved) as old_host:
        site.set(url=old_host.url, token="s3cret", contracts__url=site.url)
        fetch()
        fetch("contracts")
    assert keys_in(*batches()) == [1]
    assert {request.headers["X-App-Token"] for request in old_host.requests} == {"s3cret"}
    assert {request.headers["X-App-Token"] for request in site.requests} == {None}
    assert not [p for p in Path("data").rglob("*") if p.is_file() and b"s3cret" in p.read_bytes()]


def test_a_wrong_token_is_not_tried_twice(site):
    site.meddle = lambda request: Response.json({"message": "Invalid app_token specified"}, 403)
    assert "Invalid app_token specified. The token is wrong" in refusal()
    assert len(site.requests) == 1


def test_requests_are_spaced(site):
    site.set(pause_seconds=0.2)
    moments = []
    site.meddle = lambda request: moments.append(time.monotonic())
    fetch()
    assert len(moments) == 3
    assert min(moments[1] - moments[0], moments[2] - moments[1]) >= 0.2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cases__id": "zzzz-zzzz"}, "There is no dataset zzzz-zzzz there"),
        ({"cases__id": "311"}, "sfgov.datasets.cases.id"),
        ({"cases__key": "case_id"}, "key names case_id, and the portal has only"),
        ({"cases__window": "street"}, "window names street, which does not hold dates"),
        ({"cases__cursor": "x' OR 1=1"}, "sfgov.datasets.cases.cursor"),
        ({"contracts__since": "2020-01-01"}, "`since` needs `window`"),
        ({"since": "2999-01-01"}, "is in the future"),
        ({"cases__checks": [{"unique": "street"}]}, "needs all the rows at once"),
        ({"cases_raw__id": "abcd-1234"}, "cannot name a dataset"),
    ],
)
def test_a_mistaken_setting_is_named(site, settings, message):
    site.set(**settings)
    assert message in refusal()


def test_a_name_cannot_move_to_another_dataset(site):
    fetch()
    site.set(cases__id="pv99-gzft")
    assert "--start-over FetchDataset" in refusal()


def test_starting_over_loads_the_other_dataset_alone(site, monkeypatch):
    site.add(1, 2)
    load()
    site.datasets["abcd-1234"] = site.cases
    site.remove(1, 2)
    site.add(3, at=site.clock - timedelta(days=1))
    site.set(cases__id="abcd-1234")
    monkeypatch.setenv("ETL_START_OVER", "FetchDataset")
    load()
    assert (cases(), len(rows("sfgov_cases_raw"))) == (site.expected(), 1)


def test_a_moved_host_is_the_same_source(site):
    site.add(1)
    fetch()
    site.add(2)
    with Server(site) as new_host:
        site.set(url=new_host.url)
        fetch()
    assert [*map(keys_in, batches())] == [[1], [2]]


def test_a_shrink_that_max_shrink_allows_reaches_the_table(site):
    site.set(compare_hours=0, cases__max_shrink=0.9)
    site.add(*range(1, 121))
    load()
    site.remove(*range(21, 121))
    load()
    assert cases() == site.expected()
    assert report.results(LoadDataset().output().facts)["rows_deleted"] == 100


def test_a_key_that_left_while_there_was_no_key_can_return(site):
    notices = [{"docusignid": str(n)} for n in range(10)]
    site.contracts.insert(notices, site.tick())
    load("contracts")
    site.contracts.rows.popitem()
    site.tick()
    load("contracts")
    site.set(contracts__key="docusignid")
    site.contracts.insert(notices[-1:], site.tick())
    load("contracts")
    assert len(rows("sfgov_contracts")) == 10


def test_rows_that_share_a_key_are_compared_as_a_set(site):
    site.set(contracts__key="docusignid", contracts__cursor="", compare_hours=0)
    site.contracts.insert([{"docusignid": "1", "filingtype": kind} for kind in "ab"], site.tick())
    load("contracts")
    site.contracts.update(1, {"filingtype": "c"}, site.tick())
    load("contracts")
    assert load("contracts").built == ["FetchDataset"]
    assert [row["filingtype"] for row in rows("sfgov_contracts")] == ["b"]
    del site.contracts.rows[2]
    site.tick()
    load("contracts")
    assert [row["filingtype"] for row in rows("sfgov_contracts")] == ["c"]


def test_a_view_with_no_row_ids_is_named(site):
    site.meddle = lambda request: "resource" in request.path and Response.json([{KEY: "1"}])
    assert "filtered or grouped view" in refusal()


def test_a_newer_batch_format_is_refused(site):
    fetch()
    manifest = batches()[0].with_name("00000001.batch")
    head, _, tail = manifest.read_text().rpartition('"format": 1')
    manifest.write_text(f'{head}"format": 2{tail}')
    assert "Upgrade etl" in refusal()


def test_probes_read_only_metadata(site):
    site.set(contracts__enabled=False)
    assert [probe() for probe in probes().values()] == ["vw6y-z8j6 has 20 columns"]
    assert (len(site.requests), Path("data").exists()) == (1, False)


def test_refused_extracts_do_not_pile_up(site):
    for number in (1, 2):
        site.add(number, lat="north")
        assert "rows are bad" in refusal()
    assert len(unfinished_reads()) == 1
