"""The same pipeline in dlt, run by the peer's Python: `api_dlt.py URL FILE.duckdb`."""

import sys

import dlt
from dlt.sources.rest_api import rest_api_source

url, database = sys.argv[1:]
endpoint = {
    "path": "orders",
    "data_selector": "data",
    "paginator": {"type": "json_link", "next_url_path": "next"},
    "incremental": {"start_param": "since", "cursor_path": "updated_at"},
}
orders = {"name": "orders", "primary_key": "id", "write_disposition": "merge", "endpoint": endpoint}
dlt.pipeline(
    "orders",
    pipelines_dir=f"{database}.pipeline",
    destination=dlt.destinations.duckdb(database),
    dataset_name="shop",
).run(rest_api_source({"client": {"base_url": url}, "resources": [orders]}))
