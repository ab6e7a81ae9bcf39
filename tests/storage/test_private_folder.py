"""Whatever creates the data folder makes it readable by its owner only."""

import os
import stat
from datetime import UTC, datetime
from pathlib import Path

import pyarrow
import pytest

import etl
from etl.demo import session
from etl.operate import runs, schedule
from etl.operate.pipelines import Pipeline
from tests.support.running import build


class LoadPrivately(etl.LoadTask):
    def output(self):
        return self.table("salaries")

    def build(self):
        self.replace(pyarrow.table({"amount": [1]}))


def start_the_demo():
    with session.services(["mlb"]):
        pass


@pytest.fixture(autouse=True)
def _usual_umask(monkeypatch):
    # The demo points this process's settings at itself.
    monkeypatch.setattr(os, "environ", dict(os.environ))
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize(
    "first",
    [
        lambda: build(LoadPrivately()),
        lambda: runs.record_failure("shop", datetime.now(UTC), "It cannot be imported."),
        lambda: schedule.tick("shop", Pipeline()),
        lambda: etl.StateFile(etl.data_dir() / "state/shop.json", 1).write(page=1),
        start_the_demo,
    ],
    ids=["run", "failure", "schedule", "state", "demo"],
)
def test_a_new_data_folder_is_private(first):
    first()
    assert mode("data") == 0o700


def test_an_existing_data_folder_keeps_its_mode_and_its_group_can_read_on():
    Path("data").mkdir(mode=0o750)
    build(LoadPrivately())
    assert (mode("data"), mode("data/history")) == (0o750, 0o755)
