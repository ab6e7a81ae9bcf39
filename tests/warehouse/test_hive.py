"""Hive's own ways, and the taxi pipeline on it. The server is Spark's."""

import json
import re
import shlex
import shutil
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from etl import EtlError, Table, Warehouse
from etl.core import run
from etl.demo.server import Server
from etl.sources.folders.fsspec import Fsspec
from etl.taxi import LoadTrips, TaxiReport
from etl.taxi.demo import Host, write_trips
from etl.warehouse.hive import table_folder
from etl.warehouse.hive.session import HiveSession
from tests.support.kills import Killer, polling
from tests.support.running import REPOSITORY, attempt, build, command, free_port
from tests.support.spark import Spark
from tests.taxi.support import loaded, published
from tests.warehouse.loading import held, load, rebuild
from tests.warehouse.tasks import LoadDeliveries

ONE, TWO = "SELECT 1 AS n", "SELECT unnest([1, 2]) AS n"
DECEMBER = date(2020, 12, 1)
hive = pytest.mark.hive


def things(url):
    return Table(Warehouse.at(url), "things")


@pytest.fixture
def nowhere():
    return f"hive://me:hunter2@127.0.0.1:{free_port()}/sales"


@pytest.fixture
def tlc(tmp_path, monkeypatch):
    (folder := tmp_path / "tlc").mkdir()
    with Server(Host(folder, trips=2000)) as server:
        monkeypatch.setenv("ETL_TAXI__URL", server.url)
        yield folder


def test_what_hive_cannot_do_is_refused_before_any_work(nowhere, monkeypatch, tmp_path):
    monkeypatch.setenv("ETL_WAREHOUSE", f"{nowhere}?upload=lake")
    result = attempt(LoadDeliveries())
    assert "deliveries needs append, which hive://127.0.0.1" in result.error
    assert result.built == []
    with pytest.raises(EtlError, match="needs merge"):
        things(f"{nowhere}?upload=lake").warehouse.matching("things", None, tmp_path)
    with pytest.raises(EtlError, match="ends in a space"):
        load(things(f"{nowhere}?upload=lake").partition(p="a "), ONE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", r"needs \?upload="),
        ("?upload=simplecache::sftp://127.0.0.1/lake", r"needs \?upload="),
        ("?upload=sftp://me:hunter2@127.0.0.1/lake", "Add &location="),
        ("?upload=lake&keep_hours=long", "keep_hours should be a whole number"),
        ("?upload=lake", "Check that the server is running"),
        ("?upload=lake&ssl_ca=missing.pem", "ssl_ca: No such file"),
    ],
)
def test_a_mistake_in_the_url_is_named(nowhere, options, message):
    with pytest.raises(EtlError, match=message) as caught:
        things(nowhere + options).exists()
    assert "hunter2" not in str(caught.value)


def test_an_object_store_has_no_empty_folder_to_list(tmp_path):
    class Bucket(MemoryFileSystem):
        def makedirs(self, path, exist_ok=False):
            pass

    files = table_folder.TableFolder(Fsspec(Bucket(), str(tmp_path)))
    files.prepare()
    files.cancel_removal(files.schedule_removal("new", {}))
    files.remove_expired(0, lambda partition: "new")
    files.add("old", Path(__file__), "{}")
    files.schedule_removal("old", {})
    files.remove_expired(0, lambda partition: "new")
    assert files.receipt("old") is None


@pytest.mark.parametrize("scheme", ["file", "sftp", "ssh", "local", "memory", "s3", "s3a"])
def test_versions_are_added_voided_and_removed_at_each_kind_of_url(request, tmp_path, scheme):
    folder, ssh_folder = tmp_path / "lake/db/things", None
    url = f"{scheme}://{folder}"
    if table_folder.is_sftp(url):
        sshd = request.getfixturevalue("sshd")
        url, ssh_folder = sshd.url(folder).replace("sftp", scheme, 1), str(sshd.client)
    elif scheme.startswith("s3"):
        bucket = request.getfixturevalue("bucket")
        url = f"{scheme}://{bucket.name}/db/things"
    with table_folder.opened(url, ssh_folder) as files:
        files.remove_expired(0, lambda partition: None)
        files.prepare()
        for version in ("old", "new"):
            files.schedule_removal(version, {"p": 1})
            files.add(version, Path(__file__), f"of {version}")
        files.void_receipt("new")
        files.remove_expired(3600, lambda partition: "new")
        assert (files.receipt("old"), files.receipt("new")) == (b"of old", None)
        files.remove_expired(0, lambda partition: "new" if partition == {"p": 1} else None)
        assert (files.last_receipt("old"), files.last_receipt("new")) == (None, b"of new")
    kept = ["new/_receipt.void.json", "new/rows.parquet"]
    if scheme.startswith("s3"):
        assert bucket.get("db/things/new/rows.parquet") == Path(__file__).read_bytes()
        assert re.findall(r"<Key>db/things/(.*?)</Key>", bucket.get("").decode()) == kept
    elif scheme != "memory":
        left = sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
        assert left == ["_retired", "new", *kept]
        assert (folder / "new/rows.parquet").read_bytes() == Path(__file__).read_bytes()


