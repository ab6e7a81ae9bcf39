"""Whatever a build reads is an input: a change rebuilds it, and the plan names the change."""

import json
import os
from datetime import date
from pathlib import Path

import pytest
from luigi.configuration import LuigiConfigParser, LuigiTomlParser

import etl
from tests.support.projects import reason
from tests.support.running import attempt, build, command

SETTINGS = """
class ShopSettings(etl.PipelineSettings):
    section = "shop"
    vat: int = 1
    unused: int = 1
    tokenizer: str = ""
    login: SecretStr = SecretStr("")
    api_token: str = ""
    database: str = ""
"""
PRICE = """
{top}

class Price(etl.Task):
    {attribute}

    def output(self):
        return self.staged("price.txt")

    def build(self):
        self.output().write_text(str({value}))
"""


def price(value, top="", attribute=""):
    return SETTINGS, PRICE.format(value=value, top=top, attribute=attribute)


def provide(number, monkeypatch):
    Path("lookup").mkdir(exist_ok=True)
    Path("rate.json").write_text(str(number))
    Path("data").mkdir(exist_ok=True)
    Path("turkey.json").write_text(str(number))
    for folder in ("lookup", "data"):
        Path(folder, "rate.csv").write_text(f"rate\n{number}\n")
    if number == 2:
        Path("override.txt").touch()
    monkeypatch.setenv("ETL_SHOP__TOKENIZER", str(number))
    for name in ("ETL_SHOP__VAT", "RATE", "RATE_EUR", "lower_rate"):
        monkeypatch.setenv(name, str(number))


DUCK = "import duckdb\ndef ask(sql):\n    return duckdb.connect().execute(sql).fetchall()[0][0]"
ARROW = "import pyarrow.csv\nLOOKUP = Path(__file__).parent / 'lookup'"
POOL = """
from concurrent.futures import ProcessPoolExecutor
def vat():
    return ShopSettings.load().vat
def elsewhere():
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(vat).result()
"""
IN_INIT = """def __init__(self):
        super().__init__()
        self.vat = ShopSettings.load().vat"""
CONFIG = "class prices(luigi.Config):\n    rate = luigi.IntParameter(int(os.environ['RATE']))"
CACHED = "@functools.cache\ndef rate():\n    return Path('rate' + '.json').read_text()"


