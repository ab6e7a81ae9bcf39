"""The load with no `build()`: its table is the same however the batches were split among runs."""

import json
import random
from pathlib import Path

import pytest

from tests.support.running import attempt, build
from tests.warehouse.loading import held

PIPELINE = """
class Get(etl.Fetch):
    inbox = luigi.Parameter("inbox")

    def output(self):
        return self.batches("rows.txt")

    def request(self):
        return "inbox"

    def max_age(self):
        return timedelta(0)

    def fetch(self):
        for path in sorted(Path(self.inbox).glob("*"))[self.output().count() :]:
            self.output().draft.write_bytes(path.read_bytes())
            self.output().add({}, complete=path.suffix == ".complete")

class Load(etl.LoadTask):
    columns = {"id": "BIGINT", "amount": "INTEGER"}

    def requires(self):
        return Get()

    def output(self):
        return self.table("events")
"""


@pytest.fixture
def declare(shop):
    def write(*lines):
        return shop(PIPELINE + "".join(f"    {line}\n" for line in lines)).Load()

    return write


def deliver(rows, *, complete=False, inbox="inbox"):
    Path(inbox).mkdir(exist_ok=True)
    name = f"{len(list(Path(inbox).iterdir())):04}{'.complete' * complete}"
    Path(inbox, name).write_text(rows if isinstance(rows, str) else json.dumps(rows))


def amounts(*pairs):
    return [{"id": key, "amount": amount} for key, amount in pairs]


def random_row(dice, number):
    row = {"id": dice.randrange(12), "shop": dice.choice("aA")}
    if dice.random() < 0.15:
        return row | {"_deleted": True}
    # Few times, so that ties and late versions are common.
    row |= {"amount": number, "seen": dice.choice([None, *(f"2026-01-0{d}" for d in "1234")])}
    spoiled = [{"amount": -number}, {"amount": "free"}, {"id": None}, {"seen": "never"}]
    row |= dice.choice(spoiled) if dice.random() < 0.2 else {}
    return {name: value for name, value in row.items() if value is not None}


def expected(batches, *, by_time):
    """Applies the rows one at a time."""
    table, bad = {}, 0
    for rows, complete in batches:
        if complete:
            present = {(row.get("id"), row["shop"]) for row in rows}
            table = {key: row for key, row in table.items() if key in present}
        for row in rows:
            key, amount, seen = (row.get("id"), row["shop"]), row.get("amount"), row.get("seen", "")
            if row.get("_deleted"):
                table.pop(key, None)
            elif key[0] is None or amount == "free" or amount < 0 or seen == "never":
                bad += 1
            elif not by_time or seen >= table.get(key, (0, ""))[1]:
                table[key] = (amount, seen)
    return sorted(((*key, amount) for key, (amount, _) in table.items()), key=repr), bad


@pytest.mark.parametrize(
    "seed", [0, 3, *(pytest.param(seed, marks=pytest.mark.soak) for seed in (1, 2, *range(4, 40)))]
)
def test_any_split_gives_the_table_of_a_rebuild_and_of_a_model(
    declare, warehouse_url, monkeypatch, seed
):
    dice, by_time = random.Random(seed), seed % 4 != 3
    task = declare(
        'columns = {"id": "BIGINT", "shop": "VARCHAR", "amount": etl.Column("INT", required=False),'
        ' "seen": etl.Column("DATE", required=False)}',
        'primary_key = ("id", "shop")',
        f"newest_by = {'seen' if by_time else None!r}",
        'checks = [etl.between("amount", 0).quarantine(), etl.quarantined_at_most(1),'
        ' etl.satisfies("amount % 3 > 0", "thirds").warn(), etl.shrinks_at_most(1)]',
    )

    def state():
        results = {c["check"]: c["failed"] for c in task.output().facts["checks"]}
        quarantine = task.quarantine.to_arrow().to_pylist()
        return held(task.output(), "id, shop, amount"), quarantine, results

    numbers, batches = iter(range(1, 1000)), []
    for turn in range(12):
        rows = [random_row(dice, next(numbers)) for _ in range(dice.choice([0, 1, 3, 8, 20]))]
        batches.append((rows, dice.random() < 0.15))
        deliver(rows, complete=batches[-1][1])
        if dice.random() < 0.5 or turn == 11:
            build(task)
            (table, quarantine, results), (rows, bad) = state(), expected(batches, by_time=by_time)
            assert (table, len(quarantine)) == (rows, bad)
            assert results["thirds"] == sum(amount % 3 == 0 for *_, amount in rows)
            assert task.output().receipt().stored["rows"] == len(rows)
    merged = state()
    monkeypatch.setenv("ETL_FORCE", "Load")
    build(task)
    assert state() == merged


