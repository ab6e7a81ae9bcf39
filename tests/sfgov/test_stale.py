"""Replies from a replica that lags behind."""

import copy
import random
import shutil
from dataclasses import replace

import pytest

import etl
from etl.sfgov import FetchDataset
from etl.sfgov.demo_portal import Portal
from tests.sfgov.site import batches, cases, fetch, is_later_page, keys_in, load, refusal, rows

pytestmark = pytest.mark.slow


def replica(site, *, says_its_age=True):
    """Answers requests for rows from the datasets as they are now, marked as the portal does."""
    frozen = Portal(copy.deepcopy(site.datasets))

    def answer(request):
        if not request.path.startswith("/resource"):
            return None
        reply, truth = frozen(request), "X-SODA2-Truth-Last-Modified"
        marks = {"X-SODA2-Data-Out-Of-Date": "true", truth: site.honestly(request).headers[truth]}
        if says_its_age:
            marks["X-SODA2-Secondary-Last-Modified"] = reply.headers[truth]
        return replace(reply, headers={**reply.headers, **marks})

    return answer


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("runs", [4, pytest.param(200, marks=pytest.mark.soak)])
def test_first_runs_get_the_fresh_version_when_23_of_42_replies_are_stale(site, runs):
    site.set(page_rows=2)
    site.add(*range(1, 10))
    stale, dice = replica(site), random.Random(0)
    site.remove(1)
    site.republish()
    site.meddle = lambda request: dice.random() < 23 / 42 and stale(request)
    for _ in range(runs):
        fetch()
        assert keys_in(*batches()) == site.numbers()
        shutil.rmtree("data")


def test_pages_of_two_versions_are_never_mixed(site):
    site.add(1, 2)
    stale = replica(site)
    site.add(3)
    site.meddle = lambda request: is_later_page(request) and stale(request)
    assert "changed on the portal during each" in refusal()
    assert not batches()


@pytest.mark.parametrize("has_fresh_probe", [False, True])
def test_a_lasting_mark_loads_the_older_version_and_says_so(site, monkeypatch, has_fresh_probe):
    warnings = []
    monkeypatch.setattr(etl.log, "warning", lambda text, *values: warnings.append(text % values))
    site.add(*range(1, 10))
    stale, older = replica(site), site.expected()
    site.change(1, status_notes="Later")
    site.add(10)
    site.meddle = lambda r: not (has_fresh_probe and r.query.get("$limit") == "1") and stale(r)
    load()
    assert cases() == older
    assert FetchDataset().output().facts["stale"]
    assert any("only from an out-of-date replica" in warning for warning in warnings)
    site.meddle = lambda request: None
    load()
    assert cases() == site.expected()


@pytest.mark.parametrize("says_its_age", [True, False])
def test_a_stale_version_brings_its_changes_and_deletes_nothing(site, says_its_age):
    site.set(compare_hours=0)
    site.add(*range(1, 10))
    load()
    site.remove(1)
    site.add(10)
    site.meddle = replica(site, says_its_age=says_its_age)
    site.add(11)
    load()
    assert sorted(cases()) == list(range(1, 11))
    site.meddle = lambda request: None
    load()
    assert cases() == site.expected()


@pytest.mark.parametrize("says_its_age", [True, False])
def test_a_replica_behind_the_table_undoes_nothing(site, monkeypatch, says_its_age):
    site.add(*range(1, 10))
    site.contracts.insert([{"docusignid": str(n)} for n in range(9)], site.tick())
    stale = replica(site, says_its_age=says_its_age)
    site.change(1, status_notes="Later")
    site.contracts.insert([{"docusignid": "9"}], site.tick())
    fetch()
    fetch("contracts")
    site.meddle = stale
    monkeypatch.setenv("ETL_FORCE", "FetchDataset")
    load()
    load("contracts")
    assert (len(batches()), cases(), len(rows("sfgov_contracts"))) == (1, site.expected(), 10)
