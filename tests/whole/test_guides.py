"""The examples of the tutorial and the guides work as they stand."""

import contextlib
import getpass
import json
import os
import re
import shlex
import shutil
import sqlite3
import subprocess
import textwrap
import tomllib
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pandas
import pytest

import etl
from etl.demo.server import Response, Server
from etl.stage import CheckSetting
from tests.support.forking import fails, succeeds
from tests.support.running import BIN, REPOSITORY, command, program
from tests.warehouse.loading import tuples
from tests.whole import reference


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)


def follow(block, **ours):
    """What the commands print. `ours` take the place of the values that the block exports."""
    env, printed = {}, ""
    for line in block.splitlines():
        name, *arguments = shlex.split(line, comments=True)
        if name == "export":
            variable, _, value = arguments[0].partition("=")
            env[variable] = ours.get(variable, value)
        elif name == "etl":
            printed += succeeds(*arguments, env=env)
        elif name == "python":
            printed += command(name, *arguments, env=env)
        else:
            subprocess.run([name, *arguments], check=True)
    return printed


def write_shop(orders, *examples):
    """The first example of the guide to loads, on which other guides build."""
    Path("shop.py").write_text("\n".join([blocks("docs/loads.md", "python")[0], *examples]))
    Path("orders.csv").write_text(orders)


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def rows(sql):
    return tuples(etl.Warehouse.of("shop").query(sql))


@pytest.mark.slow
def test_the_tutorial():
    page = "docs/tutorial.md"
    create, quarantine, test, run_model, run_own, schedule = blocks(page, "sh")
    (load, model), (orders, sales) = blocks(page, "python"), blocks(page, "text")
    task, source, cron = blocks(page, "toml")
    code, settings = Path("orders/__init__.py"), "config/etl.toml"
    assert follow(create).endswith(orders)
    assert load in code.read_text()
    assert "-39.90" in follow(quarantine)
    assert "1 passed" in follow(test)

    Path("orders/daily_sales.sql").write_text(*blocks(page, "sql"))
    code.write_text(code.read_text() + model)
    edit(settings, 'task = "orders:LoadOrders"\n', task)
    assert follow(run_model).endswith(sales)

    with Server(lambda request: Response(b"ID;Day;Item;Amount\n9;13.01.2026;Pot;1,50\n")) as server:
        edit(settings, "# source", source.replace("http://127.0.0.1:8000", server.url) + "# was")
        follow(run_own)
        edit(settings, f"# {cron}", cron)
        assert "3 rows loaded" in follow(schedule)
    assert rows("FROM daily_sales") == [(date(2026, 1, 13), 1, Decimal("1.50"))]


def test_the_api_guide_sends_its_token_and_follows_its_link():
    Path("shop.py").write_text(blocks("docs/apis.md", "python")[0])
    first, last = json.loads(*blocks("docs/apis.md", "json")), {"data": {"items": []}}
    with Server(lambda request: Response.json(last if "page" in request.query else first)) as api:
        follow(*blocks("docs/apis.md", "sh"), ETL_SHOP__URL=f"{api.url}/v1")
    assert {request.headers["Authorization"] for request in api.requests} == {"Bearer your-token"}
    assert api.requests[-1].query["page"] == "2"
    assert rows("SELECT _parent_id, _position, sku FROM order_items") == [(1, 1, "mug")]


def test_the_database_guide():
    Path("shop.py").write_text(blocks("docs/databases.md", "python")[0])
    with contextlib.closing(sqlite3.connect("source.db")) as source:
        source.executescript("""
            CREATE TABLE customers (id integer PRIMARY KEY, email text, country text);
            INSERT INTO customers VALUES (1, 'one@example.com', 'CH')""")
    follow(*blocks("docs/databases.md", "sh"), ETL_SHOP__DATABASE="sqlite:///source.db")
    assert rows("FROM customers") == [(1, "CH")]