def loaded(task):
    """Run, and return how many rows the load wrote."""
    assert task in build(task).tasks
    return task.facts["rows_loaded"]


def test_with_no_key_new_rows_are_appended_and_a_complete_read_replaces_them(declare):
    task = declare()
    assert loaded(task) == 0
    for rows, complete, written, table in [
        (amounts((1, 1), (1, 1)), False, 2, [(1, 1), (1, 1)]),
        (amounts((2, 2)), False, 1, [(1, 1), (1, 1), (2, 2)]),
        (amounts((3, 3)), True, 1, [(3, 3)]),
        (amounts((4, 4)), False, 1, [(3, 3), (4, 4)]),
    ]:
        deliver(rows, complete=complete)
        assert (loaded(task), held(task.output())) == (written, table)
    task.output().discard()
    assert (loaded(task), held(task.output())) == (2, table)


def test_rows_that_come_again_unchanged_leave_the_digest(declare):
    task, digests = declare('primary_key = "id"'), []
    for amount in (1, 1, 2):
        deliver(amounts((1, amount)))
        build(task)
        digests.append(task.output().digest)
    assert digests[0] == digests[1] != digests[2]


def test_counts_and_shares_are_those_of_the_whole_table(declare):
    task = declare('primary_key = "id"', "checks = [etl.row_count(100), etl.shrinks_at_most(0.3)]")
    deliver(amounts(*((n, 1) for n in range(2000))))
    build(task)
    deliver(amounts((1, "x"), (2, "y"), (3, 3)))
    assert loaded(task) == 1
    deliver([{"id": n, "_deleted": True} for n in range(700)])
    assert "2,000 rows would shrink to 1,300" in attempt(task).error
    assert task.output().count() == 2000


def test_a_large_batch_that_is_mostly_bad_fails(declare):
    task = declare()
    deliver(amounts(*((n, 1) for n in range(5000))))
    deliver(amounts(*((n, "x" if n < 51 else 1) for n in range(100))))
    assert "00000002" in (error := attempt(task).error) and "51 of 100 rows are bad" in error


def test_a_failed_check_is_lifted_by_a_corrected_version(declare):
    task = declare('primary_key = "id"', 'checks = [etl.between("amount", 0)]')
    deliver(amounts((1, -1)))
    assert "row 1: amount is '-1'" in attempt(task).error
    deliver(amounts((1, 1)))
    assert loaded(task) == 1


@pytest.mark.parametrize("key", [None, "id"])
def test_unique_spans_the_whole_table(declare, key):
    task = declare(f"primary_key = {key!r}", 'checks = [etl.unique("amount").quarantine()]')
    for rows, written in [(amounts((1, 1), (2, 2)), 2), (amounts((3, 3)), 1)]:
        deliver(rows)
        assert loaded(task) == written
    deliver(amounts((4, 1), (5, 5)))
    build(task)
    assert held(task.output()) == [(1, 1), (2, 2), (3, 3), (5, 5)]


@pytest.mark.parametrize("together", [False, True])
def test_each_batch_keeps_its_own_names_and_spelling(declare, warehouse_url, together):
    task = declare('columns = {"day": "DATE", "amount": etl.Column("DOUBLE", aliases="total")}')
    for text in [
        "day;amount\n13/01/2026;1,5\n02/01/2026;1,234\n",
        "day;amount\n01/13/2026;1.5\n02/01/2026;1,234\n",
        "Day,Total,New Note\n2026-03-01,7,x\n",
    ]:
        deliver(text)
        together or build(task)
    build(task)
    assert sorted((str(day), *rest) for day, *rest in held(task.output())) == [
        ("2026-01-02", 1.234, None),
        ("2026-01-13", 1.5, None),
        ("2026-01-13", 1.5, None),
        ("2026-02-01", 1234, None),
        ("2026-03-01", 7, "x"),
    ]


@pytest.mark.parametrize(
    ("lines", "batches", "message"),
    [
        ([], [[{"id": 1, "amuont": 1}]], "has no column amount"),
        ([], ["id,amount\n1,1\n", "id,sum\n1,1\n"], "has no column amount"),
        ([], [[{"id": 1, "amount": 1, "_deleted": True}]], "has no primary_key"),
        (['primary_key = "nr"'], [amounts((1, 1))], "There is no column nr"),
        (['newest_by = "amount"'], [amounts((1, 1))], "needs a primary_key"),
        (["columns = {}"], [], "and so no columns"),
        (["requires = list"], [], "has to require either files or batches"),
    ],
)
def test_mistakes_are_named(declare, lines, batches, message):
    for batch in batches:
        deliver(batch)
    assert message in attempt(declare(*lines)).error


