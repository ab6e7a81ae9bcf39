"""Writes two small data folders of invented data, which every later release must open.

Run it when a stored format gets a new version, and keep the earlier archives:
python -m tests.whole.make_stored NUMBER
"""

import contextlib
import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
from email.message import Message
from pathlib import Path

import duckdb

import etl
from etl.core.registry import installed_pipelines
from etl.demo import session
from etl.demo.server import Request
from etl.taxi import demo as taxi
from etl.warehouse.duckdb.warehouse import STORAGE_VERSION
from tests.support.running import REPOSITORY, command

SMALL = {
    "ETL_DATA_DIR": "data",
    "ETL_TAXI__START": "2020-12",
    "ETL_WEATHER__CITIES": '["Bern"]',
    "ETL_WEATHER__HISTORY_START": "2025-01-01",
    "ETL_WEATHER__BIRTH_YEAR": "2025",
    "ETL_PIPELINES__MLB__CRON": "0 6 1 1 *",
}


def row_counts():
    warehouse = etl.Warehouse.of("")
    count = 'SELECT count(*) FROM "{}"'.format
    return {table: warehouse.query(count(table))[0][0].as_py() for table in warehouse.tables()}


def anonymise(data):
    """Journals and receipts name the host and the data folder, and logs may name any path."""

    def cleaned(text):
        return re.sub(r'"host": "[^"]*"', '"host": "localhost"', text).replace(str(data), "/data")

    for path in [*data.glob("history/**/*.*"), *data.glob("raw/*/_tables/*/*.json")]:
        if path.suffix in (".jsonl", ".json", ".log") and path.is_file():
            path.write_text(cleaned(path.read_text()).replace(sys.prefix, "/venv"))
    old = (data / "warehouse.duckdb").rename(data.with_name("old.duckdb"))
    with duckdb.connect(old) as db:
        for key, text in db.execute("SELECT id, receipt FROM _etl_loads").fetchall():
            db.execute("UPDATE _etl_loads SET receipt = ? WHERE id = ?", [cleaned(text), key])
        # A new file, since the old one keeps the earlier texts in its free blocks.
        db.execute(f"ATTACH '{data}/warehouse.duckdb' AS new (STORAGE_VERSION '{STORAGE_VERSION}')")
        db.execute("COPY FROM DATABASE old TO new")
    for beside in data.glob("warehouse.duckdb.*"):
        beside.unlink()


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def run_pipelines():
    with session.services([], Path("sources")):
        os.environ.update(SMALL)
        few_trips = taxi.Host(Path("sources/invented-sources/taxi"), trips=200)
        few_trips(Request("GET", "/trip-data/yellow_tripdata_2020-12.parquet", {}, Message()))
        command("etl", "schedule", "--once")
        command("etl", "run", *installed_pipelines())
        Path("data/made.json").write_text(json.dumps({"env": SMALL, "rows": row_counts()}))
    return ["data"]


def run_shop():
    """The example has a source of each kind, history, models and an export. Its code goes along."""
    shutil.copytree(
        REPOSITORY / "examples/shop", ".", ignore=lambda *_: ["data"], dirs_exist_ok=True
    )
    command("python", "demo.py")
    shutil.rmtree("data/invented")
    Path("data/made.json").write_text(json.dumps({"rows": row_counts()}))
    return ["data", "config", "shop.py", *sorted(map(str, Path().glob("*.sql")))]


if __name__ == "__main__":
    for kind, run in (("shop", run_shop), ("formats", run_pipelines)):
        archive = Path(__file__).absolute().with_name("stored") / f"{kind}-{sys.argv[1]}.tar.xz"
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            members = run()
            shutil.rmtree("data/state/locks")
            anonymise(Path("data").resolve())
            with tarfile.open(archive, "w:xz") as packed:
                for member in members:
                    packed.add(member, filter=anonymous)
