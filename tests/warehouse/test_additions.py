"""What users add to a table survives every load, or the load is refused and changes nothing."""

import pytest

from etl import EtlError, Rows, Table
from etl.warehouse.table_mark import TableMark
from tests.support.databases import WITH_POOLER
from tests.warehouse.loading import held, load, rebuild

pytestmark = WITH_POOLER

# For each database: what a user does, and a query that shows what has become of it.
DUCKDB = {
    "CREATE INDEX by_n ON things (n)": "SELECT index_name FROM duckdb_indexes()",
    "COMMENT ON TABLE things IS 'Ours {1}'": "SELECT max(comment) FROM duckdb_tables()",
    "COMMENT ON COLUMN things.n IS 'A count'": "SELECT max(comment) FROM duckdb_columns()",
}
POSTGRES = {
    "CREATE INDEX by_n ON things (n)": "SELECT indexdef FROM pg_indexes WHERE indexname = 'by_n'",
    "COMMENT ON TABLE things IS 'Ours {1}'": "SELECT obj_description('things'::regclass)",
    "COMMENT ON COLUMN things.n IS 'A count'; ALTER TABLE things ALTER n SET NOT NULL": (
        "SELECT col_description(attrelid, attnum), attnotnull FROM pg_attribute "
        "WHERE attrelid = 'things'::regclass AND attname = 'n'"
    ),
    "GRANT SELECT ON things TO PUBLIC; GRANT UPDATE (n) ON things TO PUBLIC": (
        "SELECT has_table_privilege('public', 'things', 'SELECT'), "
        "has_column_privilege('public', 'things', 'n', 'UPDATE')"
    ),
    "ALTER TABLE things ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON things USING (id < 2)": (
        "SELECT polname, relrowsecurity FROM pg_policy JOIN pg_class c ON c.oid = polrelid"
    ),
    "ALTER TABLE things ADD CONSTRAINT positive CHECK (n > 0)": (
        "SELECT conname FROM pg_constraint WHERE conrelid = 'things'::regclass "
        "AND conname = 'positive'"
    ),
    "CREATE TRIGGER noted BEFORE UPDATE ON things FOR EACH ROW "
    "EXECUTE FUNCTION suppress_redundant_updates_trigger()": (
        "SELECT tgname FROM pg_trigger WHERE tgrelid = 'things'::regclass AND NOT tgisinternal"
    ),
}
OF_THINGS = "WHERE table_schema = database() AND table_name = 'things'"
MYSQL = {
    "CREATE INDEX by_n ON things (n)": (
        f"SELECT column_name FROM information_schema.statistics {OF_THINGS} AND index_name = 'by_n'"
    ),
    "ALTER TABLE things COMMENT 'Ours {1}'": (
        f"SELECT table_comment FROM information_schema.tables {OF_THINGS}"
    ),
    r"ALTER TABLE things MODIFY n INT NOT NULL COMMENT 'It''s a\ncount, \\'": (
        f"SELECT column_comment, is_nullable FROM information_schema.columns {OF_THINGS} "
        "AND column_name = 'n'"
    ),
    "CREATE TRIGGER noted AFTER INSERT ON things FOR EACH ROW SET @last = NEW.id": (
        "SELECT trigger_name FROM information_schema.triggers WHERE trigger_schema = database()"
    ),
}


@pytest.fixture
def scheme(warehouse_url):
    return warehouse_url.partition(":")[0]


def rows(ids, columns="1 AS n, 'x' AS word"):
    return f"SELECT unnest({ids}) AS id, {columns}"


