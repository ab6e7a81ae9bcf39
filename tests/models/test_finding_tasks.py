"""How a model finds the tasks that build its tables, as a project grows and changes."""

import shutil
from datetime import date
from pathlib import Path

import pytest

import etl
from etl.operate import verify
from tests.support.forking import fails, succeeds
from tests.support.running import attempt, build
from tests.warehouse.loading import held

FIRST, SECOND = date(2026, 1, 1), date(2026, 1, 2)
ONE = "class M(etl.Model):\n    pass\n"
LOAD = """
import etl
from pathlib import Path

NUMBER = Path("number.txt").read_text()

class LoadNumbers(etl.LoadTask):
    def output(self):
        return self.table("numbers")

    def build(self):
        self.replace(etl.Rows(f"SELECT {NUMBER} AS n"))
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


def doubled():
    return etl.Warehouse.of("").row("SELECT n FROM doubled")[0]


def test_one_model_of_a_package_can_be_run_and_repaired_by_itself():
    write(
        {
            "number.txt": "1",
            "config/etl.toml": '[pipelines.sums]\ntask = "sums.every:Doubled"',
            "sums/loads.py": LOAD,
            "sums/marts.py": "import etl\nclass Doubled(etl.Model): pass",
            "sums/doubled.sql": "SELECT 2 * n AS n FROM numbers",
            "sums/every.py": "import sums.loads\nfrom sums.marts import Doubled",
        }
    )
    succeeds("run", "sums.marts:Doubled")
    # From now on the raw layer names the load's module.
    shutil.rmtree("config")
    write({"number.txt": "2"})
    succeeds("run", "sums.marts:Doubled")
    assert doubled() == 4

    for file in Path("data").glob("warehouse.*"):
        file.unlink()
    succeeds("verify", "--repair")
    assert doubled() == 4

    write({"sums/loads.py": "import nothing_like_it"})
    assert "No module named 'nothing_like_it'" in fails("run", "sums.marts:Doubled")


def test_another_pipelines_table_is_followed_and_its_task_is_not_run():
    write(
        {
            "number.txt": "1",
            "upstream.py": LOAD,
            "marts.py": "import etl\nclass Doubled(etl.Model): pass",
            "doubled.sql": "SELECT 2 * n AS n FROM numbers",
        }
    )
    succeeds("run", "upstream:LoadNumbers")
    write({"number.txt": "2"})
    assert "LoadNumbers" not in succeeds("run", "marts:Doubled")
    succeeds("run", "upstream:LoadNumbers")
    assert "table numbers changed" in succeeds("plan", "marts:Doubled")

    for file in Path("data").glob("warehouse.*"):
        file.unlink()
    succeeds("verify", "--repair")
    assert doubled() == 4


def test_a_table_whose_model_was_renamed_is_not_read_by_mistake(project):
    queries = {"old": "SELECT id FROM orders", "m": "SELECT count(*) AS n FROM old"}
    build(project("class Old(etl.Model):\n    pass\n" + ONE, **queries).M())
    Path("old.sql").rename("new.sql")
    renamed = "class New(etl.Model):\n    pass\n" + ONE
    error = attempt(project(renamed).M()).error
    assert "M reads the table old, which no task builds any more" in error and "shop:Old" in error

    shop = project(renamed + '    retired_tables = ["old"]\n')
    build(shop.M())
    assert held(shop.M().output()) == [(3,)] and build(shop.M()).built == []


def test_a_subclass_that_builds_another_partition_does_not_hide_its_parent(project):
    code = """
        class Sold(etl.LoadTask):
            kind = "sold"

            def output(self):
                return self.table("events").partition(kind=self.kind)

            def build(self):
                self.replace(etl.Rows("SELECT 1 AS n"))

        class Returned(Sold):
            kind = "returned"

        class M(etl.Model):
            pass
    """
    model = project(code, m="SELECT kind FROM events").M()
    build(model)
    assert held(model.output()) == [("returned",), ("sold",)]


def test_a_whole_table_that_each_day_replaces_is_followed(project):
    code = """
        class LoadStock(etl.LoadTask):
            day = luigi.DateParameter()

            def output(self):
                return self.table("stock")

            def build(self):
                self.replace(etl.Rows(f"SELECT {self.day.day} AS n"))

        class M(etl.Model):
            pass

        class Daily(etl.Task):
            day = luigi.DateParameter()

            def requires(self):
                return LoadStock(self.day), M()
    """
    shop = project(code, m="SELECT n FROM stock")
    build(shop.LoadStock(FIRST))
    build(shop.M())
    build(shop.Daily(SECOND))
    assert held(shop.M().output()) == [(2,)]
    build(shop.LoadStock(FIRST))
    build(shop.M())
    assert held(shop.M().output()) == [(1,)]


ANY_TABLE = """
    class LoadAny(etl.LoadTask):
        name = luigi.Parameter()

        def output(self):
            return self.table(f"t_{self.name}")

        def build(self):
            self.replace(etl.Rows(f"SELECT {Path(self.name + '.txt').read_text()} AS n"))

    class M(etl.Model):
        pass
"""


@pytest.mark.parametrize("more", ["LoadAny('rates')", "[super().requires(), LoadAny('rates')]"])
def test_an_own_requires_adds_to_what_the_query_names(project, more):
    write({"rates.txt": "2"})
    code = f"{ANY_TABLE}\n        def requires(self):\n            return {more}\n"
    model = project(code, m="SELECT sum(id * n) AS n FROM orders, t_rates").M()
    assert build(model).built == ["LoadAny", "LoadOrders", "M"]
    assert build(model).built == []
    write({"orders.csv": "id,shop,day,total\n5,north,2026-01-01,1"})
    build(model)
    assert held(model.output()) == [(10,)]


def test_a_task_whose_table_is_named_by_a_parameter_is_found_once_it_has_run(project):
    write({"rates.txt": "2"})
    shop = project(ANY_TABLE, m="SELECT n FROM t_rates")
    assert "or return that task from requires()" in attempt(shop.M()).error
    build(shop.LoadAny("rates"))
    build(shop.M())
    write({"rates.txt": "3"})
    build(shop.M())
    assert held(shop.M().output()) == [(3,)]


def test_a_model_gets_a_date_parameter(project):
    import duckdb

    build(project(ONE, m="SELECT id FROM orders").M())
    shop = project(ONE + "    day = luigi.DateParameter()\n")
    assert "drop m and load all that it should hold again" in attempt(shop.M(FIRST)).error
    assert not any(finding.problem for finding in verify.inspect())

    with duckdb.connect("data/warehouse.duckdb") as db:
        db.execute("DROP TABLE m")
    build(shop.M(SECOND))
    assert [f"{each.target}: {each.problem}" for each in verify.inspect() if each.problem] == []
