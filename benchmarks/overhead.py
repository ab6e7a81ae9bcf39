"""The cost of orchestration: the MLB run and a 200-way fan-out, beside Luigi and Dagster."""

import json
import shutil
from pathlib import Path

from benchmarks.measure import Bench, Job, luigi
from etl.demo.server import Server
from etl.mlb.demo import stats_api

DAGSTER = ("dagster==1.13.35", "requests")
RIVALS = Path(__file__).with_name("rivals")


def run(bench: Bench) -> None:
    dagster = [bench.peer("dagster", *DAGSTER), RIVALS / "in_dagster.py"]
    data = bench.folder / "data"

    def afresh(folder: Path):
        def clear() -> None:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)

        return clear

    with Server(stats_api) as server:
        env = {"PYTHONPATH": RIVALS, "ETL_MLB__URL": f"{server.url}/api/v1"}

        def contenders(ours: list, plain: list, theirs: list, *, cold: bool) -> list[Job]:
            return [
                Job(
                    argv,
                    env | {"ETL_DATA_DIR": data / name, "DAGSTER_HOME": data / name},
                    afresh(data / name) if cold else lambda: None,
                )
                for name, argv in (("etl", ours), ("luigi", plain), ("dagster", theirs))
            ]

        mlb = (
            luigi("etl.mlb", "WriteReport", "--team", "Herons"),
            luigi("in_luigi", "Report", "--log-level", "WARNING"),
            [*dagster, "mlb"],
        )
        for what, cold in (("MLB, cold", True), ("MLB, nothing to do", False)):
            ours, plain, theirs = bench.in_turn(*contenders(*mlb, cold=cold), rounds=7)
            bench.ratio(f"{what}, against plain Luigi", ours.seconds, plain.seconds, 2)
            bench.ratio(f"{what}, against Dagster", ours.seconds, theirs.seconds, 0.2)
        bench.limit("MLB, nothing to do, peak memory", ours.peak_mib, 60)
        reports = [json.loads(path.read_bytes()) for path in data.rglob("report.json")]
        findings = {
            str([[p["name"] for p in r["left_handed_batters"]], [g["id"] for g in r["home_games"]]])
            for r in reports
        }
        assert (len(reports), len(findings)) == (3, 1), "the three reports differ"

        fan_out = (
            luigi("in_etl", "Total"),
            luigi("in_luigi", "Total", "--log-level", "WARNING"),
            [*dagster, "fan-out"],
        )
        ours, plain, theirs = bench.in_turn(*contenders(*fan_out, cold=True))
        bench.ratio("200-way fan-out, against Dagster", ours.seconds, theirs.seconds, 0.1)
        bench.ratio("200-way fan-out, against plain Luigi", ours.seconds, plain.seconds)
        totals = [path.read_text() for path in data.rglob("total.txt")]
        assert totals == [str(sum(n * n for n in range(200)))] * 3, totals
