"""A folder as a source: each file's rows are in the table once, whatever happens to the folder."""

import json
import os
import random
import shutil
import time
from datetime import date
from pathlib import Path

import pandas
import pytest
import time_machine

from etl.core import run
from etl.sources import folders
from etl.sources.folders.file_index import is_named_as_copy
from etl.sources.folders.sftp import Sftp
from tests.support.forking import fails, forked, succeeds
from tests.support.places import place_of
from tests.support.running import attempt, build, command, free_port
from tests.support.sshd import SshRelay
from tests.warehouse.loading import held

PIPELINE = """
class Get(etl.FolderFetch):
    pattern = "stock*"
    min_age = timedelta(seconds=int(os.environ.get("MIN_AGE", 60)))

    def address(self):
        return os.environ["PLACE"]

class Count(etl.Report):
    collects_failures = True

    def requires(self):
        return Load()

    def compose(self):
        return {"rows": self.input().count()}

class Send(etl.Export):
    def requires(self):
        return Load()

    def address(self):
        return "sent.csv"

class Load(etl.LoadTask):
    def requires(self):
        return Get()

    def output(self):
        return self.table("stock")

"""
COLUMNS = 'columns = {"id": "BIGINT", "qty": "INTEGER"}'


@pytest.fixture
def declare(shop, monkeypatch):
    def write(place, *lines):
        monkeypatch.setenv("PLACE", place.address)
        # An object is dated by S3 itself.
        monkeypatch.setenv("MIN_AGE", "0" if place.address.startswith("s3:") else "60")
        return shop(PIPELINE + "".join(f"    {line}\n" for line in lines)).Load()

    return write


def csv(*rows):
    return "id,qty\n" + "".join(f"{key},{qty}\n" for key, qty in rows)


def stock(task):
    return held(task.output(), "source_file, id, qty")


def test_late_corrected_and_removed_files(place, declare):
    task = declare(place, COLUMNS)
    place.put("stock_2.csv", csv((1, 20), (2, 20)))
    place.put("other.csv", csv((9, 9)))
    build(task)
    assert build(task).built == ["Get"]

    place.put("stock_1.csv", csv((1, 10)))
    place.put("stock_2.csv", csv((1, 20), (2, 20)))
    build(task)
    assert task.facts["rows_loaded"] == 1

    place.put("stock_2.csv", csv((3, 21), (2, 20)))
    place.delete("stock_1.csv")
    build(task)
    assert stock(task) == [("stock_1.csv", 1, 10), ("stock_2.csv", 2, 20), ("stock_2.csv", 3, 21)]
    batches = task.input()
    assert batches.count() == 3 and batches.to_arrow().num_rows == 3

    batches.file_index.path.unlink()
    assert build(task).built == ["Get"] and batches.count() == 3


def test_each_format_is_read_and_a_files_own_source_file_column_stays(local, declare):
    task = declare(local, COLUMNS)
    frame = pandas.DataFrame({"ID": [1], "Qty": [5], "Source File": ["theirs"]})
    for write, name in [(frame.to_excel, "stock.xlsx"), (frame.to_parquet, "stock.parquet")]:
        write(name, index=False)
        local.put(name, Path(name).read_bytes())
    local.put("stock's.batch", "id;qty\n2;6\n")
    local.put("stock.tmp.jsonl", json.dumps({"id": 3, "qty": 7}))
    build(task)
    assert held(task.output(), "source_file, id, source_file_2") == [
        ("stock's.batch", 2, None),
        ("stock.parquet", 1, "theirs"),
        ("stock.tmp.jsonl", 3, None),
        ("stock.xlsx", 1, "theirs"),
    ]


def test_many_files_each_keep_their_own_spelling(local, declare):
    task = declare(local, 'columns = {"id": "BIGINT", "day": "DATE"}')
    for key in range(10):
        day = ["13/01/2026", "01/13/2026"][key % 2]
        local.put(f"stock_{key}.csv", f"id,day\n{key},{day}\n" + "x,\n" * (key == 3))
    build(task)
    assert held(task.output(), "id, day") == [(key, date(2026, 1, 13)) for key in range(10)]
    [bad] = task.quarantine.to_arrow().to_pylist()
    assert bad["source_file"].endswith("stock_3.csv") and json.loads(bad["original"])["id"] == "x"