def test_several_sources_are_applied_in_the_order_that_they_arrived(declare):
    task = declare('primary_key = "id"', 'requires = lambda self: [Get("a"), Get("b")]')
    for amount, inbox in enumerate("baba"):
        deliver(amounts((1, amount)), inbox=inbox)
        assert (loaded(task), held(task.output())) == (1, [(1, amount)])
    task.output().discard()
    assert (loaded(task), held(task.output())) == (1, [(1, 3)])


def test_batches_of_another_shape_are_read_by_a_hook(declare):
    task = declare(
        'primary_key = "id"',
        "def read_batches(self, batches):",
        "    query = 'SELECT unnest(data, max_depth := 2), filename _file FROM read_json($paths)'",
        "    return etl.Rows.of(query, {'paths': [str(batch.path) for batch in batches]})",
    )
    for rows in (amounts((1, 1), (2, 2)), amounts((1, 3))):
        deliver({"data": rows})
        assert loaded(task) == len(rows)
    assert held(task.output()) == [(1, 3), (2, 2)]


@pytest.mark.parametrize("together", [False, True])
def test_a_hook_combines_the_versions_that_no_deletion_has_removed(declare, together):
    task = declare(
        'primary_key = "id"',
        "def combine_versions(self, versions, batches):",
        "    total = 'SELECT * REPLACE (sum(amount) OVER (PARTITION BY id)::INTEGER AS amount)'",
        "    query = f'SELECT DISTINCT ON (id) * FROM ({total} FROM versions)'",
        "    return etl.Rows.of(query, versions=versions)",
    )
    for rows in (
        amounts((1, 1), (2, 2), (3, 3), (1, 10)),
        [{"id": 2, "_deleted": True}, *amounts((2, 20)), {"id": 3, "_deleted": True}],
        amounts((1, 100)),
    ):
        deliver(rows)
        build(task.requires() if together else task)
    build(task)
    assert held(task.output()) == [(1, 111), (2, 20)]


def test_a_load_that_only_deletes_says_so(declare):
    task = declare('primary_key = "id"')
    deliver(amounts((1, 1), (2, 2)))
    build(task)
    assert "rows_deleted" not in task.output().facts
    deliver([{"id": 2, "_deleted": True}])
    build(task)
    assert task.output().facts["rows_deleted"] == 1


def test_a_lookup_that_only_earlier_batches_read_still_counts(declare):
    task = declare(
        "def read_batches(self, batches):",
        "    rates = [Path(batch.path.read_text()).read_text() for batch in batches]",
        "    rows = zip(batches, rates)",
        "    sql = (f\"SELECT 1 AS id, {rate} amount, '{b.path}' _file\" for b, rate in rows)",
        "    return etl.Rows(' UNION ALL '.join(sql))",
    )
    for name in "ab":
        Path(name).write_text("1")
        deliver(name)
        assert loaded(task) == 1
    Path("a").write_text("5")
    assert (loaded(task), held(task.output())) == (2, [(1, 1), (1, 5)])


FILES = """
class GetFile(etl.Download):
    name = luigi.Parameter()

    def address(self):
        return self.name

    def output(self):
        return self.raw("orders.csv")

class LoadFiles(etl.LoadTask):
    columns = {"id": "BIGINT", "amount": "DECIMAL(10,2)"}
    checks = [etl.between("amount", 0).quarantine()]
    primary_key = "id"

    def requires(self):
        return [GetFile("a.csv"), GetFile("b.csv")]

    def output(self):
        return self.table("orders").partition(region="eu")
"""


def test_files_replace_the_table_and_a_keys_last_good_row_wins(shop, warehouse_url):
    Path("a.csv").write_text("ID;Amount\n1;1,50\n2;2\n2;3\n")
    Path("b.csv").write_text("id,amount\n1,4\n2,-1\n")
    build(task := shop(FILES).LoadFiles())
    assert held(task.output()) == [("eu", 1, 4), ("eu", 2, 3)]
    assert task.quarantine.to_arrow()["source_row"].to_pylist() == [3]
    Path("a.csv").write_text("id,amount\n3,3\n")
    build(task)
    assert held(task.output()) == [("eu", 1, 4), ("eu", 3, 3)]