def test_the_commands_of_the_folder_and_export_guides():
    pages = "docs/folders.md", "docs/exports.md"
    Path("stock.py").write_text("\n".join(blocks(page, "python")[0] for page in pages))
    Path("inbox").mkdir()
    pandas.DataFrame({"Item": ["Mug"], "Quantity": [3]}).to_excel("inbox/stock_1.xlsx", index=False)
    os.utime("inbox/stock_1.xlsx", (1e9, 1e9))
    follow("".join(block for page in pages for block in blocks(page, "sh")))
    assert pandas.read_excel("outbox/stock.xlsx").values.tolist() == [["Mug", 3, "stock_1.xlsx"]]


def test_the_declared_and_the_pandas_load():
    orders = "1,200,2026-01-02\n1,5,2026-01-01\n2,7,2026-01-01\n2,-1,2026-01-03\n"
    write_shop(f"id,total,updated_at\n{orders}", blocks("docs/loads.md", "python")[1])
    assert "2 rows loaded" in follow(*blocks("docs/loads.md", "sh"))
    succeeds("run", "shop:LargeOrders")
    assert rows("SELECT total, is_large FROM large_orders ORDER BY id") == [(200, True), (7, False)]


def test_the_incremental_fetch():
    Path("events.py").write_text(blocks("docs/loads.md", "python")[2])
    replies = [[], [(1, "a"), (2, "a"), (3, "b")], [(2, "b"), (4, "a")], []]

    def api(request):
        return Response.json([{"id": n, "kind": kind} for n, kind in replies.pop(0)])

    with Server(api) as server:
        for count, options in [(0, []), (3, []), (2, []), (4, ["--force", "LoadEvents"])]:
            run = ("run", "events:LoadEvents", *options)
            assert f" {count} rows loaded" in succeeds(*run, env={"ETL_EVENTS__URL": server.url})
    assert [request.query["after"] for request in server.requests] == ["0", "0", "3", "4"]
    assert rows("SELECT kind FROM events ORDER BY id") == [("a",), ("b",), ("b",), ("a",)]


def test_the_checks_guide():
    page = "docs/checks.md"
    write_shop("id,total,state\n1,5,CA\n2,-1,NY\n3,7,TX\n", *blocks(page, "python"))
    printed = follow(*blocks(page, "sh"))
    assert "breaks between(total" in printed and "accepted(state)" in printed
    assert rows("SELECT id FROM orders ORDER BY id") == [(1,), (3,)]

    Path("stage_orders.sql").write_text(*blocks(page, "sql"))
    succeeds("run", "shop:StageOrders", "shop:LoadTotals")
    [staged] = Path("data/staged").rglob("*.parquet")
    assert list(pandas.read_parquet(staged).state) == ["ca", "tx"]
    assert rows("SELECT sum(total) FROM totals") == [(11,)]
    declared = tomllib.loads(*blocks(page, "toml"))["checks"]
    assert len({CheckSetting(**each).check().name for each in declared}) == 8


def test_the_files_guide():
    load, columns, spelling = blocks("docs/files.md", "python")
    write_shop(*blocks("docs/files.md", "text"), load)
    assert "1 row quarantined" in succeeds("run", "shop:LoadOrders")
    assert rows("FROM orders ORDER BY ALL") == [
        (1, date(2024, 2, 13), Decimal("1234.50")),
        (2, date(2024, 2, 14), Decimal("7.00")),
    ]

    orders = 'Date;Tax;Month;Price\n1/2/2024;0,126;NA;"{""net"": 12}"\n'
    own = textwrap.indent(columns + spelling, "    ")
    write_shop(orders, f"class LoadOwn(LoadOrders):\n    primary_key = newest_by = None\n{own}")
    edit("shop.py", "checks = [", "unused = [")
    succeeds("run", "shop:LoadOwn")
    assert rows("SELECT ordered_on, coupon, tax, month, net FROM orders") == [
        (date(2024, 2, 1), None, Decimal("0.13"), None, 12)
    ]


def test_the_tasks_guide():
    orders = "id,total,updated_at\n1,7,2026-01-01\n2,200,2026-01-01\n"
    write_shop(orders, *blocks("docs/tasks.md", "python"))
    follow(*blocks("docs/tasks.md", "sh"))
    succeeds("run", "shop:OrderReport")
    reports = Path("data/reports/shop")
    assert (reports / "largest.txt").read_text() == "The largest order came to 200.00.\n"
    report = (reports / "OrderReport.txt").read_text()
    assert report == "     2 200.00\n     1 7.00\n\nSource: our shop.\n"