def test_renamed_and_rotated_files_are_loaded_once(local, declare):
    task = declare(local, COLUMNS)
    local.put("stock_1.csv", csv((1, 1)))
    build(task)
    (local.path / "stock_1.csv").rename(local.path / "stock_2.csv")
    build(task)
    assert stock(task) == [("stock_2.csv", 1, 1)]

    (local.path / "stock_2.csv").rename(local.path / "stock_3.csv")
    local.put("stock_2.csv", csv((2, 2)))
    build(task)
    assert stock(task) == [("stock_2.csv", 2, 2), ("stock_3.csv", 1, 1)]


def test_nothing_is_taken_for_renamed_where_there_is_no_rename(local, declare, monkeypatch):
    # S3's own clock cannot be made to give two objects the same time.
    monkeypatch.setattr(folders.Local, "has_rename", folders.s3.S3.has_rename)
    task = declare(local, COLUMNS)
    local.put("stock_1.csv", csv((1, 1)))
    build(task)
    (local.path / "stock_1.csv").rename(local.path / "stock_2.csv")

    assert "has the same content as stock_1.csv" in attempt(task).error
    assert stock(task) == [("stock_1.csv", 1, 1)]


def test_a_file_is_corrected_after_its_bad_version_was_renamed(local, declare):
    task = declare(local, COLUMNS)
    local.put("stock.csv", csv((1, 1)))
    build(task)
    local.put("stock.csv", "id\n1\n")
    assert "stock.csv" in attempt(task).error
    (local.path / "stock.csv").rename(local.path / "stock_bad.csv")
    assert "stock_bad.csv" in attempt(task).error
    assert stock(task) == [("stock.csv", 1, 1)]

    local.put("stock.csv", csv((1, 2)))
    local.delete("stock_bad.csv")
    build(task)
    assert stock(task) == [("stock.csv", 1, 2)]


def test_a_correction_stays_before_a_later_file_that_equals_its_old_version(local, declare):
    task = declare(local, COLUMNS, 'primary_key = "id"')
    local.put("stock_mon.csv", csv((1, 5)))
    build(task)
    local.put("stock_tue.csv", csv((1, 5)))
    local.put("stock_mon.csv", csv((1, 4)))
    build(task)
    assert stock(task) == [("stock_tue.csv", 1, 5)]


@pytest.mark.parametrize(
    "copy", ["stock (1).csv", "stock(2).csv", "stock - Copy (2).csv", "stock copy.csv"]
)
def test_names_that_mark_a_copy(copy):
    assert is_named_as_copy(copy, "stock.csv") and is_named_as_copy("stock.csv", copy)
    assert is_named_as_copy("in/Copy of stock.csv.gz", "in/stock.csv.gz")
    for other in ["stock (3).csv", "stock_1.csv", "old/stock.csv"]:
        assert not is_named_as_copy(copy, other)
    assert not is_named_as_copy("stock (2026).csv", "stock.csv")


def test_a_copy_is_skipped_even_after_its_original_is_corrected(local, declare):
    task = declare(local, COLUMNS)
    local.put("stock.csv", csv((1, 1)))
    shutil.copy2(local.path / "stock.csv", local.path / "stock (1).csv")
    assert "stock (1).csv, which is a copy of stock.csv" in succeeds("run", "shop:Load")
    assert stock(task) == [("stock.csv", 1, 1)]

    local.put("stock.csv", csv((1, 2)))
    build(task)
    task.input().file_index.path.unlink()
    assert build(task).built == ["Get"] and stock(task) == [("stock.csv", 1, 2)]


@pytest.mark.parametrize(("choice", "files"), [("skip", [1]), ("load", [1, 2])])
def test_an_identical_file_is_held_back_until_the_fetch_says_what_it_is(
    local, declare, monkeypatch, choice, files
):
    task = declare(local, COLUMNS)
    local.put("stock_1.json", '[{"id": 1, "qty": 1}]')
    build(task)
    # Either a move that lost the file's time, as on S3, or the next day's file.
    local.delete("stock_1.json")
    local.put("stock_2.json", '[{"id": 1, "qty": 1}]')
    local.put("stock_3.csv", csv((3, 3)))
    for _ in range(2):
        error = attempt(task).error
        assert "stock_2.json in" in error and "same content as stock_1.json" in error
        assert stock(task) == [("stock_1.json", 1, 1), ("stock_3.csv", 3, 3)]

    monkeypatch.setattr(type(task.requires()), "identical_files", choice)
    local.put("stock_3 (1).csv", csv((3, 3)))
    build(task)
    assert stock(task) == [*((f"stock_{n}.json", 1, 1) for n in files), ("stock_3.csv", 3, 3)]


