"""The same merge in dlt, run by the peer's Python: `sfgov_dlt.py CASES.json MYSQL_URL`."""

import sys
from pathlib import Path

import dlt
import orjson

path, url = sys.argv[1:]


@dlt.resource(
    primary_key="service_request_id",
    write_disposition="merge",
    columns={"updated_datetime": {"dedup_sort": "desc"}},
)
def cases():
    yield orjson.loads(Path(path).read_bytes())


dlt.pipeline(
    "cases",
    pipelines_dir=f"dlt-{url.rpartition('/')[2]}",
    destination=dlt.destinations.sqlalchemy(url.replace("mysql://", "mysql+pymysql://")),
    dataset_name=url.rpartition("/")[2],
).run(cases())
