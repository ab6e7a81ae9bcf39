import json
import shutil
from datetime import timedelta
from pathlib import Path

import luigi
import pytest
import time_machine
from hypothesis import given
from hypothesis import strategies as st

import etl
from etl.engine.walk import Walk
from etl.storage import disk
from tests.support.running import attempt, build


class Page(etl.Fetch):
    """Its source is the file NAME.txt in the working directory."""

    name = luigi.Parameter("a")
    source = etl.SourceParameter()

    def output(self):
        return self.raw("page.txt")

    def max_age(self):
        return timedelta(0)

    def request(self):
        return self.name

    def fetch(self):
        self.output().write_text(Path(f"{self.name}.txt").read_text())

    def verify(self, path):
        if "junk" in path.read_text():
            raise etl.EtlError("That is junk.")

    def content_digest(self, path):
        return path.read_text().partition(" took ")[0]


class Shout(etl.Task):
    name = luigi.Parameter("a")

    def requires(self):
        return Page(self.name)

    def output(self):
        return self.staged("shout.txt")

    def build(self):
        self.output().write_text(text := self.input().read_text().upper())
        if text == "FAIL":
            raise etl.EtlError("A check failed.")


def editions():
    return [path.read_text() for path in Page().output().editions()]


def test_a_maximum_age_of_zero_means_once_per_run():
    Path("a.txt").write_text("one")
    assert build(Shout()).built == ["Page", "Shout"]
    assert build(Shout()).built == ["Page"]


def test_new_content_adds_an_edition_and_volatile_parts_do_not():
    for text in ["one took 1 ms", "one took 2 ms", "two", "one took 1 ms"]:
        Path("a.txt").write_text(text)
        build(Page())
    assert editions() == ["one took 1 ms", "two", "one took 1 ms"]


def test_a_lost_raw_receipt_adds_no_second_copy():
    Path("a.txt").write_text("one")
    build(Page())
    Page().output().receipt_path.unlink()
    build(Page())
    assert editions() == ["one"]


def test_an_import_stands_until_a_fetch_is_forced(monkeypatch):
    Path("a.txt").write_text("fetched")
    Path("mine.CSV").write_text("imported")
    build(Page(source="mine.CSV"))
    assert build(Page(source="mine.CSV")).built == []
    assert build(Shout()).built == ["Shout"]
    assert Shout().output().read_text() == "IMPORTED"
    assert Page().output().path.suffix == ".csv"

    monkeypatch.setenv("ETL_FORCE", "Page")
    assert build(Shout()).built == ["Page", "Shout"]
    assert editions() == ["imported", "fetched"]


def test_a_refused_import_leaves_the_current_edition():
    Path("a.txt").write_text("one")
    Path("mine.csv").write_text("junk")
    build(Page())
    assert attempt(Page(source="mine.csv")).error == "That is junk."
    assert "no file absent.csv" in attempt(Page(source="absent.csv")).error
    assert editions() == ["one"]


def test_a_failed_build_leaves_the_last_good_output_and_no_draft():
    Path("a.txt").write_text("one")
    build(Shout())
    Path("a.txt").write_text("fail")
    assert attempt(Shout()).error == "A check failed."
    assert Shout().output().read_text() == "ONE"
    assert not list(Path("data").rglob("*.tmp*"))


def test_offline_the_raw_layer_is_enough(monkeypatch):
    Path("a.txt").write_text("one")
    build(Shout())
    for folder in Path("data").iterdir():
        if folder.name != "raw":
            shutil.rmtree(folder)
    monkeypatch.setenv("ETL_OFFLINE", "1")
    assert build(Shout()).built == ["Shout"]
    assert "offline" in attempt(Shout("b")).error


def test_the_data_folder_can_be_copied_elsewhere(monkeypatch):
    Path("a.txt").write_text("one")
    build(Shout())
    shutil.copytree("data", "moved", copy_function=shutil.copy)
    monkeypatch.setenv("ETL_DATA_DIR", "moved")
    assert build(Shout()).built == ["Page"]


def test_a_newer_receipt_is_refused():
    Path("a.txt").write_text("one")
    build(Shout())
    path = Shout().output().receipt_path
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": 3}))
    assert "has format 3" in attempt(Shout()).error


def test_a_receipt_from_a_wrong_clock_does_not_stay_fresh():
    Path("a.txt").write_text("one")
    with time_machine.travel("2099-01-01"):
        build(Page())
    assert build(Page()).built == ["Page"]


class Exclaim(etl.Task):
    mark = luigi.Parameter()

    def requires(self):
        return Shout()

    def output(self):
        return self.report("exclaim.txt")

    def build(self):
        self.output().write_text(self.input().read_text() + self.mark)


def test_a_pruned_file_is_complete_until_a_consumer_needs_it():
    Path("a.txt").write_text("one")
    build(Exclaim("!"))
    Shout().output().prune()
    assert not Shout().output().path.exists()
    assert build(Exclaim("!")).built == ["Page"]
    build(Exclaim("?"))
    assert Exclaim("?").output().read_text() == "ONE?"


