"""Luigi's own range tasks, over more tasks and further back than its defaults allow."""

from datetime import date, datetime, timedelta
from pathlib import Path

import luigi
import pyarrow
import pytest
from luigi.task_register import Register
from luigi.tools import range as ranges

import etl
from tests.support.running import attempt, build, command

FIRST = date(2020, 1, 1)


class RangedDay(etl.Task):
    shop = luigi.Parameter(default="north")
    day = luigi.DateParameter()

    def output(self):
        return self.staged("sales.txt")

    def build(self):
        self.output().write_text(Path("price.txt").read_text())


class RangedHour(RangedDay):
    day = luigi.DateHourParameter()


class RangedLoad(etl.LoadTask):
    day = luigi.DateParameter()

    def output(self):
        return self.table("sales").partition(day=self.day)

    def build(self):
        self.replace(pyarrow.table({"amount": [1]}))


def over(kind, task, start, stop, **options):
    # A range task remembers what was missing, and Luigi reuses its instances.
    Register.clear_instance_cache()
    return kind(of=task, start=start, stop=stop, param_name="day", **options)


@pytest.mark.parametrize(
    ("kind", "task", "start", "step"),
    [
        (ranges.RangeDaily, RangedDay, FIRST, timedelta(days=1)),
        (ranges.RangeDailyBase, RangedDay, FIRST, timedelta(days=1)),
        (ranges.RangeHourly, RangedHour, datetime(2020, 1, 1), timedelta(hours=1)),
        (ranges.RangeHourlyBase, RangedHour, datetime(2020, 1, 1), timedelta(hours=1)),
    ],
)
def test_the_whole_range_is_built_once_and_again_when_stale(kind, task, start, step):
    def built(count):
        return build(over(kind, task, start, start + count * step, of_params={"shop": "south"}))

    Path("price.txt").write_text("1")
    assert sorted(done.day for done in built(52).tasks) == [start + n * step for n in range(52)]
    assert [(done.shop, done.day) for done in built(53).tasks] == [("south", start + 52 * step)]
    Path("price.txt").write_text("22")
    assert len(built(3).tasks) == 3


@pytest.mark.parametrize("kind", [ranges.RangeDaily, ranges.RangeDailyBase])
def test_a_range_of_partitions(kind):
    assert len(build(over(kind, RangedLoad, FIRST, date(2020, 1, 3))).tasks) == 2
    assert len(build(over(kind, RangedLoad, FIRST, date(2020, 1, 4))).tasks) == 1
    assert RangedLoad(FIRST).output().warehouse.query("SELECT * FROM sales").num_rows == 3


def test_a_limit_that_is_given_holds_and_each_run_goes_further():
    Path("price.txt").write_text("1")
    for day in (FIRST, date(2020, 1, 2)):
        limited = over(ranges.RangeDaily, RangedDay, FIRST, date(2020, 2, 1), task_limit=1)
        assert [task.day for task in build(limited).tasks] == [day]


def test_a_range_with_no_start_does_not_go_back_a_century():
    endless = over(ranges.RangeDaily, RangedDay, None, FIRST, reverse=True)
    assert "Give it a start" in attempt(endless).error

    stop = date.today() - timedelta(97)
    arguments = f"RangeDailyBase --of RangedDay --param-name day --reverse --stop {stop}".split()
    Path("price.txt").write_text("1")
    here = {"PYTHONPATH": Path(__file__).parents[2]}
    command("luigi", "--module", "tests.engine.test_ranges", *arguments, env=here)
    # Luigi counts its 100 days in UTC.
    assert 1 <= len(list(Path("data/staged").rglob("sales.txt"))) <= 3
