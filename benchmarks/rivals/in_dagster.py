"""The same work in Dagster, in one process, with its run storage on disk as ours is."""

import sys

import dagster
import steps


@dagster.asset
def club():
    return steps.club()


@dagster.asset
def roster(club):
    return steps.roster(club)


@dagster.asset
def home_games(club):
    return steps.home_games(club)


@dagster.asset
def report(roster, home_games):
    (steps.FOLDER / "report.json").write_text(steps.report(roster, home_games))


@dagster.op(out=dagster.DynamicOut())
def numbers():
    for number in range(200):
        yield dagster.DynamicOutput(number, str(number))


@dagster.op
def square(number):
    return number**2


@dagster.op
def total(squares):
    (steps.FOLDER / "total.txt").write_text(str(sum(squares)))


@dagster.job
def fan_out():
    total(numbers().map(square).collect())


(steps.FOLDER / "dagster.yaml").write_text("telemetry:\n  enabled: false\n")
instance = dagster.DagsterInstance.get()
quiet = {"loggers": {"console": {"config": {"log_level": "WARNING"}}}}
if sys.argv[1] == "mlb":
    dagster.materialize([club, roster, home_games, report], instance=instance, run_config=quiet)
else:
    fan_out.execute_in_process(instance=instance, run_config=quiet)
