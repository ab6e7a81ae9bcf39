"""Looks into Parquet files, which need no parsing and are read in place."""

from pathlib import Path

from etl.core import duck, frames, parquet_pages
from etl.core.errors import EtlError


def scan(*paths: Path) -> str:
    """A FROM clause over files that have the same columns in the same order."""
    return duck.parquet(*paths, by_name=False)


def describe(db: duck.Connection, path: Path, file: str) -> tuple[dict[str, str], int]:
    """The columns' types and the number of rows."""
    import duckdb

    try:
        found = db.execute(f"DESCRIBE FROM {scan(path)}").fetchall()
        [(rows,)] = db.execute(f"SELECT count(*) FROM {scan(path)}").fetchall()
    except duckdb.Error as error:
        raise parquet_pages.damaged(file, error) from None
    return {name: kind for name, kind, *_ in found}, rows


def has_wide_decimals(db: duck.Connection, *paths: Path) -> bool:
    """Whether a decimal has over 38 digits, as BigQuery's do. DuckDB would read it as a DOUBLE."""
    wide = f"FROM parquet_schema({duck.files(*paths)}) WHERE precision > 38"
    return bool(db.execute(wide).fetchall())


def copy_with_wide_decimals_as_text(path: Path, file: str, to: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as given:
        fields = []
        for field in given.schema_arrow:
            is_wide = frames.has_wide_decimals(field.type)
            if is_wide and field.type.num_fields:
                raise EtlError(
                    f"In {file}, {field.name} nests decimals of more than 38 digits, which is the "
                    "limit. Export them as text or as a smaller decimal."
                )
            fields.append(field.with_type(pyarrow.string()) if is_wide else field)
        with pyarrow.parquet.ParquetWriter(to, schema := pyarrow.schema(fields)) as copy:
            for batch in given.iter_batches():
                copy.write_batch(batch.cast(schema))
