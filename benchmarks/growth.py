"""Whether the engine's cost grows with the work: large graphs, many receipts and many batches."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import etl
from benchmarks.measure import Bench, Job, luigi
from etl.warehouse import partition_list
from etl.warehouse.prepared_load import Load

RIVALS = Path(__file__).with_name("rivals")


def run(bench: Bench) -> None:
    for length in (500, 2000):
        task = ("Link", "--number", length)
        _beside_luigi(bench, f"A chain of {length:,} tasks", task, f"{length}/link.txt", length, 2)
    total = sum(number * number for number in range(2000))
    _beside_luigi(bench, "A 2,000-way fan-out", ("Total", "--width", 2000), "total.txt", total, 1.5)

    few, many = (_with_receipts(bench, count) for count in (10, 10_000))
    crowded, alone = bench.in_turn(many, few, rounds=5)
    bench.ratio(
        "Ten loads beside 10,000 receipts, to beside ten", crowded.seconds, alone.seconds, 1.5
    )

    few, many = (_with_batches(bench, count) for count in (10, 5000))
    late, early = bench.in_turn(many, few, rounds=5)
    bench.ratio("A load after 5,000 batches, to after ten", late.seconds, early.seconds, 1.5)


def _env(folder: Path) -> dict[str, object]:
    return {"PYTHONPATH": RIVALS, "ETL_DATA_DIR": folder}


def _beside_luigi(
    bench: Bench, what: str, task: tuple, result: str, expected: int, at_most: float
) -> None:
    data = bench.folder / "data"

    def check() -> None:
        assert [path.read_text() for path in data.rglob(result)] == [str(expected)]
        shutil.rmtree(data)

    ours = Job(luigi("in_etl", *task), _env(data), after=check)
    plain = replace(ours, argv=luigi("in_luigi", *task, "--log-level", "WARNING"))
    ours_cost, plain_cost = bench.in_turn(ours, plain)
    bench.ratio(f"{what}, against plain Luigi", ours_cost.seconds, plain_cost.seconds, at_most)


def _from_a_copy(bench: Bench, folder: Path, argv: list, table: str, rows: int) -> Job:
    """Each round starts from the same state."""
    work = folder.with_name("work")

    def restore() -> None:
        shutil.rmtree(work, ignore_errors=True)
        shutil.copytree(folder, work)
        # A copy has other file times, and the first write makes DuckDB's summary anew.
        bench.once(Job(luigi("in_etl", "LoadPart", "--part", -99), _env(work)))

    def check() -> None:
        assert _warehouse(work).count(table, {}) == rows

    return Job(argv, _env(work), restore, check)


def _warehouse(folder: Path) -> etl.Warehouse:
    return etl.Warehouse.at(f"duckdb:///{folder}/warehouse.duckdb")


def _with_receipts(bench: Bench, count: int) -> Job:
    """One real load, and copies of its rows, its receipt and its entry as the other partitions."""
    folder = bench.folder / f"receipts-{count}"
    bench.once(Job(luigi("in_etl", "LoadPart", "--part", 0), _env(folder)))
    warehouse = _warehouse(folder)
    receipt = warehouse.receipt("parts", {"part": 0})
    rows = etl.Rows("SELECT range AS n FROM range(100)")
    first = Load("replace", "parts", rows, bench.folder, {"part": 0}).prepared(receipt, warehouse)
    copies = []
    for part in range(count):
        sql = first.rows.sql.replace("(0)::BIGINT", f"({part})::BIGINT")
        load = replace(first.load, partition={"part": part})
        copies.append(replace(first, load=load, rows=replace(first.rows, sql=sql)))
    warehouse.rebuild(copies)
    [entry] = folder.glob("raw/in_etl/_tables/parts/*.json")
    listed = json.loads(entry.read_text())
    for part in range(1, count):
        name = partition_list.file_name({"part": part})
        entry.with_name(name).write_text(json.dumps(listed | {"partition": {"part": part}}))
    argv = luigi("in_etl", "TenLoads", "--first", -10)
    return _from_a_copy(bench, folder, argv, "parts", 100 * (count + 11))


def _with_batches(bench: Bench, count: int) -> Job:
    folder = bench.folder / f"batches-{count}"
    bench.once(Job(luigi("in_etl", "LoadEvents", "--count", count), _env(folder)))
    return _from_a_copy(bench, folder, luigi("in_etl", "LoadEvents"), "events", 10 * (count + 1))
