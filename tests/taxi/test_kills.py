"""SIGKILL while a month is replaced."""

import pytest

from etl.taxi import FetchTrips, TaxiReport
from etl.taxi.demo import write_trips
from tests.support.databases import KINDS
from tests.support.kills import FEW, MANY, Killer, polling
from tests.support.running import build
from tests.taxi.support import DECEMBER, loaded, published, rows

COMMAND = ("luigi", "--module", "etl.taxi", "TaxiReport")


@pytest.mark.parametrize(
    ("warehouse_url", "kills"),
    [
        *((kind, FEW) for kind in KINDS),
        *(pytest.param(kind, MANY, marks=pytest.mark.soak) for kind in (*KINDS, "hive")),
    ],
    indirect=["warehouse_url"],
)
def test_a_killed_run_ends_exact_and_no_reader_sees_part_of_a_month(
    tlc, warehouse_url, tmp_path, monkeypatch, kills
):
    served = tlc.host.folder / "yellow_tripdata_2020-12.parquet"
    editions = [
        write_trips(tmp_path / f"{n}.parquet", "yellow", DECEMBER, 30_000 + 5000 * n, edition=n)
        for n in range(2)
    ]
    totals = [published(path) for path in editions]
    monkeypatch.setenv("ETL_TAXI__RECHECK_DAYS", "0")

    def state():
        daily = rows('SELECT * FROM taxi_daily ORDER BY "day"')
        return loaded(), daily, TaxiReport().output()["text"].read_text()

    killer, undisturbed = Killer(), []
    for edition in editions:
        served.write_bytes(edition.read_bytes())
        killer.undisturbed(*COMMAND)
        undisturbed.append(state())
    assert [trips for trips, *_ in undisturbed] == totals

    with polling(loaded, pause=0.5 if warehouse_url.startswith("hive") else 0.03) as seen:
        for turn in killer.turns(kills):
            served.write_bytes(editions[(turn + 1) % 2].read_bytes())
            killer.kill(*COMMAND)
            build(TaxiReport())
            assert state() == undisturbed[(turn + 1) % 2]
    assert seen == set(totals)
    assert len(FetchTrips().output().editions()) == 2 + turn