@pytest.mark.parametrize("partition", [pytest.param({}, marks=pytest.mark.soak), {"p": 1}])
def test_all_that_users_add_survives_every_kind_of_load(table, outsider, scheme, partition):
    def whole(new):
        return rebuild(table, {1: new}, key=["id"]) if partition else load(table, new, key=["id"])

    target = table.partition(**partition)
    additions = {"duckdb": DUCKDB, "postgresql": POSTGRES, "mysql": MYSQL}[scheme]
    load(target, rows([1, 2, 3]), key=["id"])
    outsider("ALTER TABLE things ADD COLUMN note VARCHAR(20)")
    outsider("UPDATE things SET note = 'mine' WHERE id = 1")
    outsider("CREATE VIEW mine AS SELECT id, note FROM things")
    for statement in additions:
        outsider(statement)
    before = [outsider(query) for query in additions.values()]
    assert all(found[0][0] for found in before)
    for change, expected in [
        (lambda: load(target, rows([1, 2, 4], "2 AS n"), key=["id"]), {1: 2, 2: 2, 4: 2}),
        (lambda: load(target, rows([1], "3 AS n"), "merge", key=["id"]), {1: 3, 2: 2, 4: 2}),
        (lambda: load(target, rows([5], "4 AS n"), "append"), {1: 3, 2: 2, 4: 2, 5: 4}),
        (lambda: load(target, rows([1], "5 AS n, 1 AS added"), key=["id"]), {1: 5}),
        (lambda: whole(rows([1, 6], "2**40::BIGINT AS big, 6::BIGINT AS n")), {1: 6, 6: 6}),
        (lambda: whole(rows([1], "7::SMALLINT AS n")), {1: 7}),
    ]:
        change()
        assert dict(held(table, "id, n")) == expected
        assert target.receipt().stored["rows"] == len(expected)
        assert outsider("SELECT * FROM mine WHERE note IS NOT NULL") == [(1, "mine")]
        assert [outsider(query) for query in additions.values()] == before
    assert table.columns().keys() == {*partition, "id", "n", "note"}
    assert (table.columns()["n"], table.warehouse.lost_receipts()) == ("SMALLINT", [])


def test_a_new_partition_takes_on_what_the_table_has(table, outsider, scheme):
    load(table.partition(p=1), rows([1]), key=["id"])
    outsider("ALTER TABLE things ADD COLUMN state INTEGER DEFAULT 7")
    if scheme != "duckdb":
        outsider("ALTER TABLE things ADD CHECK (n > 0)")
        outsider("ALTER TABLE things ADD twice BIGINT GENERATED ALWAYS AS (id * 2) STORED")
    load(table.partition(p=2), rows([2]), key=["id"])
    rebuild(table, {2: rows([2], "1 AS n"), 3: rows([3], "1 AS n")}, key=["id"])
    assert held(table, "p, id, state") == [(2, 2, 7), (3, 3, 7)]


@pytest.mark.parametrize("partition", [{}, pytest.param({"p": 1}, marks=pytest.mark.soak)])
def test_a_filled_column_needs_a_key_and_a_unique_index_will_do(table, outsider, partition):
    target = table.partition(**partition)
    load(target, rows([1, 2]))
    outsider("ALTER TABLE things ADD COLUMN note VARCHAR(20)")
    load(target, rows([1, 2]))
    outsider("UPDATE things SET note = 'mine' WHERE id = 1")
    before = held(table), target.receipt()
    with pytest.raises(EtlError, match=r"values in the column note.*primary_key"):
        load(target, rows([1], "1 AS n, 'x' AS word, 2 AS added"))
    with pytest.raises(EtlError, match=r"a column note, and things has one.*Rename"):
        load(target, rows([1], "1 AS n, 'x' AS word, 'ours' AS note"), key=["id"])
    assert (held(table), target.receipt()) == before
    outsider(f"CREATE UNIQUE INDEX one_each ON things ({', '.join([*partition, 'id'])})")
    with pytest.raises(EtlError, match="repeats in the new rows"):
        load(target, rows([1, 1]))
    load(target, rows([1, 3], "2 AS n, 'y' AS word"))
    assert held(table, "id, n, note") == [(1, 2, "mine"), (3, 2, None)]


def test_a_key_that_is_retyped_still_carries_values(table, outsider):
    load(table, rows([1, 2]), key=["id"])
    outsider("ALTER TABLE things ADD COLUMN note INTEGER")
    outsider("UPDATE things SET note = id")
    load(table, "SELECT 2::BIGINT AS id, DATE '2024-01-02' AS n", key=["id"])
    load(table, "SELECT 3::BIGINT AS id", "merge", key=["id"])
    assert held(table, "id, CAST(n AS VARCHAR), note") == [(2, "2024-01-02", 2), (3, None, None)]


