"""An export is whole, is delivered when its content changes, and keeps text as text."""

import csv
import datetime
import io
import random
import re
import shutil
import time
import zipfile
from decimal import Decimal
from pathlib import Path

import openpyxl
import pandas
import pyarrow.parquet
import pytest
import time_machine

from etl import EtlError
from etl.core import run
from etl.export import destinations, workbook
from tests.support.forking import fails, forked, succeeds
from tests.support.places import place_of
from tests.support.projects import reason
from tests.support.running import REPOSITORY, attempt, build, free_port
from tests.support.smtp import attachments_of
from tests.support.sshd import SshRelay

PIPELINE = """
class Get(etl.Download):
    def address(self):
        return "sales.csv"

    def max_age(self):
        return timedelta(0)

    def output(self):
        return self.raw("sales.csv")

class Load(etl.LoadTask):
    columns = {"id": "BIGINT", "note": "VARCHAR"}

    def requires(self):
        return Get()

    def output(self):
        return self.table("sales")

class Summary(etl.Report):
    def compose(self):
        return {"total": 3}

class Send(etl.Export):
    def requires(self):
        return Load()

    def address(self):
        return Path(".address").read_text()

"""


@pytest.fixture
def declare(shop):
    def write(address, *lines):
        Path(".address").write_text(str(address))
        return shop(PIPELINE + "".join(f"    {line}\n" for line in lines)).Send()

    return write