class PlainInput(luigi.ExternalTask):
    def output(self):
        return luigi.LocalTarget("input.txt")


class PlainWrapper(luigi.WrapperTask):
    def requires(self):
        return PlainInput()


class Between(etl.Task):
    def requires(self):
        return PlainWrapper()

    def output(self):
        return self.staged("between.txt")

    def build(self):
        self.output().write_text(text := Path("input.txt").read_text())
        if text == "racing":
            Path("input.txt").write_text("edited meanwhile")


class PlainConsumer(luigi.Task):
    def requires(self):
        return Between()

    def output(self):
        return luigi.LocalTarget("plain.txt")

    def run(self):
        with self.input().open() as source, self.output().open("w") as sink:
            sink.write(source.read())


def test_plain_luigi_tasks_work_above_and_below():
    Path("input.txt").write_text("one")
    build(PlainConsumer())
    assert Path("plain.txt").read_text() == "one"
    assert build(Between()).built == []
    Path("input.txt").write_text("two")
    assert build(Between()).built == ["Between"]


def test_an_input_edited_during_a_build_publishes_nothing():
    Path("input.txt").write_text("racing")
    assert "changed while it was building" in attempt(Between()).error
    assert not Between().output().path.exists()


class CityPage(Page):
    isolated = True


class CityShout(Shout):
    isolated = True

    def requires(self):
        return CityPage(self.name)


class Roundup(etl.Task):
    collects_failures = True

    def expand(self):
        return [CityShout("a"), CityShout("b")]

    def output(self):
        return self.report("roundup.txt")

    def build(self):
        good = [city.output().read_text() for city in self.expand() if not city.failures()]
        self.output().write_text(" ".join(good))


@pytest.mark.parametrize("workers", [1, 3])
def test_one_bad_child_holds_back_nothing_and_still_fails_the_run(workers):
    Path("a.txt").write_text("one")
    Path("b.txt").write_text("junk")
    for _ in range(2):
        assert not attempt(Roundup(), workers=workers).ok
        assert Roundup().output().read_text() == "ONE"
    assert "CityPage(name=b): That is junk." in attempt(Roundup()).error

    Path("b.txt").write_text("two")
    build(Roundup(), workers=workers)
    assert Roundup().output().read_text() == "ONE TWO"


def test_an_isolated_task_with_no_collector_fails_by_itself():
    Path("b.txt").write_text("junk")
    assert attempt(CityShout("b")).error == "That is junk."


class Rung(etl.Task):
    height = luigi.IntParameter()
    side = luigi.IntParameter(0)

    def requires(self):
        return [Rung(self.height - 1, side) for side in (0, 1) if self.height]


def test_a_deep_ladder_is_walked_once_per_task():
    walk = Walk()
    assert walk.evaluate(Rung(1200)).is_done
    assert len(walk.verdicts) == 2401


class Forgetful(etl.Task):
    def output(self):
        return self.staged("nothing.txt")

    def build(self):
        pass


class Circular(etl.Task):
    def requires(self):
        return Circular()


@pytest.mark.parametrize(
    ("task", "message"), [(Forgetful, "did not write"), (Circular, "requires itself")]
)
def test_mistakes_in_a_task_are_named(task, message):
    assert message in attempt(task()).error


@given(st.lists(st.text(max_size=80) | st.text("aA+_ ./~-", max_size=4), unique=True))
def test_different_texts_never_share_a_file_name(texts):
    names = [disk.safe_name(text) for text in texts]
    assert len({name.lower() for name in names}) == len(texts)
    assert all(not set(name) & set("/_*\0") and name[0] != "." for name in names)


class Stream(etl.Fetch):
    def output(self):
        return self.batches("lines.txt")

    def max_age(self):
        return timedelta(0)

    def request(self):
        return "lines"

    def fetch(self):
        last = self.output().last()
        lines = Path("lines.txt").read_text().split()
        for number in range(last.cursor["lines"] if last else 0, len(lines)):
            if lines[number] == "outage":
                raise etl.EtlError("An outage.")
            self.output().draft.write_text(lines[number])
            self.output().add({"lines": number + 1})


def test_batches_and_their_cursor_outlast_a_failure():
    Path("lines.txt").write_text("a b outage")
    assert attempt(Stream()).error == "An outage."
    (Stream().output().location / "00000003-left-by-a-kill.txt").write_text("c")
    Path("lines.txt").write_text("a b c")
    build(Stream())
    digest = Stream().output().receipt().digest
    build(Stream())

    batches = Stream().output()
    assert batches.receipt().digest == digest
    assert [batch.path.read_text() for batch in batches.after(0)] == ["a", "b", "c"]
    assert len(list(batches.location.glob("*.txt"))) == 3

    batches[2].path.unlink()
    with pytest.raises(etl.EtlError, match=r"Batch 2 .* is missing"):
        batches.after(0)