@pytest.mark.parametrize("scheme", ["s3", "s3a"])
def test_an_upload_to_s3_with_no_credentials_is_refused_before_any_request(scheme, monkeypatch):
    def unwanted(*arguments, **options):
        raise AssertionError("a client was used")

    monkeypatch.setattr("etl.warehouse.hive.table_folder._through_fsspec", unwanted)
    monkeypatch.setattr("etl.sources.folders.s3_process.StoreProcess.ask", unwanted)
    refusal = pytest.raises(EtlError, match=r"no credentials for s3://lake.*s3\.machine_role")
    with refusal, table_folder.opened(f"{scheme}://lake/db/things", None):
        pass


@hive
def test_both_readers_agree_on_times_decimals_and_added_columns(hive_server):
    table = things(hive_server.url("readers"))
    moment, money = datetime(2021, 3, 14, 2, 30, 0, 999_999), Decimal("1234567890.12")
    load(table.partition(p=1), {"Moment": [moment], "money": [money], "n": [1]})
    load(table.partition(p=2), "SELECT 0.5 AS money, 2::SMALLINT AS n, 'new' AS more")
    for is_sparks in ("true", "false"):
        assert hive_server.execute(
            "SET spark.sql.session.timeZone=UTC;"
            f"SET spark.sql.hive.convertMetastoreParquet={is_sparks};"
            "SELECT moment, money, n, more FROM things ORDER BY p",
            "readers",
        ) == [(moment, money, 1, None), (None, Decimal("0.50"), 2, "new")]
    assert held(table, "p, moment") == [(1, moment), (2, None)]


@hive
def test_a_folder_that_the_server_cannot_see_is_refused(hive_server, hive_url):
    load(table := things(hive_url).partition(p=1), ONE)
    with pytest.raises(EtlError, match=r"2 rows were uploaded.*the server sees 0"):
        load(things(f"{hive_url}&location={hive_server.folder}/elsewhere").partition(p=1), TWO)
    assert table.count() == table.receipt().stored["rows"] == 1


@hive
def test_the_location_is_the_receipt_and_old_folders_go_later(hive_server, monkeypatch):
    url, folder = hive_server.url("aging"), hive_server.folder / "lake/aging/things"
    table = things(url).partition(p=1)
    load(table, ONE)
    [first], receipt = folder.glob("*-*"), table.receipt()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(HiveSession, "switch", lambda *_: 1 / 0)
        load(table, TWO)
    assert table.warehouse.receipts() == {("things", '{"p": 1}'): receipt}
    load(table, TWO)
    assert len(list(folder.glob("*-*"))) == 3
    hive_server.execute(f"ALTER TABLE things PARTITION (p = 1) SET LOCATION '{first}'", "aging")
    assert table.receipt() == receipt
    load(things(f"{url}&keep_hours=0").partition(p=2), ONE)
    assert held(table, "p, n") == [(1, 1), (2, 1)]
    # The abandoned folder has gone. The one that was switched away by hand is not ours to remove.
    assert len(list(folder.glob("*-*"))) == 3
    load(things(f"{url}&keep_hours=0").partition(p=1), TWO)
    assert not first.exists()