def sell(*rows):
    with Path("sales.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "note"), *rows])


def rows_of(content, suffix):
    if suffix == "parquet":
        found = pyarrow.parquet.read_table(io.BytesIO(content)).to_pylist()
        return [(*row.values(),) for row in found]
    if suffix == "xlsx":
        return list(openpyxl.load_workbook(io.BytesIO(content)).active.values)[1:]
    return [(int(key), note) for key, note in list(csv.reader(io.StringIO(content.decode())))[1:]]


@pytest.mark.parametrize(
    ("kind", "suffix"), [("local", "xlsx"), ("sftp", "csv"), ("s3", "parquet")]
)
def test_it_is_delivered_only_when_its_content_changes(request, declare, kind, suffix):
    place, name = place_of(kind, request), f"Sales 1.{suffix}"
    sell((2, "b"), (1, "a"))
    task = declare(f"{place.address}/{name}")
    build(task)
    assert rows_of(place.get(name), suffix) == [(1, "a"), (2, "b")]

    place.put(name, "taken")
    sell((1, "a"), (2, "b"))
    for folder in ("reports", "state"):
        shutil.rmtree(f"data/{folder}")
    task = declare(f"{place.address}/{name}", 'order_by = "id"')
    with time_machine.travel(time.time() + 5):
        assert "Send" in build(task).built
    assert place.get(name) == b"taken"

    sell((1, "a"), (2, "c"))
    with time_machine.travel(time.time() + 10):
        build(task)
    assert rows_of(place.get(name), suffix) == [(1, "a"), (2, "c")]


def test_a_mail_has_the_file_unmasked_and_is_sent_once(declare, mailbox):
    sell((1, "password=hunter2pass"))
    task = declare(mailbox.url, 'file_name = "sales.csv"')
    mailbox.refusing = True
    assert "did not take sales.csv" in attempt(task).error
    assert reason(task.requires()) and not mailbox.messages
    mailbox.refusing = False
    for _ in range(2):
        build(task)
    [message] = mailbox.messages
    assert attachments_of(message) == {"sales.csv": b"id,note\n1,password=hunter2pass\n"}
    with run.pinned(run.RunOptions(force=["Send"])):
        build(task)
    assert len(mailbox.messages) == 2


def test_an_offline_run_and_a_repair_deliver_nothing(declare):
    sell((1, "a"))
    task = declare("out/sales.csv")
    build(task.requires())
    assert "held back out/sales.csv" in succeeds("run", "shop:Send", "--offline")
    task.output().path.write_text("damaged")
    assert "repaired" in succeeds("verify", "--repair")
    assert "not delivered yet" in succeeds("plan", "shop:Send")
    assert "nothing was written" in succeeds("doctor", "shop:Send")
    assert not Path("out").exists()

    assert "delivered out/sales.csv" in succeeds("run", "shop:Send")
    build(declare("out/"))
    assert Path("out/send.csv").read_text() == Path("out/sales.csv").read_text() == "id,note\n1,a\n"


def test_text_stays_text(declare):
    notes = ["=1+1", "+cmd", "@SUM(A1)", "-2+3", "#N/A", "007", "2026-01-05"]
    sell(*enumerate(notes))
    build(declare("sales.xlsx"))
    cells = [note for _, note in openpyxl.load_workbook("sales.xlsx").active.iter_rows(min_row=2)]
    assert [(cell.value, cell.data_type) for cell in cells] == [(note, "s") for note in notes]
    for lines in ([], ["def requires(self): return Get()"]):
        build(declare(f"out{len(lines)}.csv", *lines))
        found = rows_of(Path(f"out{len(lines)}.csv").read_bytes(), "csv")
        assert [note for _, note in found] == [f"'{note}" for note in notes[:4]] + notes[4:]


def test_a_workbook_alters_no_value(monkeypatch):
    day = datetime.datetime(2026, 1, 5)
    values = {
        "=whole": (10**14 + 1, 10**14 + 1),
        "long": (2**60 + 1, str(2**60 + 1)),
        "price": (Decimal("12.50"), 12.5),
        "exact": (Decimal("0.1234567890123456789"), "0.1234567890123456789"),
        "day": (day.date(), day),
        "old": (datetime.date(1850, 1, 5), "1850-01-05"),
        "float": (0.1 + 0.2, 0.30000000000000004),
        "tiny": (1e-300, 1e-300),
        "yes": (True, True),
        "nan": (float("nan"), "nan"),
        "none": (None, None),
    }
    columns = {name: [given] for name, (given, _) in values.items()} | {"odd": ["\x07_x0041_"]}
    pyarrow.parquet.write_table(pyarrow.table(columns), "rows.parquet")
    workbook.write(Path("rows.parquet"), Path("a.xlsx"))
    header, row = openpyxl.load_workbook("a.xlsx").active.values
    assert header[:-1] == tuple(values) and row[:-1] == tuple(read for _, read in values.values())
    with zipfile.ZipFile("a.xlsx") as book:
        text = b"".join(map(book.read, book.namelist()))
    assert b"_x0007__x005F_x0041_" in text and b"<f>" not in text

    pyarrow.parquet.write_table(pyarrow.table({"essay": ["x" * 32_768, ""]}), "rows.parquet")
    with pytest.raises(EtlError, match="column essay has a text of more than 32,767"):
        workbook.write(Path("rows.parquet"), Path("a.xlsx"))
    monkeypatch.setattr(workbook, "MAX_ROWS", 1)
    with pytest.raises(EtlError, match="holds 1 rows, and there are 2"):
        workbook.write(Path("rows.parquet"), Path("a.xlsx"))


def test_files_are_converted_sorted_or_left_as_they_are(declare):
    Path("sales.csv").write_text(original := "id;note\n1;=a\n2;b\n")
    of_file = "def requires(self): return Get()"
    build(declare("a.xlsx", of_file, 'order_by = "-id"'))
    assert rows_of(Path("a.xlsx").read_bytes(), "xlsx") == [("2", "b"), ("1", "=a")]
    build(declare("a.csv", of_file, "as_is = True"))
    assert Path("a.csv").read_text() == original
    build(declare("a.txt", "def requires(self): return Summary()"))
    assert Path("a.txt").read_text() == "total: 3\n"


def test_a_table_gives_the_same_file_from_any_warehouse(declare, warehouse_url):
    sell((2, "b"), (10, "Z"), (1, "é"))
    build(declare("a.csv", 'order_by = "note"'))
    assert Path("a.csv").read_text() == "id,note\n10,Z\n2,b\n1,é\n"


def test_a_mistake_is_named(declare, monkeypatch, mailbox):
    sell((1, "a"))
    Path("folder.csv").mkdir()
    monkeypatch.setattr(destinations, "MAX_MAIL_BYTES", 5)
    causes = {
        "absent/disk/a.csv": "Cannot write absent/disk/a.csv: No such file",
        "folder.csv": "Is a directory",
        "a.pdf": "End the name in .csv, .xlsx or .parquet",
        "ftp://me:hunter2pass@127.0.0.1/a.csv": "address should be",
        f"sftp://me:hunter2pass@127.0.0.1:{free_port()}/a.csv": "Connection refused",
        mailbox.url: "too much for a mail",
    }
    for address, cause in causes.items():
        error = attempt(declare(address)).error
        assert cause in error and "hunter2pass" not in error
    assert "order_by names total" in attempt(declare("a.csv", 'order_by = "total"')).error
    declare("mailto:team@example.org")
    assert "should name its server" in fails("doctor", "shop:Send")
    assert not list(Path().glob(".*.tmp"))
    stored = b"".join(p.read_bytes() for p in Path("data").rglob("*") if p.is_file())
    assert b"hunter2pass" not in stored


def test_a_broken_upload_leaves_the_last_file(request, declare, sshd):
    place = place_of("sftp", request)
    place.put("a.csv", "last")
    sell(*(rows := [(key, "some note") for key in range(30_000)]))
    with SshRelay(sshd, limit=100_000) as relay:
        task = declare(relay.url(place.path / "a.csv"))
        assert "broke" in attempt(task).error and place.get("a.csv") == b"last"
        relay.limit = float("inf")
        build(task)
    assert rows_of(place.get("a.csv"), "csv") == rows
    assert [path.name for path in place.path.iterdir()] == ["a.csv"]


@pytest.mark.parametrize(
    ("kind", "suffix", "turns"),
    [
        ("local", "csv", 3),
        *(
            pytest.param(kind, suffix, 25, marks=pytest.mark.soak)
            for kind, suffix in [("local", "xlsx"), ("sftp", "parquet")]
        ),
    ],
)
def test_the_file_follows_its_table_through_changes_faults_and_kills(
    request, declare, kind, suffix, turns
):
    place, dice, name = place_of(kind, request), random.Random(suffix), f"a.{suffix}"
    # Few versions, so that the table often goes back to one that was delivered before.
    versions = [[(key, note) for key in range(5)] for note in "abc"]
    task = declare(f"{place.address}/{name}")
    sell(*versions[0])
    build(task)
    for _ in range(turns):
        for _ in range(2):
            sell(*dice.choice(versions))
            if dice.random() < 0.25:
                (blocker := place.path / f".{name}.tmp").unlink(missing_ok=True)
                blocker.mkdir()
                attempt(task)
                blocker.rmdir()
            else:
                # These are the changes to the disk around the delivery.
                forked("run", "shop:Send", kill_at=dice.randrange(50, 74))
            assert rows_of(place.get(name), suffix) in versions
        sell(*(rows := dice.choice(versions)))
        build(task)
        assert rows_of(place.get(name), suffix) == rows
        assert [path.name for path in place.path.iterdir()] == [name]


def test_the_guides_examples(shop, local, monkeypatch):
    pages = (REPOSITORY / f"docs/{page}.md" for page in ("folders", "exports"))
    module = shop(*(re.findall(r"```python\n(.*?)```", p.read_text(), re.DOTALL)[0] for p in pages))
    pandas.DataFrame({"Item": ["Mug", "Pot"], "Quantity": [3, 12]}).to_excel("a.xlsx", index=False)
    local.put("stock_1.xlsx", Path("a.xlsx").read_bytes())
    monkeypatch.setenv("ETL_STOCK__FOLDER", local.address)
    build(module.SendStock())
    rows = rows_of(Path("outbox/stock.xlsx").read_bytes(), "xlsx")
    assert rows == [("Pot", 12, "stock_1.xlsx"), ("Mug", 3, "stock_1.xlsx")]


def test_the_delivered_file_is_no_input_of_its_export(shop):
    code = """
class Send(etl.Export):
    def requires(self):
        return Rows()

    def address(self):
        return SecretStr("sent.csv")

class Rows(etl.LoadTask):
    def output(self):
        return self.table("sales")

    def build(self):
        self.replace(etl.Rows("SELECT 1 AS id"))
"""
    Path("sent.csv").write_text("an earlier file")
    build(send := shop(code).Send())
    assert Path("sent.csv").read_text().split() != ["an", "earlier", "file"]
    assert reason(send) == ""