def test_an_identical_file_is_loaded_in_the_run_that_corrects_the_other(local, declare):
    task = declare(local, COLUMNS)
    local.put("stock_1.csv", csv((2, 2)))
    local.put("stock_2.csv", csv((2, 2)))
    assert "same content" in attempt(task).error
    local.put("stock_1.csv", csv((1, 1)))
    build(task)
    assert stock(task) == [("stock_1.csv", 1, 1), ("stock_2.csv", 2, 2)]


def test_a_correction_is_never_skipped_and_a_header_takes_rows_out(local, declare, monkeypatch):
    task = declare(local, COLUMNS)
    monkeypatch.setattr(type(task.requires()), "identical_files", "skip")
    for number, content in enumerate([csv(), csv((1, 1)), csv((2, 2))]):
        local.put(f"stock_{number}.csv", content)
    build(task)
    local.put("stock_2.csv", csv((1, 1)))
    assert "Its earlier rows stay" in attempt(task).error
    local.put("stock_2.csv", csv())
    build(task)
    assert stock(task) == [("stock_1.csv", 1, 1)]


def test_a_new_key_on_the_fetch_needs_no_new_file(local, declare, shop):
    local.put("stock_1.csv", csv((1, 10)))
    local.put("stock_2.csv", csv((1, 20)))
    build(declare(local, COLUMNS))
    local.delete("stock_2.csv")
    keyed = PIPELINE.replace("    pattern =", '    primary_key = "id"\n    pattern =')
    build(task := shop(f"{keyed}    {COLUMNS}\n").Load())
    assert stock(task) == [("stock_2.csv", 1, 20)]
    build(task := declare(local, COLUMNS))
    assert stock(task) == [("stock_1.csv", 1, 10), ("stock_2.csv", 1, 20)]
    assert build(task).built == ["Get"]


def test_a_forced_fetch_mends_a_damaged_batch(local, declare):
    task = declare(local, COLUMNS)
    local.put("stock.csv", csv((1, 1)))
    build(task)
    task.input()[1].path.write_text(csv((6, 6)))
    succeeds("run", "shop:Load", "--force", "Get", "--force", "Load")
    assert stock(task) == [("stock.csv", 1, 1)]


def test_a_correction_with_the_same_size_and_time_is_seen(local, declare):
    task = declare(local, COLUMNS)
    for qty in (1, 2):
        local.put("stock.csv", csv((1, qty)))
        os.utime(local.path / "stock.csv", (1e9, 1e9))
        build(task)
    assert stock(task) == [("stock.csv", 1, 2)]


def test_correcting_an_old_file_does_not_undo_a_later_one(local, declare):
    task = declare(local, COLUMNS, 'primary_key = "id"')
    local.put("stock_1.csv", csv((1, 10), (2, 10)))
    local.put("stock_2.csv", csv((1, 20), (3, 20)))
    build(task)
    local.put("stock_1.csv", csv((1, 11), (2, 11)))
    build(task)
    assert stock(task) == [("stock_1.csv", 2, 11), ("stock_2.csv", 1, 20), ("stock_2.csv", 3, 20)]


@pytest.mark.parametrize("ahead", [0, 7200])
def test_a_new_file_waits_a_minute_even_if_its_clock_is_ahead(local, declare, ahead):
    task = declare(local, 'primary_key = "id"', 'checks = [etl.not_null("qty")]')
    (local.path / "stock.csv").write_text(csv((1, 5)))
    os.utime(local.path / "stock.csv", (time.time() + ahead,) * 2)
    assert "upload may be going on: stock.csv" in attempt(task).error
    assert not task.output().exists()
    with time_machine.travel(time.time() + 61):
        build(task)
    assert stock(task) == [("stock.csv", "1", "5")]


