"""Whether a run with nothing new costs more as a folder's files add up."""

import os
from pathlib import Path

import etl
from benchmarks.measure import Bench, Job, luigi

FEW, MANY, ROWS = 50, 5000, 20


def run(bench: Bench) -> None:
    many, few = bench.in_turn(*(_loaded(bench, count) for count in (MANY, FEW)), rounds=5)
    bench.ratio(f"Nothing new among {MANY:,} files, to among {FEW}", many.seconds, few.seconds, 3)


def _loaded(bench: Bench, count: int) -> Job:
    """A folder of invented files, all of which the table holds."""
    inbox, data = bench.folder / f"inbox-{count}", bench.folder / f"data-{count}"
    inbox.mkdir()
    for number in range(count):
        rows = "".join(f"{number},item {row},{row}\n" for row in range(ROWS))
        (path := inbox / f"stock_{number}.csv").write_text(f"shop,item,quantity\n{rows}")
        os.utime(path, (number, number))

    def check() -> None:
        warehouse = etl.Warehouse.at(f"duckdb:///{data}/warehouse.duckdb")
        assert warehouse.count("stock", {}) == count * ROWS
        assert len(list(data.rglob("*.batch"))) == count

    env = {"PYTHONPATH": Path(__file__).with_name("rivals"), "ETL_DATA_DIR": data, "INBOX": inbox}
    job = Job(luigi("folder_in_etl", "LoadStock"), env, after=check)
    bench.once(job)
    return job