def test_the_settings_guide(shop, monkeypatch):
    Path("config").mkdir()
    Path("config/etl.toml").write_text(*blocks("docs/settings.md", "toml"))
    [export] = blocks("docs/settings.md", "sh")
    monkeypatch.setenv(*export.split()[1].split("="))
    settings = shop(*blocks("docs/settings.md", "python")).ShopSettings.load()
    assert (settings.countries, settings.token.get_secret_value()) == (("CH", "DE"), "your-token")


@pytest.mark.slow
def test_the_backfill_guide():
    page = "docs/backfill.md"
    backfill, rebuild, luigis_range = blocks(page, "sh")
    Path("visits.py").write_text("\n".join(blocks(page, "python")))
    Path("exports").mkdir()
    today = datetime.now(UTC).date()
    recent = [today - timedelta(days) for days in range(8)]
    for day in ["2026-01-01", "2026-01-02", "2026-01-03", *recent]:
        Path(f"exports/{day}.csv").write_text("page,seconds\n/,5\n/bot,0\n")
    assert "3 of 3 complete" in follow(backfill)

    edit(
        "visits.py",
        "columns = ",
        'checks = [etl.between("seconds", 1).quarantine()]\n    columns = ',
    )
    assert "3 of 3 complete" in follow(rebuild)
    assert rows("SELECT page, count(DISTINCT day) FROM visits GROUP BY page") == [("/", 3)]
    Path("exports/2026-01-03.csv").write_text("page,seconds\n/,50\n")
    follow(luigis_range)
    assert rows("SELECT sum(seconds) FROM visits") == [(60,)]

    Path("config").mkdir()
    Path("config/etl.toml").write_text(*blocks(page, "toml"))
    assert "7 rows loaded" in succeeds("run", "visits")


def test_the_recovery_guide():
    repair, start_over = blocks("docs/recovery.md", "sh")
    succeeds("new", "orders", "--from", "folder")
    succeeds("run", "orders")
    before = rows("FROM orders ORDER BY ALL")
    Path("data/warehouse.duckdb").unlink()
    verify, mend = repair.splitlines()
    fails(*verify.split()[1:])
    follow(f"{mend}\n{verify}")
    assert rows("FROM orders ORDER BY ALL") == before

    shutil.rmtree("data/raw")
    next(Path("orders").glob("*.csv")).unlink()
    assert "cannot be rebuilt" in fails("run", "orders")
    follow(start_over)
    [(copy,)] = [name for name in rows("SHOW TABLES") if name[0].startswith("orders_")]
    assert rows(f"FROM {copy} ORDER BY ALL") == before != rows("FROM orders ORDER BY ALL")


def test_the_operating_guide():
    page = "docs/operating.md"
    run, query = blocks(page, "sh")
    succeeds("new", "orders")
    assert "3 rows loaded" in follow(run)
    assert "4,2026-01-07,Mug,7.00" in follow(query)
    Path("config/etl.toml").write_text(*blocks(page, "toml"))
    assert re.search(r"taxi +overdue", fails("status"))


def test_the_warehouses_guide(postgres_url, monkeypatch):
    page = "docs/warehouses.md"
    succeeds("new", "orders")
    succeeds("run", "orders")
    assert follow(*blocks(page, "sh"), ETL_WAREHOUSE=postgres_url).split()[-1] == "3"
    monkeypatch.setenv("ETL_WAREHOUSE", postgres_url)
    exec(*blocks(page, "python"), names := {"etl": etl})
    assert tuples(names["rows"]) == [(date(2026, 1, 7), 7)]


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


def test_the_readmes_pipeline():
    [code] = blocks("README.md", "python")
    orders = [{"id": n, "day": "2026-01-05", "total": n} for n in (1, 2, 4)]
    with Server(lambda request: Response.json({"data": orders, "next": None})) as server:
        Path("shop.py").write_text(code.replace("https://shop.example", server.url))
        Path("takings.sql").write_text(code.splitlines()[0].partition(": ")[2])
        for total in (7, 3):
            succeeds("run", "shop:Takings")
            assert rows("SELECT total FROM takings") == [(total,)]
            orders.pop()