@pytest.mark.parametrize("has_old_header", [False, True])
def test_nothing_empty_is_delivered_while_the_first_rows_wait(local, declare, shop, has_old_header):
    task, export = declare(local, COLUMNS), shop().Send()
    if has_old_header:
        local.put("stock_0.csv", csv())
    (local.path / "stock_1.csv").write_text(csv((1, 5)))
    for _ in range(2):
        assert "nothing to load yet" in attempt(export).error
        assert not task.output().exists() and not Path("sent.csv").exists()

    local.put("stock_2.csv", csv((2, 5)))
    assert "upload may be going on: stock_1.csv" in succeeds("run", "shop:Send")
    assert Path("sent.csv").read_text().split()[1:] == ["2,5,stock_2.csv"]


def test_a_file_that_changes_while_it_is_read_waits(local, declare, monkeypatch):
    task = declare(local, COLUMNS)
    local.put("stock.csv", csv((1, 1)))
    opener = folders.Local.open

    def open_and_change(self, path):
        local.put("stock.csv", csv((2, 2), (3, 3)))
        return opener(self, path)

    with monkeypatch.context() as patch:
        patch.setattr(folders.Local, "open", open_and_change)
        assert "upload may be going on" in attempt(task).error
    assert not task.output().exists()
    build(task)
    assert stock(task) == [("stock.csv", 2, 2), ("stock.csv", 3, 3)]


