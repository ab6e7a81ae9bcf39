"""SQL models: one invented project in etl and in dbt, and a large model beside bare PostgreSQL."""

import itertools
import shutil
from dataclasses import replace
from pathlib import Path

import duckdb

from benchmarks.measure import BIN, Bench, Job
from benchmarks.models_project import Project
from tests.support.databases import Postgres

FEW, MANY, ROWS = 8, 300, 2_000_000
DBT = ["dbt-core==1.11.17", "dbt-duckdb==1.12.0"]

SOURCE = """
    CREATE TABLE events AS SELECT
        n AS id, n * 31 % 50021 AS customer_id, (n * 37 % 100003 / 100.0)::numeric(12,2) AS total,
        date '2024-01-01' + (n % 700)::int AS day, 'Invented note ' || md5(n::text) AS note
    FROM generate_series(1, {rows}::bigint) n;
    CREATE TABLE customers AS
    SELECT n AS id, 'region ' || n % 20 AS region FROM generate_series(0, 50020::bigint) n"""
QUERY = """
    SELECT e.id, e.day, c.region, e.total, e.total * {factor} AS gross, upper(e.note) AS note
    FROM events e JOIN customers c ON c.id = e.customer_id"""


def run(bench: Bench) -> None:
    dbt = bench.peer("dbt", *DBT).with_name("dbt")
    few_models(bench, dbt)
    many_models(bench, dbt)
    with Postgres(durable=True) as server:
        large_model(bench, server)


def contenders(project: Project, dbt: Path, *dbt_arguments: object) -> list[Job]:
    """etl's run and dbt's. Each has to leave the rows that the project's queries give."""
    data, folder = project.for_etl / "data", project.for_dbt
    return [
        Job(
            [BIN / "etl", "run", "project:Everything"],
            {"PYTHONPATH": project.for_etl, "ETL_DATA_DIR": data},
            after=lambda: require_right(project, data / "warehouse.duckdb"),
        ),
        Job(
            [dbt, *dbt_arguments, "--project-dir", folder, "--profiles-dir", folder],
            after=lambda: require_right(project, folder / "data/warehouse.duckdb"),
        ),
    ]


def require_right(project: Project, database: Path) -> None:
    with duckdb.connect(database, read_only=True) as db:
        if (found := project.totals(db)) != project.expected_totals():
            raise RuntimeError(f"The models in {database} have the wrong totals: {found}")


def few_models(bench: Bench, dbt: Path) -> None:
    project = Project(bench.folder / "few", FEW)
    jobs = contenders(project, dbt, "build")

    def afresh(folder: Path) -> None:
        for made in ("data", "target"):
            shutil.rmtree(folder / made, ignore_errors=True)
        (folder / "data").mkdir()

    ours, theirs = bench.in_turn(
        replace(jobs[0], before=lambda: afresh(project.for_etl)),
        replace(jobs[1], before=lambda: afresh(project.for_dbt)),
    )
    bench.ratio(f"{FEW} models, the first build, to dbt", ours.seconds, theirs.seconds, 1 / 3)
    ours, theirs = bench.in_turn(*jobs)
    bench.ratio(f"{FEW} models, no change, to dbt", ours.seconds, theirs.seconds, 1 / 5)


def many_models(bench: Bench, dbt: Path) -> None:
    project = Project(bench.folder / "many", MANY)
    # The first build is not compared, so dbt's may go without its tests.
    for job in contenders(project, dbt, "build", "--exclude-resource-type", "test"):
        bench.once(job)
    (state := project.for_dbt / "state").mkdir()
    shutil.copy(project.for_dbt / "target/manifest.json", state)
    ours, theirs = contenders(
        project, dbt, "build", "--select", "state:modified+", "--state", state
    )
    edited, peer = bench.in_turn(replace(ours, before=project.edit_leaf), theirs)
    what = f"{MANY} models, one leaf edited, to dbt's state:modified+"
    bench.ratio(what, edited.seconds, peer.seconds, 1 / 5)


def large_model(bench: Bench, server: Postgres) -> None:
    url, folder, factors = server.new_database(), bench.folder / "large", itertools.count(2)
    database = url.rpartition("/")[2]
    folder.mkdir()
    (folder / "large.py").write_text("import etl\n\n\nclass Enriched(etl.Model):\n    pass\n")
    factor = 1

    def execute(sql: str) -> list[tuple[object, ...]]:
        return list(server.execute(sql, database) or ())

    def prepare(drop: str = "") -> None:
        """Each query gives other rows than the last, and finds no writes left to flush."""
        nonlocal factor
        factor = next(factors)
        (folder / "enriched.sql").write_text(QUERY.format(factor=factor))
        if drop:
            execute(f"DROP TABLE IF EXISTS {drop}")
        execute("VACUUM")
        execute("CHECKPOINT")

    def afresh() -> None:
        shutil.rmtree(folder / "data", ignore_errors=True)
        prepare(drop="enriched, _etl_loads")

    def require_rows(table: str, factor: int) -> None:
        found = execute(f"SELECT count(*), sum(gross) = {factor} * sum(total) FROM {table}")
        if found != [(ROWS, True)]:
            raise RuntimeError(f"{table} has the wrong rows: {found}")

    execute(SOURCE.format(rows=ROWS))
    execute("ANALYZE")
    model = Job(
        [BIN / "etl", "run", "large:Enriched"],
        {"PYTHONPATH": folder, "ETL_DATA_DIR": folder / "data", "ETL_WAREHOUSE": url},
        afresh,
        lambda: require_rows("enriched", factor),
    )
    bare = Job(
        [*server.client(database), "-c", f"CREATE TABLE bare AS {QUERY.format(factor=2)}"],
        before=lambda: prepare(drop="bare"),
        after=lambda: require_rows("bare", 2),
    )
    ours, theirs = bench.in_turn(model, bare)
    what = f"A PostgreSQL model of {ROWS:,} rows, {{}}, to CREATE TABLE AS"
    bench.ratio(what.format("at first"), ours.seconds, theirs.seconds, 1.8)

    # A table on which a view depends cannot be swapped for a copy.
    execute("CREATE VIEW on_it AS SELECT * FROM enriched")
    in_place = replace(model, before=prepare, after=lambda: require_rows("on_it", factor))
    ours, theirs = bench.in_turn(in_place, bare, rounds=2)
    bench.ratio(what.format("rebuilt in place"), ours.seconds, theirs.seconds, 3.5)
