"""The same copy in dlt, run by the peer's Python: `database_dlt.py SOURCE_URL BACKEND FOLDER`."""

import sys
from pathlib import Path

import dlt
from dlt.sources.sql_database import sql_table

url, backend, folder = sys.argv[1:]
Path(folder).mkdir()

url = url.replace("mysql://", "mysql+pymysql://").replace("postgresql://", "postgresql+psycopg2://")
dlt.pipeline(
    "orders",
    pipelines_dir=folder,
    destination=dlt.destinations.duckdb(f"{folder}/warehouse.duckdb"),
    dataset_name="shop",
).run(sql_table(url, "orders", backend=backend), write_disposition="replace")