BAD = {
    "has no column qty": "id,amount\n7,7\n",
    "damaged or incomplete": b"PK\x03\x04 cut off",
    "is empty": "",
    "2 of 2 rows are bad": csv((7, "many"), (8, "few")),
    "qty is '-1', which breaks between": csv((7, 1), (8, -1)),
    "breaks unique(id). The first is in stock_1.csv": csv((7, 7), (1, 1)),
    "NaN or infinity": pandas.DataFrame({"id": [7], "qty": [1], "x": [float("inf")]}).to_parquet(),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_holds_back_no_other_and_fails_each_run(local, declare, cause):
    task = declare(local, COLUMNS, 'checks = [etl.between("qty", 0), etl.unique("id")]')
    local.put("stock_1.csv", csv((1, 1)))
    local.put("stock_Bad.csv", BAD[cause])
    local.put("stock_2.csv", csv((2, 2)))
    for _ in range(2):
        result = attempt(task)
        assert not result.ok and "stock_Bad.csv" in result.error and cause in result.error
        assert stock(task) == [("stock_1.csv", 1, 1), ("stock_2.csv", 2, 2)]
    local.put("stock_Bad.csv", csv((7, 7)))
    build(task)
    assert len(stock(task)) == 3 and list(task.output().columns()) == ["id", "qty", "source_file"]


def test_a_bad_correction_leaves_the_last_good_rows_and_fails_while_it_is_there(local, declare):
    task = declare(local, COLUMNS)
    local.put("stock.csv", csv((1, 1)))
    build(task)
    local.put("stock.csv", "<html>Log in")
    assert "stock.csv is a web page" in attempt(task).error
    local.delete("stock.csv")
    build(task)
    local.put("stock.csv", "<html>Log in")
    assert "stock.csv is a web page" in fails("run", "shop:Load")

    Path("data/warehouse.duckdb").unlink()
    succeeds("verify", "--repair")
    assert stock(task) == [("stock.csv", 1, 1)]


AT_MOST_TEN = 'checks = [etl.between("qty", 0, 10)]'


def refuse_and_remove(place, task, name, content):
    place.put(name, content)
    assert name in attempt(task).error
    place.delete(name)
    build(task)


def test_a_refused_file_that_was_removed_stays_out_even_of_a_new_warehouse(local, declare):
    task = declare(local, COLUMNS, 'checks = [etl.unique("id")]')
    local.put("stock_1.csv", csv((1, 1), (2, 2)))
    build(task)
    refuse_and_remove(local, task, "stock_2.csv", csv((2, 99), (3, 99)))

    local.put("stock_1.csv", csv((1, 1)))
    assert "stock_2.csv, which was refused and then removed" in succeeds("run", "shop:Load")
    assert stock(task) == [("stock_1.csv", 1, 1)]

    Path("data/warehouse.duckdb").unlink()
    succeeds("verify", "--repair")
    assert stock(task) == [("stock_1.csv", 1, 1)]


def test_a_copy_of_the_version_before_a_bad_correction_is_not_loaded_beside_it(local, declare):
    task = declare(local, COLUMNS, AT_MOST_TEN)
    local.put("stock_1.csv", csv((1, 1)))
    build(task)
    refuse_and_remove(local, task, "stock_1.csv", csv((1, 99)))
    local.put("stock_2.csv", csv((1, 1)))
    for _ in range(2):
        cause = "stock_2.csv has the same content as the last good version of stock_1.csv"
        assert cause in attempt(task).error
        assert stock(task) == [("stock_1.csv", 1, 1)]

    local.put("stock_1.csv", csv((1, 2)))
    build(task)
    assert stock(task) == [("stock_1.csv", 1, 2), ("stock_2.csv", 1, 1)]


def test_a_lost_index_lets_in_no_file_that_was_removed(local, declare):
    task = declare(local, COLUMNS, AT_MOST_TEN)
    local.put("stock_1.csv", csv((1, 1)))
    refuse_and_remove(local, task, "stock_2.csv", csv((2, 99)))
    task = declare(local, COLUMNS)
    task.input().file_index.path.unlink()
    with run.pinned(run.RunOptions(offline=True)):
        attempt(task)
    build(task)
    assert stock(task) == [("stock_1.csv", 1, 1)]


def test_a_stricter_load_drops_no_file_that_a_lost_warehouse_held(local, declare):
    local.put("stock_1.csv", csv((1, 1)))
    local.put("stock_2.csv", csv((2, 99)))
    build(declare(local, COLUMNS))
    local.delete("stock_2.csv")
    Path("data/warehouse.duckdb").unlink()
    assert "no longer pass" in attempt(declare(local, COLUMNS, AT_MOST_TEN)).error
    build(task := declare(local, COLUMNS))
    assert len(stock(task)) == 2


def test_a_restored_warehouse_gets_a_file_that_was_accepted_after_its_backup(local, declare):
    local.put("stock_1.csv", csv((1, 1)))
    local.put("stock_2.csv", csv((2, 99)))
    assert "stock_2.csv" in attempt(declare(local, COLUMNS, AT_MOST_TEN)).error
    shutil.copyfile("data/warehouse.duckdb", "backup.duckdb")
    build(task := declare(local, COLUMNS))
    local.delete("stock_2.csv")
    shutil.copyfile("backup.duckdb", "data/warehouse.duckdb")
    build(task)
    assert len(stock(task)) == 2


def test_a_file_that_is_held_back_brings_in_no_refused_file(local, declare):
    task = declare(local, COLUMNS, AT_MOST_TEN)
    local.put("stock_1.csv", csv((1, 1)))
    refuse_and_remove(local, task, "stock_2.csv", csv((2, 99)))
    task = declare(local, COLUMNS)
    local.put("stock_3.csv", csv((2, 99)))
    assert "same content as stock_2.csv, so it was not loaded" in attempt(task).error
    assert stock(task) == [("stock_1.csv", 1, 1)]


@pytest.mark.parametrize("name", ["stock_1.csv", "stock_2.csv"])
@pytest.mark.parametrize("then", ["nothing", "a new key", "another bad version"])
def test_a_looser_check_lets_in_no_file_that_was_removed(local, declare, shop, name, then):
    task = declare(local, COLUMNS, AT_MOST_TEN)
    local.put("stock_1.csv", csv((1, 1)))
    build(task)
    refuse_and_remove(local, task, name, csv((2, 99)))

    if then == "another bad version":
        local.put(name, "<html>Log in")
    key = '    primary_key = "id"\n' if then == "a new key" else ""
    task = shop(
        PIPELINE.replace("    pattern =", f"{key}    pattern =") + f"    {COLUMNS}\n"
    ).Load()
    assert attempt(task).ok == (then != "another bad version")
    assert task.input().count() == (2 if then == "nothing" else 3)
    assert stock(task) == [("stock_1.csv", 1, 1)]


@pytest.mark.parametrize("name", ["stock.csv", "stock (1).csv"])
def test_a_refused_file_that_is_delivered_again_gets_another_try(local, declare, name):
    task = declare(local, COLUMNS, AT_MOST_TEN)
    local.put("stock_1.csv", csv((1, 1)))
    refuse_and_remove(local, task, "stock.csv", csv((2, 99)))
    local.put(name, csv((2, 99)))
    assert name in attempt(task).error
    local.delete(name)

    task = declare(local, COLUMNS)
    build(task)
    assert stock(task) == [("stock_1.csv", 1, 1)]
    local.put(name, csv((2, 99)))
    build(task)
    assert stock(task) == [("stock.csv", 2, 99), ("stock_1.csv", 1, 1)]
    assert task.facts["refused"] == []


def test_a_correction_that_repeats_another_file_is_the_one_refused(local, declare):
    task = declare(local, COLUMNS, 'checks = [etl.unique("id")]')
    local.put("stock_1.csv", csv((1, 1)))
    local.put("stock_2.csv", csv((2, 2)))
    build(task)
    local.put("stock_1.csv", csv((2, 1)))
    assert "stock_1.csv: row 2: id is '2'" in attempt(task).error
    assert stock(task) == [("stock_1.csv", 1, 1), ("stock_2.csv", 2, 2)]


def test_a_stricter_load_never_drops_a_file_that_the_table_holds(local, declare):
    local.put("stock_1.csv", csv((1, 1)))
    local.put("stock_2.csv", csv((2, 50)))
    build(declare(local, COLUMNS))
    local.delete("stock_2.csv")
    task = declare(local, COLUMNS, 'checks = [etl.between("qty", 0, 10)]')
    assert "no longer pass" in (error := attempt(task).error) and "stock_2.csv: row 2" in error
    assert len(stock(task)) == 2


def test_a_file_that_cannot_be_read_holds_back_no_other(local, declare, shop):
    task = declare(local, COLUMNS)
    local.put("stock_1.csv", csv((1, 1)))
    (local.path / "stock_2.csv").symlink_to("nowhere")
    cause = f"stock_2.csv in {local.address} cannot be read: No such file"
    assert cause in fails("run", "shop:Load", "--workers", 2)
    assert stock(task) == [("stock_1.csv", 1, 1)]
    for root in (task, task.requires()):
        assert not (result := attempt(root)).ok and cause in result.error

    # A later task that collects failures is not held back either.
    local.put("stock_3.csv", "no rows here")
    report = shop().Count()
    assert not (result := attempt(report)).ok
    assert cause in result.error and "stock_3.csv has no column" in result.error
    assert report.output()["json"].read_json()["rows"] == 1
    local.delete("stock_2.csv")
    local.delete("stock_3.csv")
    build(report)


def test_an_own_build_sees_only_each_files_last_version(local, declare):
    task = declare(
        local,
        "def build(self):",
        "    [batches], follows = self.new_batches(self.input())",
        "    rows = etl.Rows(f'FROM read_csv({[str(b.path) for b in batches]})')",
        "    (self.append if follows else self.replace)(rows)",
    )
    for name, qty in [("stock_1.csv", 1), ("stock_2.csv", 2), ("stock_1.csv", 3)]:
        local.put(name, csv((1, qty)))
        build(task)
    assert held(task.output(), "qty") == [(2,), (3,)]


def test_a_wrong_path_pattern_login_or_source_is_named_and_loses_nothing(
    request, declare, sshd, monkeypatch
):
    place = place_of("sftp", request)
    task = declare(place, COLUMNS)
    place.put("Inventory.csv", csv((1, 1)))
    assert "matches stock*. It holds Inventory.csv" in attempt(task).error
    place.put("stock.csv", csv((1, 1)))
    assert "has 1 file matching stock*" in succeeds("doctor", "shop:Load")
    build(task)

    place.path.rename("away")
    assert "No such file" in attempt(task).error
    monkeypatch.setenv("PLACE", sshd.url(Path("away").absolute()))
    assert "--same-source Get" in attempt(task).error
    monkeypatch.setenv("PLACE", place.address.replace("@", ":hunter2pass@"))
    monkeypatch.setenv("ETL_SSH__KEY_FILE", str(sshd.folder / "host"))
    assert f"did not let {sshd.user} log in" in (said := fails("run", "shop:Load"))
    monkeypatch.setenv("PLACE", f"sftp://me:hunter2pass@127.0.0.1:{free_port()}/in")
    assert "Connection refused" in (doctor := fails("doctor", "shop:Load"))

    assert stock(task) == [("stock.csv", 1, 1)]
    stored = b"".join(p.read_bytes() for p in Path("data").rglob("*") if p.is_file())
    assert "hunter2pass" not in said + doctor and b"hunter2pass" not in stored


def test_a_broken_connection_keeps_the_files_that_had_arrived(request, declare, sshd):
    place = place_of("sftp", request)
    place.put("stock_1.csv", csv((1, 1)))
    place.put("stock_2.csv", csv(*((key, 2) for key in range(50_000))))
    with SshRelay(sshd, limit=100_000) as relay:
        place.address = relay.url(place.path)
        task = declare(place, COLUMNS)
        assert "broke" in attempt(task).error and task.input().count() == 1
        relay.limit = float("inf")
        build(task)
    assert task.output().count() == 50_001


class Feed:
    """Changes a folder at random, and knows which rows the table may and must have."""

    def __init__(self, place, dice):
        self._place, self._dice, self._numbers = place, dice, iter(range(1, 10**6))
        # The rows of each file that is there, or None if it is bad.
        self.present = {}
        # For each name: its rows after the last quiet run, and each good version since.
        self.versions = {}

    def change(self):
        name, chance = f"stock_{self._dice.randrange(6)}.csv", self._dice.random()
        if chance < 0.2 and name in self.present:
            self._place.delete(name)
            del self.present[name]
        elif chance < 0.4:
            bad = self._dice.choice([b"PK\x03\x04", "id\n1\n", csv((0, -1))])
            self._place.put(name, bad)
            self.present[name] = None
        else:
            rows = [(next(self._numbers), 1) for _ in range(self._dice.randrange(1, 4))]
            self._place.put(name, csv(*rows))
            self.present[name] = rows = {(name, *row) for row in rows}
            self.versions.setdefault(name, [set()]).append(rows)

    def check(self, rows, *, is_quiet):
        assert len(set(rows)) == len(rows) and {row[0] for row in rows} <= set(self.versions)
        for name, versions in self.versions.items():
            found = {row for row in rows if row[0] == name}
            assert found in versions
            if is_quiet:
                assert found == (self.present.get(name) or found)
                self.versions[name] = [found]


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        ("local", 0),
        *(soak(kind, seed) for kind in ("local", "sftp", "s3") for seed in range(1, 5)),
    ],
)
def test_the_table_follows_a_folder_through_changes_faults_and_kills(
    request, declare, warehouse_url, monkeypatch, kind, seed
):
    place = place_of(kind, request)
    dice = random.Random(f"{seed} {warehouse_url.partition(':')[0]}")
    key = ['primary_key = "id"'] if seed % 2 else []
    task = declare(place, COLUMNS, 'checks = [etl.between("qty", 0)]', *key)
    feed = Feed(place, dice)
    folder_class = {"local": folders.Local, "sftp": Sftp, "s3": folders.s3.S3}[kind]
    opener = folder_class.open

    def open_amid_trouble(self, path):
        if dice.random() < 0.4:
            feed.change()
        if dice.random() < 0.3:
            raise PermissionError(13, "Permission denied")
        return opener(self, path)

    for _ in range(2 if seed == 0 else 8):
        for trouble in dice.sample(["kill", "kill", "faults"], 3):
            for _ in range(dice.randrange(1, 4)):
                feed.change()
            if trouble == "kill":
                forked("run", "shop:Load", kill_at=dice.randrange(5, 80))
            else:
                with monkeypatch.context() as patch:
                    patch.setattr(folder_class, "open", open_amid_trouble)
                    attempt(task)
            if task.output().exists():
                feed.check(stock(task), is_quiet=False)
        result = attempt(task)
        feed.check(stock(task), is_quiet=True)
        bad = {name for name, rows in feed.present.items() if rows is None}
        assert {name for name in feed.present if name in result.error} == bad
        assert result.ok == (not bad)

    rows = stock(task)
    with run.pinned(run.RunOptions(force=["Load"], offline=True)):
        attempt(task)
    assert task.facts["rows_loaded"] == len(rows) and stock(task) == rows


def test_the_new_pipeline_works_at_once():
    succeeds("new", "stock", "--from", "folder")
    assert "1 passed" in command("python", "-m", "pytest", "stock")
    assert "4 rows loaded" in succeeds("run", "stock")