@hive
def test_a_rebuild_that_stops_between_its_renames_is_finished_by_the_next_load(
    hive_server, monkeypatch
):
    table, rename = things(hive_server.url("swaps") + "&keep_hours=0"), HiveSession.rename
    rebuild(table, {1: {"old": ["a"]}})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(HiveSession, "rename", lambda *names: rename(*names) or 1 / 0)
        rebuild(table, {2: {"n": [2]}, 3: {"n": [3]}})
    load(table.partition(p=3), ONE)
    assert held(table, "p, n") == [(2, 2), (3, 1)]
    assert [row[1] for row in hive_server.execute("SHOW TABLES", "swaps")] == ["things"]
    assert len(list(hive_server.folder.glob("lake/swaps/things/*-*"))) == 2


@hive
def test_a_column_that_a_user_added_is_never_lost(hive_server):
    parted = things(hive_server.url("added"))
    whole = Table(parted.warehouse, "whole")
    load(whole, ONE)
    rebuild(parted, {1: "SELECT 1 AS n, 2 AS old"})
    # No partition has the column `old` after this, yet it is still etl's to drop.
    load(parted.partition(p=1), ONE)
    rebuild(parted, {1: ONE})
    for name in ("things", "whole"):
        hive_server.execute(f"ALTER TABLE {name} ADD COLUMNS (mine STRING)", "added")

    load(whole, "SELECT 2 AS n, 3 AS more")
    with pytest.raises(EtlError, match="would lose the column mine"):
        load(whole, {"other": [1]})
    with pytest.raises(EtlError, match="would lose the column mine"):
        rebuild(parted, {1: {"other": [1]}})
    assert (held(whole), held(parted)) == ([(2, None, 3)], [(1, None, 1)])
    rebuild(parted, {1: {"mine": ["now loaded"]}})
    assert held(parted) == [("now loaded", 1)]


@hive
def test_the_guides_first_example(hive_url, tlc):
    page = (REPOSITORY / "docs/hive.md").read_text()
    _, export, *commands = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].splitlines()
    setting = {export.removeprefix("export ").partition("=")[0]: hive_url}
    # One month instead of three, since each takes the server a while.
    commands = [shlex.split(line.replace("2023-03", "2023-01")) for line in commands]
    _, printed = (command(*words, env=setting) for words in commands)
    trips, _ = published(tlc / "yellow_tripdata_2023-01.parquet")
    assert printed.replace(",", "").split()[-2:] == ["2023-01-01", str(trips)]


@hive
def test_a_run_asks_for_each_partition_once(hive_url, statements):
    rebuild(table := things(hive_url), {1: ONE, 2: ONE})
    with run.pinned():
        statements.clear()
        each = [table.partition(p=p).receipt() for p in (1, 2)]
        assert list(table.warehouse.receipts("things").values()) == each
        assert sum("PARTITION (" in sql for sql in statements) == 2
        assert len(statements) == 4
        rebuild(table, {2: TWO})
        assert table.partition(p=1).receipt() is None


@hive
def test_a_checksum_follows_the_rows_of_any_table(hive_server):
    warehouse = Warehouse.at(hive_server.url("sums"))

    def checksum(*rows):
        query = " UNION ALL ".join(f"SELECT {a} AS a, {b} AS b" for a, b in rows)
        hive_server.execute(f"CREATE OR REPLACE VIEW theirs AS {query}", "sums")
        return warehouse.checksum("sums.theirs")

    first = checksum((1, "'x'"), (2, "''"))
    assert first == checksum((2, "''"), (1, "'x'"))
    assert first != checksum((2, "'x'"), (1, "''"))
    assert first != checksum((1, "'x'"), (2, "NULL"))
    assert warehouse.receipts("sums.theirs") == {}
    with pytest.raises(EtlError, match="absent"):
        warehouse.checksum("absent")


@pytest.fixture
def statements(monkeypatch):
    """Every statement that is sent to the server from here on."""
    sent, send = [], HiveSession.run
    monkeypatch.setattr(HiveSession, "run", lambda s, sql: sent.append(sql) or send(s, sql))
    return sent


@hive
def test_an_upload_over_sftp_verifies_the_host(hive_server, sshd, tmp_path):
    folder = hive_server.folder / "by sftp"
    url = f"{hive_server.url('remote', sshd.url(folder))}&location={folder}&keep_hours=0"
    with pytest.raises(EtlError, match="SHA256:"):
        load(things(f"{url}&ssh_folder={tmp_path}"), ONE)
    assert not folder.exists()
    table = things(f"{url}&ssh_folder={sshd.client}")
    load(table, ONE)
    load(table, TWO)
    assert table.count() == table.receipt().stored["rows"] == 2
    assert len(list(folder.glob("remote/things/*-*"))) == 1