def test_a_merge_is_not_shown_users_columns(table, outsider, tmp_path):
    load(table, rows([1]), key=["id"])
    outsider("ALTER TABLE things ADD COLUMN note INTEGER DEFAULT 5")
    present = table.warehouse.matching("things", Rows("SELECT 1 AS id"), tmp_path)
    load(table, present.sql, "merge", key=["id"])
    assert (held(table), list(table.receipt().stored["columns"])) == (
        [(1, 1, "x", 5)],
        ["id", "n", "word"],
    )


def test_no_load_cascades_into_another_table(table, outsider, scheme):
    load(table, rows([1, 2, 3]))
    outsider(
        "ALTER TABLE things ADD " + ("PRIMARY KEY (id)" if scheme == "duckdb" else "UNIQUE (id)")
    )
    action = "" if scheme == "duckdb" else "ON DELETE CASCADE"
    outsider(f"CREATE TABLE notes (id INTEGER, FOREIGN KEY (id) REFERENCES things (id) {action})")
    outsider("INSERT INTO notes VALUES (1), (2)")
    load(table, rows([1, 2, 4], "2 AS n, 'y' AS word, 0 AS added"))
    load(table, rows([2], "3 AS n"), "merge", key=["id"], deletions=Rows("SELECT 4 AS id"))
    before = held(table)
    assert before == [(1, 2, "y", 0), (2, 3, None, None)]
    for refused in (
        lambda: load(table, rows([1], "2 AS n, 'y' AS word, 0 AS added, 1 AS more")),
        lambda: load(table, rows([1]), "merge", key=["id"], deletions=Rows("SELECT 2 AS id")),
        lambda: load(table, "SELECT 'a' AS id"),
    ):
        with pytest.raises(EtlError, match=r"notes.*Nothing was changed"):
            refused()
    assert (held(table), held(Table(table.warehouse, "notes"))) == (before, [(1,), (2,)])


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("CREATE VIEW mine AS SELECT n FROM things", "view mine"),
        pytest.param("CREATE INDEX by_n ON things (id, n)", "index by_n", marks=pytest.mark.soak),
    ],
    ids=["view", "index"],
)
def test_a_column_that_something_needs_is_not_dropped(table, outsider, statement, name):
    load(table, rows([1]))
    outsider(statement)
    with pytest.raises(EtlError, match=f"column n of things.*{name} needs it.*Drop the {name}"):
        load(table, rows([2], "'x' AS word"))
    assert held(table) == [(1, 1, "x")]
    load(table, rows([2], "2 AS n"))
    assert held(table) == [(2, 2)]


def test_a_table_with_additions_is_not_partitioned_anew(table, outsider):
    load(table, rows([1]))
    outsider("CREATE INDEX by_n ON things (n)")
    with pytest.raises(EtlError, match="would lose the index by_n"):
        rebuild(table, {1: rows([2])})
    assert held(table) == [(1, 1, "x")]


def test_a_failed_change_of_columns_in_place_changes_nothing(table, outsider):
    load(table, rows([1]))
    outsider("CREATE UNIQUE INDEX one_each ON things (id)")
    before = table.columns(), held(table), table.receipt()
    with pytest.raises(EtlError, match=r"(?i)duplicate"):
        load(table, rows([2, 2], "'text' AS n, 1 AS added"))
    assert (table.columns(), held(table), table.receipt()) == before


def test_a_table_of_the_first_release_can_be_commented_after_its_next_load(table, outsider, scheme):
    mark = TableMark("things", [])
    if scheme == "mysql":
        outsider(
            "CREATE TABLE things (id INT, _etl_row BIGINT UNSIGNED NOT NULL DEFAULT (uuid_short()) "
            f"INVISIBLE PRIMARY KEY) COMMENT '{mark}'"
        )
    else:
        outsider(f"CREATE TABLE things (id INTEGER); COMMENT ON TABLE things IS '{mark}'")
    outsider("INSERT INTO things VALUES (1)")
    load(table, "SELECT 2 AS id", "merge", key=["id"])
    outsider(
        "ALTER TABLE things COMMENT 'Ours'"
        if scheme == "mysql"
        else "COMMENT ON TABLE things IS 'Ours'"
    )
    assert (table.receipt().stored["rows"], held(table)) == (2, [(1,), (2,)])
