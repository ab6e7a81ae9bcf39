"""`python taxi_dlt.py URL FILE` loads a Parquet file with dlt, in the peer's own environment."""

import sys

import dlt
import pyarrow.parquet

url, path = sys.argv[1:]
if url.startswith("postgresql"):
    # dlt insists on a password. With ADBC installed, it copies Parquet in binary.
    destination = dlt.destinations.postgres(url.replace("@", ":unused@"))
else:
    destination = dlt.destinations.sqlalchemy(url.replace("mysql", "mysql+pymysql", 1))


@dlt.resource
def trips():
    # An imported file goes to the loader as it is, with no extract or normalize pass.
    columns = pyarrow.parquet.read_schema(path).empty_table()
    yield dlt.mark.with_file_import(path, "parquet", hints=columns)


# The file's own names must stay, since it is not rewritten.
dlt.config["schema.naming"] = "direct"
pipeline = dlt.pipeline("taxi", pipelines_dir="dlt", destination=destination, dataset_name="peer")
pipeline.run(trips(), loader_file_format="parquet")