@hive
def test_real_months_give_their_sums_and_duckdbs_report(
    recordings, expected, hive_url, tlc, monkeypatch
):
    months = [date(2021, 1, 1), date(2023, 1, 1), date(2023, 2, 1)]
    names = [f"green_tripdata_{month:%Y-%m}.parquet" for month in months]
    for name in [*names, "taxi_zone_lookup.csv"]:
        shutil.copyfile(recordings / "taxi" / name, tlc / name)

    def reports():
        tasks = [TaxiReport(months[0], color="green"), TaxiReport(*months[1:], color="green")]
        built = build(*tasks).built
        return built, [task.output()["json"].read_json() for task in tasks]

    with monkeypatch.context() as patch:
        patch.setenv("ETL_DATA_DIR", "duck")
        _, duckdbs = reports()
    monkeypatch.setenv("ETL_WAREHOUSE", hive_url)
    assert reports()[1] == duckdbs
    assert reports() == ([], duckdbs)
    totals = "SELECT count(*) AS n, sum(total_amount) AS s FROM taxi_trips GROUP BY file_month"
    printed = command("etl", "sql", f"{totals} ORDER BY file_month", "--format", "csv")
    facts = [expected[f"taxi/{name}"] for name in names]
    assert printed.split()[1:] == [f"{f['rows']},{f['sum_total_amount']}" for f in facts]


@hive
def test_the_dashboard_and_verify_read_it(hive_url, tlc, monkeypatch):
    from etl.dashboard import reading
    from etl.taxi import page as taxi
    from tests.dashboard.viewing import opened, tiles

    monkeypatch.setenv("ETL_WAREHOUSE", hive_url)
    assert opened("taxi").code[0].value == "etl run taxi"
    build(TaxiReport(DECEMBER))
    monkeypatch.setattr(taxi, "READER", reading.Reader("taxi", taxi.page_figures.read))
    kept, _ = loaded("NOT (is_outside_month OR is_negative_fare OR ends_before_start)")
    assert tiles(opened("taxi"))["Trips"] == f"{kept:,}"
    command("etl", "verify")


@hive
@pytest.mark.timeout(900)
def test_a_reader_sees_the_old_month_or_the_new_through_ten_kills(hive_url, tlc, monkeypatch):
    monkeypatch.setenv("ETL_WAREHOUSE", hive_url)
    files = [write_trips(Path(f"{n}.parquet"), "yellow", DECEMBER, 5000 + n, n) for n in (0, 1)]
    totals = list(map(published, files))
    loading = ("luigi", "--module", "etl.taxi", "LoadTrips", "--month", "2020-12", "--source")
    build(LoadTrips(DECEMBER, source=str(files[0])))
    killer = Killer()
    with polling(loaded, pause=0.2) as seen:
        killer.undisturbed(*loading, files[1])
        for _ in killer.turns(10):
            killer.kill(*loading, files[1 - totals.index(loaded())])
    assert seen == set(totals)
    build(LoadTrips(DECEMBER, source=str(files[0])))
    assert loaded() == totals[0]


@hive
@pytest.mark.timeout(900)
def test_both_executors_of_a_cluster_run_the_reports_query(tlc, monkeypatch):
    month = write_trips(tlc / "yellow_tripdata_2020-12.parquet", "yellow", DECEMBER, 600_000)
    with Spark(workers=2) as cluster:
        monkeypatch.setenv("ETL_WAREHOUSE", cluster.new_database())
        build(TaxiReport(DECEMBER))
        assert loaded() == published(month)
        cluster.stop()
        [log] = (cluster.folder / "events").glob("app-*")
        events = [json.loads(line) for line in log.read_text().splitlines()]
    stages = {
        stage
        for event in events
        if event["Event"] == "SparkListenerJobStart"
        and "EXTRACT(HOUR" in event["Properties"].get("spark.job.description", "")
        and "taxi_trips" in event["Properties"]["spark.job.description"]
        for stage in event["Stage IDs"]
    }
    assert {
        event["Task Info"]["Executor ID"]
        for event in events
        if event["Event"] == "SparkListenerTaskEnd"
        and event["Stage ID"] in stages
        and event["Task Metrics"]["Input Metrics"]["Records Read"]
    } == {"0", "1"}
