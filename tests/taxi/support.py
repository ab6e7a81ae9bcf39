from datetime import date
from decimal import Decimal
from pathlib import Path

import pyarrow.parquet

import etl

OCTOBER, NOVEMBER, DECEMBER = (date(2020, month, 1) for month in (10, 11, 12))

_HEADER = (
    "VendorID,tpep_pickup_datetime,tpep_dropoff_datetime,PULocationID,fare_amount,total_amount"
)


def rows(sql):
    return [tuple(row.values()) for row in etl.Warehouse.of("taxi").query(sql).to_pylist()]


def loaded(where="1 = 1"):
    [totals] = rows(f"SELECT count(*) AS n, sum(total_amount) AS s FROM taxi_trips WHERE {where}")
    return totals


def published(path, column="total_amount"):
    """A Parquet file's count and sum, worked out without DuckDB."""
    amounts = pyarrow.parquet.read_table(path, columns=[column])[column].to_pylist()
    return len(amounts), sum(Decimal(f"{amount:.2f}") for amount in amounts)


def csv_file(*lines, header=_HEADER, name="trips.csv"):
    Path(name).write_text("\n".join([header, *lines, ""]))
    return name


def trip(pickup="2020-12-05 10:00:00", dropoff="2020-12-31 23:00:00", zone=1, fare=10, total=12.5):
    return f"1,{pickup},{dropoff},{zone},{fare},{total}"