@pytest.mark.parametrize(
    ("code", "named"),
    [
        (price("ShopSettings.load().vat"), "setting shop.vat"),
        (price("ShopSettings.load().model_dump(include={'vat'})['vat']"), "setting shop.vat"),
        (price("VAT", "VAT = ShopSettings.load().vat"), "setting shop.vat"),
        (price("Path('rate' + '.json').read_text()"), "file rate.json"),
        (price("Path(__file__).with_name('rate' + '.json').read_text()"), "file rate.json"),
        (price("RATE", "with open('rate' + '.json') as f:\n    RATE = f.read()"), "file rate.json"),
        (price("rate()", f"{CACHED}\nrate()"), "file rate.json"),
        (price("ask(\"FROM 'lookup/rate.csv'\")", DUCK), "file lookup/rate.csv"),
        (price("ask(\"FROM 'lookup/*.csv'\")", DUCK), "file lookup/rate.csv"),
        (
            price("ask(f\"FROM '{Path(__file__).parent}/lookup/rate.csv'\")", DUCK),
            "lookup/rate.csv",
        ),
        (price("ask('FROM \"lookup/rate.csv\"')", DUCK), "file lookup/rate.csv"),
        (price("ask(\"FROM read_csv('lookup/*')\")", DUCK), "file lookup/rate.csv"),
        (price("pyarrow.csv.read_csv(LOOKUP / 'rate.csv')[0][0]", ARROW), "lookup/rate.csv"),
        (price("Path('data/rate' + '.csv').read_text()[-2]"), "file data/rate.csv"),
        (price("Path('turkey' + '.json').read_text()"), "file turkey.json"),
        (price("1 + Path('override.txt').exists()"), "file override.txt"),
        (price("ShopSettings.load().tokenizer"), "setting shop.tokenizer"),
        (price("self.vat", "", IN_INIT), "setting shop.vat"),
        (price("prices().rate", CONFIG), "setting prices.rate"),
        (price("os.environ['RATE']"), "environment variable RATE"),
        (price("os.getenv('lower_rate')"), "environment variable lower_rate"),
        (price("os.environ.get(NAME)", "NAME = 'RATE'"), "environment variable RATE"),
        (price("os.environ[f'RATE_{\"eur\".upper()}']"), "environment variable RATE_EUR"),
        (price("self.rate", "", "rate = eval('os.environ[\"RATE\"]')"), "attribute rate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_change_is_named_and_rebuilds_once(shop, monkeypatch, code, named):
    provide(1, monkeypatch)
    build(shop(*code).Price())
    monkeypatch.setenv("ETL_SHOP__UNUSED", "2")
    assert build(shop().Price()).built == []

    provide(2, monkeypatch)
    task = shop().Price()
    assert reason(task).endswith(f"{named} changed")
    assert build(task).built == ["Price"]
    assert task.output().read_text() == "2"
    assert build(shop().Price()).built == []


@pytest.mark.parametrize("parser", [LuigiConfigParser, LuigiTomlParser])
def test_a_value_from_get_config_counts_unless_it_is_unnamed_or_secret(shop, monkeypatch, parser):
    config = parser()
    monkeypatch.setattr("etl.engine.class_inputs.get_config", lambda: config)
    monkeypatch.setattr("luigi.configuration.get_config", lambda: config)
    value = "get_config().get('prices', 'rate') + get_config().get('prices', 'token')[:0]"
    shop(*price(value, "from luigi.configuration import get_config"))
    for option in ("rate", "token", "unused"):
        config.set("prices", option, "1")
    build(shop().Price())
    for option in ("token", "unused"):
        config.set("prices", option, "2")
    assert build(shop().Price()).built == []

    config.set("prices", "rate", "2")
    task = shop().Price()
    assert reason(task) == "setting prices.rate changed"
    build(task)
    assert task.output().read_text() == "2"


def test_a_file_that_a_memoising_function_read_for_another_task_counts(shop, monkeypatch):
    code = *price("rate()", CACHED), "class Other(Price):\n    output = lambda s: s.staged('o')"
    for number in (1, 2):
        provide(number, monkeypatch)
        module = shop(*code)
        assert build(module.Price(), module.Other()).built == ["Other", "Price"]


@pytest.mark.parametrize(
    "top",
    [
        "KNOWN = {}\ndef vat():\n    KNOWN or KNOWN.update(vat=ShopSettings.load().vat)\n"
        "    return KNOWN['vat']",
        "class Rates:\n    known = None\n    def vat(self):\n"
        "        self.known = self.known or ShopSettings.load().vat\n        return self.known\n"
        "vat = Rates().vat",
    ],
)
def test_a_setting_that_was_kept_for_another_task_counts(shop, monkeypatch, top):
    code = *price("vat()", top), "class Other(Price):\n    output = lambda s: s.staged('o')"
    for number in (1, 2):
        provide(number, monkeypatch)
        module = shop(*code)
        assert build(module.Price(), module.Other()).built == ["Other", "Price"]


def test_a_setting_that_another_process_reads_counts(shop, monkeypatch):
    for number in (1, 2):
        provide(number, monkeypatch)
        build(task := shop(*price("elsewhere()", POOL)).Price())
        assert task.output().read_text() == str(number)


def test_a_setting_read_at_the_import_of_an_installed_package_counts(monkeypatch):
    Path("lib/site-packages").mkdir(parents=True)
    code = "import etl\nfrom pydantic import SecretStr\n"
    code += "".join(price("VAT", "VAT = ShopSettings.load().vat"))
    Path("lib/site-packages/shop.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(Path("lib/site-packages").absolute()))
    for number in (1, 2):
        provide(number, monkeypatch)
        command("etl", "run", "shop:Price")
        assert Path("data/staged/shop/price.txt").read_text() == str(number)


@pytest.mark.parametrize(
    ("value", "top"),
    [
        (
            "clean(5)",
            "@functools.singledispatch\ndef clean(v): ...\n@clean.register\n"
            "def _(v: int): return 111",
        ),
        ("RATES['eur']", "RATES = {}\ndef put(rate): RATES['eur'] = rate\nput(111)"),
        ("RULES[0]()", "from registry import RULES, rule\n@rule\ndef vat(): return 111"),
        ("[Other()][0].factor", "class Other(etl.Task):\n    factor = 111"),
        ("RATES[0]", "RATES = {}\ndef fill(rates): rates[0] = 111\nfill(RATES)"),
        ("RULES[0]()", "from registry import RULES\nimport plugin"),
        ("rate()", "from money import rate"),
    ],
)
def test_code_that_is_reached_indirectly_counts(shop, monkeypatch, tmp_path, value, top):
    Path("registry.py").write_text("RULES = []\ndef rule(f):\n    RULES.append(f)")
    Path("common").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "common")
    for number in ("111", "222"):
        Path("common/money.py").write_text(rate := f"def rate(): return {number}")
        Path("plugin.py").write_text(f"from registry import rule\n@rule\n{rate}")
        build(task := shop(*price(value, top.replace("111", number))).Price())
        assert task.output().read_text() == number


def test_a_listed_folder_counts_without_what_the_build_writes_there(shop):
    Path("in").mkdir()
    code = price("(len(list(Path('in').glob('*.csv'))), Path('in/run.log').write_text(''))[0]")
    build(shop(*code).Price())
    assert build(shop().Price()).built == []
    Path("in/new.csv").touch()
    build(task := shop().Price())
    assert task.output().read_text() == "1"


@pytest.mark.parametrize(
    "parameter",
    [
        "luigi.Parameter('postgresql://shop:s3cr3t-word@db/shop')",
        "luigi.Parameter('s3cr3t-word', visibility=luigi.parameter.ParameterVisibility.PRIVATE)",
    ],
)
def test_a_secret_in_a_parameter_is_refused(shop, parameter):
    with pytest.raises(etl.EtlError, match="parameter login of Price holds a secret") as refusal:
        shop(*price("1", attribute=f"login = {parameter}")).Price()
    assert "s3cr3t" not in str(refusal.value)


def test_a_file_read_at_import_counts_only_for_the_tasks_that_use_it(shop, monkeypatch):
    code = price("7", "RATE = open('rate.json').read()")
    provide(1, monkeypatch)
    build(shop(*code).Price())
    provide(2, monkeypatch)
    assert build(shop().Price()).built == []


def test_a_file_read_before_etl_is_imported_counts(monkeypatch):
    Path("rates.py").write_text("RATE = open('rate.json').read()")
    Path("shop.py").write_text("from rates import RATE\nimport etl\n" + price("RATE")[1])
    for number in (1, 2):
        provide(number, monkeypatch)
        command("python", "-m", "luigi", "--module", "shop", "Price")
        assert Path("data/staged/shop/price.txt").read_text() == str(number)
    assert "1 complete" in command("etl", "plan", "shop:Price")


@pytest.mark.parametrize(
    "value",
    [
        "len(list(Path('in').glob('*.txt')))",
        "len(os.listdir('in'))",
        "ask(\"SELECT count(*) FROM glob('in/*.txt')\")",
    ],
)
def test_a_new_file_in_a_listed_folder_counts(shop, value):
    Path("in").mkdir()
    for number in (1, 2):
        Path(f"in/{number}.txt").touch()
        build(task := shop(*price(value, DUCK)).Price())
        assert task.output().read_text() == str(number)


def test_a_file_that_was_looked_for_in_vain_counts(shop):
    read = "def rate():\n    try:\n        return open('own.txt').read()\n    except OSError: pass"
    build(shop(*price("rate()", read)).Price())
    Path("own.txt").write_text("5")
    assert reason(shop().Price()) == "file own.txt changed"


def test_files_that_the_build_writes_are_no_inputs(shop):
    work = """
def work():
    import duckdb, tempfile
    with open("log.txt", "a") as log:
        log.write("x")
    duckdb.connect().execute("COPY (SELECT random()) TO 'copy.csv'")
    with tempfile.TemporaryDirectory() as folder:
        duckdb.connect().execute(f"COPY (SELECT 1) TO '{folder}/t.csv'")
        Path(folder, "t.csv").read_text()
    return Path("log.txt").read_text()
"""
    Path("copy.csv").touch()
    build(task := shop(*price("work()", work)).Price())
    assert task.output().receipt().observed == []


def test_looking_for_modules_reads_nothing(shop):
    Path("late.py").write_text("import importlib.metadata\nimportlib.metadata.version('luigi')")
    build(task := shop(*price("__import__('late').__name__")).Price())
    assert task.output().receipt().observed == []


def test_a_file_edited_during_the_build_publishes_nothing(shop):
    Path("rate.txt").write_text("1")
    edit = "[open('rate.txt').read(), os.system('echo 2 > rate.txt')]"
    task = shop(*price(edit)).Price()
    assert attempt(task).error == "Its file rate.txt changed while it was building. Run again."
    assert not task.output().exists()


def test_what_is_untracked_does_not_count(shop, monkeypatch):
    read = "def rate():\n    with etl.untracked():\n        return ShopSettings.load().vat"
    build(shop(*price("rate()", read)).Price())
    provide(2, monkeypatch)
    assert reason(shop().Price()) == ""


def test_no_secret_is_in_a_receipt_and_rotating_them_rebuilds_nothing(shop, monkeypatch):
    uses = (
        "[dict(ShopSettings.load()), os.environ['SHOP_TOKEN'], os.environ['PGPASSWORD'], "
        "os.environ['DATABASE_URL'], open('token.txt').read(), open('.env').read()][:0]"
    )
    attribute = "headers = {'X-Shop': 'Bearer ' + os.environ['SHOP_TOKEN']}"
    receipts = []
    for secret in ("first-secret", "second-secret"):
        for name in ("ETL_SHOP__LOGIN", "ETL_SHOP__API_TOKEN", "SHOP_TOKEN", "PGPASSWORD"):
            monkeypatch.setenv(name, secret)
        for name in ("ETL_SHOP__DATABASE", "DATABASE_URL"):
            monkeypatch.setenv(name, f"postgresql://me:{secret[::-1]}@db/shop")
        for name in ("token.txt", ".env"):
            Path(name).write_text(secret)
        build(task := shop(*price(uses, "", attribute)).Price())
        receipts.append(task.output().receipt_path.read_text())
    assert receipts[0] == receipts[1]
    assert "first-secret" not in receipts[0] and "shop.vat" in receipts[0]


def test_the_project_can_move(monkeypatch):
    Path("a").mkdir()
    monkeypatch.chdir("a")
    provide(1, monkeypatch)
    code = price("Path(__file__).with_name('rate.json').read_text()")[1]
    Path("shop.py").write_text(f"import etl\nfrom pathlib import Path\n{code}")
    command("etl", "run", "shop:Price")
    monkeypatch.chdir(Path.cwd().rename(Path.cwd().with_name("b")))
    assert "1 complete" in command("etl", "plan", "shop:Price")


def test_code_counts_as_it_was_imported(shop):
    Path("helper.py").write_text("def rate():\n    return 1\n")
    task = shop(*price("helper.rate()", "import helper")).Price()
    Path("helper.py").write_text("def rate():\n    return 2\n")
    build(task)
    assert task.output().read_text() == "1"
    task = shop().Price()
    assert reason(task) == "code changed"
    build(task)
    assert task.output().read_text() == "2"


def test_classes_made_in_a_loop_follow_their_attributes(shop):
    code = """
    class Base(etl.LoadTask):
        def output(self):
            return self.table(self.task_family.lower())

        def build(self):
            self.replace(etl.Rows(self.query))

    for name, query in json.loads(os.popen("cat queries").read()).items():
        globals()[name] = type(name, (Base,), {"query": query, "__module__": __name__})
    """
    for number, rebuilt in ((1, ["A", "B"]), (2, ["B"])):
        Path("queries").write_text(json.dumps({"A": "SELECT 1 AS v", "B": f"SELECT {number} AS v"}))
        module = shop(code)
        assert build(module.A(), module.B()).built == rebuilt


STAGED = """
class Get(etl.Download):
    def address(self):
        return "orders.csv"

    def max_age(self):
        return timedelta(0)

    def output(self):
        return self.raw("orders.csv")

class Stage(etl.SqlTask):
    columns = {"amount": "INTEGER"}

    def requires(self):
        return Get()

    def parameters(self):
        return {"vat": ShopSettings.load().vat}
"""


def test_a_querys_parameters_and_files_count_even_behind_a_fetch_that_is_due(shop, monkeypatch):
    provide(1, monkeypatch)
    Path("orders.csv").write_text("amount\n10\n")
    Path("stage.sql").write_text("SELECT amount * $vat * rate AS a FROM source, 'lookup/rate.csv'")
    build(task := shop(SETTINGS, STAGED).Stage())
    for change, named, total in [
        (lambda: monkeypatch.setenv("ETL_SHOP__VAT", "2"), "query parameter vat", 20),
        (lambda: Path("lookup/rate.csv").write_text("rate\n3\n"), "file lookup/rate.csv", 60),
        (lambda: Path("stage.sql").write_text("SELECT 5 AS a"), "file stage.sql", 5),
    ]:
        change()
        assert reason(task) == f"{named} changed"
        build(task)
        assert task.output().to_arrow().to_pydict() == {"a": [total]}


def test_facts_count_apart_from_content(shop, monkeypatch):
    code = """
    class Count(etl.Task):
        def output(self):
            return self.staged("same.txt")

        def build(self):
            self.output().write_text("same")
            self.record(skipped=os.environ["RATE"])

    class Tell(etl.Report):
        def requires(self):
            return Count()

        def compose(self):
            return self.input().facts

    class TellOne(Tell):
        def compose(self):
            return {"other": self.input().facts.get("other")}
    """
    for number in (1, 2):
        provide(number, monkeypatch)
        module = shop(code)
        assert ("TellOne" in build(task := module.Tell(), module.TellOne()).built) == (number == 1)
        assert task.output()["json"].read_json()["skipped"] == str(number)


DAYS = """
class LoadDay(etl.LoadTask):
    day = luigi.DateParameter()

    def output(self):
        return self.table("sales").partition(day=self.day)

    def build(self):
        self.replace(etl.Rows(f"SELECT {Path(f'{self.day.day}.txt').read_text()} AS amount"))

def total(table="sales"):
    return etl.Warehouse.of("shop").query(f"SELECT sum(amount) AS n FROM {table}").to_pylist()[0]

class Total(etl.Report):
    def requires(self):
        return LoadDay(date(2026, 1, 2))

    def compose(self):
        return total()

class DayTotal(Total):
    day = luigi.DateParameter()

    def requires(self):
        return LoadDay(self.day)

class Later(etl.Task):
    priority = -1

    def requires(self):
        return Slow()

class Slow(LoadDay):
    priority = -1
    day = luigi.DateParameter(default=date(2026, 1, 3))

class Both(etl.Task):
    def requires(self):
        return Total(), Later()

class PlainBoth(luigi.WrapperTask):
    requires = Both.requires
"""


def sell(**amounts):
    for day, amount in amounts.items():
        Path(f"{day[1:]}.txt").write_text(str(amount))


def reported(task):
    return task.output()["json"].read_json()["n"]


def test_a_table_counts_whole_but_a_task_for_one_day_reads_that_day(shop, warehouse_url):
    sell(d1=1, d2=20)
    module = shop(DAYS)
    first, whole, one = module.LoadDay(date(2026, 1, 1)), module.Total(), date(2026, 1, 2)
    build(whole, module.DayTotal(one))
    build(first)
    assert (reason(whole), reason(module.DayTotal(one))) == ("table sales changed", "")
    assert (build(whole).built, reported(whole)) == (["Total"], 21)
    assert build(whole, first).built == []


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("root", ["Both", "PlainBoth"])
def test_a_report_follows_a_partition_that_is_loaded_after_its_turn(shop, root, workers):
    module = shop(DAYS)
    for later in (300, 400):
        sell(d2=20, d3=later)
        command("etl", "run", f"shop:{root}", "--workers", workers)
        assert reported(module.Total()) == later + 20
    assert "Nothing to do" in command("etl", "run", f"shop:{root}")


def test_a_table_made_from_a_task_is_no_input_of_it(shop):
    code = """
    class Next(etl.Task):
        def output(self):
            return self.staged("next.txt")

        def build(self):
            known = etl.Warehouse.of("shop").columns("counted")
            self.output().write_text(str(total("counted")["n"] + 1 if known else 1))

    class Keep(etl.LoadTask):
        def requires(self):
            return Next()

        def output(self):
            return self.table("counted")

        def build(self):
            self.replace(etl.Rows(f"SELECT {self.input().read_text()} AS amount"))
    """
    task = shop(DAYS, code).Keep()
    assert (build(task).built, build(task).built) == (["Keep", "Next"], [])


@pytest.mark.parametrize("name", ["theirs", "seen"])
def test_someone_elses_table_or_view_counts_by_its_rows(shop, outsider, name):
    outsider("CREATE TABLE theirs (amount INTEGER, note VARCHAR(9))")
    outsider("CREATE VIEW seen AS SELECT * FROM theirs")
    outsider("INSERT INTO theirs VALUES (1, NULL)")
    code = f"class Theirs(etl.Report):\n    def compose(self):\n        return total('{name}')"
    task = shop(DAYS, code).Theirs()
    assert (build(task).built, build(task).built) == (["Theirs"], [])
    outsider("UPDATE theirs SET amount = 2")
    assert reason(task) == f"table {name} changed"
    assert (build(task).built, reported(task)) == (["Theirs"], 2)


def test_a_forced_load_rebuilds_its_readers_only_if_its_rows_differ(shop, monkeypatch):
    code = """
    class Load(etl.LoadTask):
        def output(self):
            return self.table("sales")

        def build(self):
            self.replace(etl.Rows(f"SELECT {os.popen('cat hidden').read()} AS amount"))

    class Sum(Total):
        def requires(self):
            return Load()
    """
    task = shop(DAYS, code).Sum()
    monkeypatch.setenv("ETL_FORCE", "Load")
    for amount, built in [(1, ["Load", "Sum"]), (1, ["Load"]), (2, ["Load", "Sum"])]:
        Path("hidden").write_text(str(amount))
        assert (build(task).built, reported(task)) == (built, amount)


def test_a_plain_task_that_has_run_again_rebuilds_what_requires_it(shop, postgres_url, monkeypatch):
    code = """
    import psycopg2
    from urllib.parse import urlsplit
    from luigi.contrib.postgres import CopyToTable

    URL = urlsplit(os.environ["PLAIN_URL"])

    class Copy(CopyToTable):
        host, port, database = URL.hostname, URL.port, URL.path[1:]
        user, password = URL.username, URL.password
        table, columns = "copied", [("amount", "INT")]

        def rows(self):
            yield [1]

    class After(etl.Task):
        def requires(self):
            return Copy()

        def output(self):
            return self.staged("after.txt")

        def build(self):
            self.output().write_text("x")
    """
    monkeypatch.setenv("PLAIN_URL", postgres_url)
    module = shop(code)
    assert (build(module.After()).built, build(module.After()).built) == (["After"], [])
    for redo in (module.After(), module.Copy()):
        with module.psycopg2.connect(os.environ["PLAIN_URL"]) as db:
            db.cursor().execute("DELETE FROM table_updates")
        db.close()
        assert build(redo).built + build(module.After()).built == ["After"]
