"""What is stated of a file reaches each way of reading it."""

from decimal import Decimal
from pathlib import Path

from tests.support.running import build
from tests.warehouse.loading import held, tuples

PIPELINE = """
COLUMNS = {"amount": "DECIMAL(8,2)"}
SPELLING = etl.Spelling(encoding="cp1252", header=["name", "amount", "note"], pad_short_rows=True)

class Get(etl.Download):
    def address(self):
        return "in.csv"

    def output(self):
        return self.raw("in.csv")

class Collect(etl.Fetch):
    def request(self):
        return "in.csv"

    def output(self):
        return self.batches("parts.csv")

    def fetch(self):
        self.output().draft.write_bytes(Path("in.csv").read_bytes())
        self.output().add({})

class Stage(etl.SqlTask):
    columns = COLUMNS

    def requires(self):
        return {"feed": Get()}

    def spelling_of(self, view):
        return {"feed": SPELLING}[view]

class LoadFile(etl.LoadTask):
    columns, spelling = COLUMNS, SPELLING

    def requires(self):
        return Get()

    def output(self):
        return self.table(self.task_family.lower())

class LoadBatches(LoadFile):
    def requires(self):
        return Collect()
"""


def test_the_options_reach_every_reader(shop):
    Path("in.csv").write_bytes("Zoë;12.50\n".encode("cp1252"))
    module = shop(PIPELINE)
    Path(module.__file__).with_name("stage.sql").write_text("FROM feed")
    for task in (module.Stage(), module.LoadFile(), module.LoadBatches()):
        build(task)
    assert [
        tuples(module.Stage().output().to_arrow()),
        tuples(module.Get().output().to_arrow(module.COLUMNS, module.SPELLING)),
        held(module.LoadFile().output()),
        held(module.LoadBatches().output()),
    ] == [[(Decimal("12.50"), "Zoë", None)]] * 4
