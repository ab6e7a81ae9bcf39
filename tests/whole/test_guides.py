"""The examples of the guides to deployment, Luigi projects and models work as they stand."""

import getpass
import re
import shlex
import shutil
import subprocess
from datetime import date
from pathlib import Path

import etl
from tests.support.forking import succeeds
from tests.support.running import BIN, REPOSITORY, command, program
from tests.warehouse.loading import tuples
from tests.whole import reference


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)


def follow(block):
    for line in block.splitlines():
        name, *arguments = shlex.split(line, comments=True)
        if name == "etl":
            succeeds(*arguments)
        else:
            subprocess.run([name, *arguments], check=True)


def rows(sql):
    return tuples(etl.Warehouse.of("shop").query(sql))


def test_systemd_accepts_the_unit():
    [unit] = blocks("docs/deploy.md", "ini")
    here = unit.replace("/srv/etl/.venv/bin", str(BIN)).replace(
        "User=etl", f"User={getpass.getuser()}"
    )
    Path("etl.service").write_text(here)
    verify = [program("systemd-analyze", "systemd"), "verify", "./etl.service"]
    verdict = subprocess.run(verify, capture_output=True, text=True)
    assert (verdict.returncode, "etl.service" in verdict.stderr) == (0, False), verdict.stderr


def test_a_backup_restores_a_lost_data_folder():
    back_up, restore = blocks("docs/deploy.md", "sh")
    succeeds("new", "orders", "--from", "folder")
    succeeds("run")
    before = rows("SELECT * FROM orders ORDER BY ALL")
    follow(back_up)
    shutil.rmtree("data")
    # What the source no longer has comes back too.
    next(Path("orders").rglob("*.csv")).unlink()
    follow(restore)
    assert len(before) > 2 and rows("SELECT * FROM orders ORDER BY ALL") == before
    assert " 0 differed" in succeeds("verify")
    assert succeeds("history", "orders").count("succeeded") == 3


def test_a_converted_luigi_task_follows_its_input():
    plain, converted = blocks("docs/from-luigi.md", "python")
    [line] = blocks("docs/from-luigi.md", "sh")
    for code, output, count in (
        (plain, "count.txt", "2"),
        (converted, "data/reports/words/count.txt", "3"),
    ):
        Path("words.py").write_text(code)
        for story in ("two words", "now three words"):
            Path("story.txt").write_text(story)
            command(*shlex.split(line))
        assert Path(output).read_text() == count


def test_the_models_guide():
    loads = """
import luigi
import etl

class LoadOrders(etl.LoadTask):
    def output(self): return self.table("orders")
    def build(self):
        self.replace(etl.Rows("SELECT current_date AS ordered_on, 1 AS shop_id, 5 AS total"))

class LoadShops(etl.LoadTask):
    def output(self): return self.table("shops")
    def build(self): self.replace(etl.Rows("SELECT 1 AS id"))

class LoadVisits(etl.LoadTask):
    day = luigi.DateParameter()
    def output(self): return self.table("visits").partition(day=self.day)
    def build(self): self.replace(etl.Rows(f"SELECT '/' AS page FROM range({self.day.day})"))
"""
    Path("shop.py").write_text("\n".join([loads, *blocks("docs/models.md", "python")]))
    for query in blocks("docs/models.md", "sql"):
        Path(query.split()[1]).write_text(query)
    for block in blocks("docs/models.md", "sh"):
        follow(block)
    assert rows("SELECT shop_id, takings FROM daily_sales") == [(1, 5)]
    by_page = rows("SELECT * FROM visits_by_page ORDER BY ALL")
    assert by_page == [(date(2026, 1, 1), "/", 1), (date(2026, 1, 2), "/", 2)]


def test_the_reference_is_current_and_explains_each_name():
    assert reference.PAGE.read_text() == reference.page(), "Run `make docs`."
    assert not re.findall(
        r"^\| `\w+(?:\(.*\))?` \| (?:\w+\(.*)? \|$",
        reference.page().partition("## Public names")[2],
        re.MULTILINE,
    )
