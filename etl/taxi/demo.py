"""Invented trips in the layouts of TLC's files, and a local stand-in for TLC's host."""

import contextlib
import re
import threading
from collections.abc import Iterator
from datetime import date, datetime, timedelta
from email.utils import formatdate
from pathlib import Path

from etl import duck, file_digest
from etl.demo import Request, Response, serving
from etl.taxi import TaxiReport, tlc

ORDER = 2

# Each borough, by the number of its last zone. Low numbers are the busiest.
_BOROUGHS = {
    90: "Old Harbor",
    160: "Kingsmead",
    215: "Larkfield",
    250: "Northgate",
    263: "Gull Isle",
}
# The relative demand in each hour of the day.
_WEEKDAY = (3, 2, 1, 1, 1, 2, 5, 9, 12, 12, 11, 11, 12, 12, 14, 15, 15, 17, 18, 15, 11, 10, 8, 5)
_WEEKEND = (8, 6, 4, 2, 1, 1, 1, 2, 3, 5, 7, 9, 10, 11, 11, 11, 11, 11, 11, 10, 8, 7, 7, 7)
# The relative demand on each day, from Monday to Sunday.
_DEMAND = (2.4, 2.8, 3.0, 3.2, 3.4, 3.4, 2.6)
_DENIED = Response(b"<Error><Code>AccessDenied</Code></Error>", 403)


@contextlib.contextmanager
def serve(folder: Path) -> Iterator[dict[str, object]]:
    with serving(Host(folder), folder) as url:
        yield {"url": url, "start": "2020-10", "end": "2020-12"}


def results() -> str:
    text = TaxiReport().output()["text"].read_text()
    return text.partition("\nBy hour")[0]


class Host:
    """Serves the files in `folder`, and first invents any that TLC would have by now."""

    def __init__(self, folder: Path, trips: int = 20_000) -> None:
        self.folder = folder
        self._trips = trips
        self._inventing = threading.Lock()

    def __call__(self, request: Request) -> Response:
        with self._inventing:
            path = self._file(request.path)
        if path is None:
            return _DENIED
        etag = f'"{file_digest(path)[:32]}"'
        headers = {"ETag": etag, "Last-Modified": formatdate(path.stat().st_mtime, usegmt=True)}
        if request.headers["If-None-Match"] == etag:
            return Response(status=304, headers=headers)
        body = path.read_bytes()
        rest = re.fullmatch(r"bytes=(\d+)-", request.headers.get("Range", ""))
        if not rest or request.headers["If-Range"] != etag:
            return Response(body, headers=headers)
        start = int(rest[1])
        if start >= len(body):
            return Response(status=416)
        span = f"bytes {start}-{len(body) - 1}/{len(body)}"
        return Response(body[start:], 206, {**headers, "Content-Range": span})

    def _file(self, address: str) -> Path | None:
        path = self.folder / address.rpartition("/")[2]
        if address == "/misc/taxi_zone_lookup.csv":
            return path if path.exists() else write_zones(path)
        found = re.fullmatch(r"/trip-data/(yellow|green)_tripdata_(\d{4}-\d\d)\.parquet", address)
        if not found:
            return None
        if path.exists():
            return path
        color, month = found[1], date.fromisoformat(f"{found[2]}-01")
        if not tlc.FIRST_MONTH[color] <= month <= date.today() - timedelta(days=85):
            return None
        return write_trips(path, color, month, self._trips * (94 + month.month * 7 % 13) // 100)


def write_zones(path: Path) -> Path:
    lines = ['"LocationID","Borough","Zone","service_zone"']
    for zone in range(1, 264):
        borough = next(name for last, name in _BOROUGHS.items() if zone <= last)
        lines.append(f'{zone},"{borough}","{borough} {zone}","Boro Zone"')
    lines += ['264,"Unknown","N/A","N/A"', '265,"N/A","Out of town","N/A"', ""]
    path.write_text("\n".join(lines), newline="\r\n")
    return path


def write_trips(path: Path, color: str, month: date, count: int, edition: int = 0) -> Path:
    """A Parquet file with the names and types that TLC used in that month."""
    start = datetime(month.year, month.month, 1)
    values = {
        "count": count,
        "month": start,
        "demand": str(_hourly_demand(start)),
        "seed": f"{color} {month} {edition}",
    }
    query = duck.bound(Path(__file__).with_name("demo_trips.sql").read_text(), values)
    columns = ", ".join(f'{value} AS "{name}"' for name, value in _layout(color, month).items())
    codec = "gzip" if month < date(2023, 2, 1) else "zstd"
    draft = path.with_name(f".{path.name}.tmp")
    with duck.connect(shared=True) as db:
        db.execute(
            f"COPY (SELECT {columns} FROM (\n{query}\n)) TO {duck.literal(str(draft))} "
            f"(FORMAT parquet, COMPRESSION {codec})"
        )
    return draft.replace(path)


def _hourly_demand(start: datetime) -> list[int]:
    demand: list[int] = []
    while (moment := start + timedelta(hours=len(demand))).month == start.month:
        profile = _WEEKEND if moment.weekday() > 4 else _WEEKDAY
        weather = 0.9 + moment.toordinal() * 37 % 11 / 50
        demand.append(round(profile[moment.hour] * _DEMAND[moment.weekday()] * weather))
    return demand


def _layout(color: str, month: date) -> dict[str, str]:
    """TLC's name for each column, with the SQL for its value."""
    if month.year <= 2010:
        return _oldest_layout(month.year)
    is_new = month >= date(2023, 2, 1)
    key, count = ("INTEGER", "BIGINT") if is_new else ("BIGINT", "DOUBLE")
    meter = "tpep" if color == "yellow" else "lpep"
    money = "fare_amount extra mta_tax tip_amount tolls_amount improvement_surcharge total_amount"
    columns = {
        "VendorID": f"vendor_id::{key}",
        f"{meter}_pickup_datetime": "pickup_at",
        f"{meter}_dropoff_datetime": "dropoff_at",
        "passenger_count": f"passenger_count::{count}",
        "trip_distance": "distance_miles",
        "RatecodeID": f"rate_code::{count}",
        "store_and_fwd_flag": "store_and_forward",
        "PULocationID": f"pickup_location_id::{key}",
        "DOLocationID": f"dropoff_location_id::{key}",
        "payment_type": "payment_type::BIGINT",
        **{name: f"{name}::DOUBLE" for name in [*money.split(), "congestion_surcharge"]},
    }
    if color == "green":
        columns |= {"ehail_fee": "NULL::DOUBLE", "trip_type": f"1::{count}"}
    else:
        columns["Airport_fee" if is_new else "airport_fee"] = "0::DOUBLE"
    if month.year >= 2025:
        columns["cbd_congestion_fee"] = "0::DOUBLE"
    if month >= date(2026, 6, 1):
        columns["request_source"] = "if(pickup_location_id = 7, 'invented', NULL)"
    return columns


def _oldest_layout(year: int) -> dict[str, str]:
    """In 2009 and 2010, codes and times are text, and places are coordinates."""
    columns = [
        ("vendor_name", "vendor_id", "['CMT', 'VTS'][vendor_id::INTEGER]"),
        ("Trip_Pickup_DateTime", "pickup_datetime", "pickup_at::VARCHAR"),
        ("Trip_Dropoff_DateTime", "dropoff_datetime", "dropoff_at::VARCHAR"),
        ("Passenger_Count", "passenger_count", "passenger_count::BIGINT"),
        ("Trip_Distance", "trip_distance", "distance_miles"),
        ("Start_Lon", "pickup_longitude", "pickup_longitude"),
        ("Start_Lat", "pickup_latitude", "pickup_latitude"),
        ("Rate_Code", "rate_code", "NULL::DOUBLE" if year == 2009 else "rate_code::VARCHAR"),
        (
            "store_and_forward",
            "store_and_fwd_flag",
            "(store_and_forward = 'Y')::DOUBLE" if year == 2009 else "store_and_forward",
        ),
        ("End_Lon", "dropoff_longitude", "dropoff_longitude"),
        ("End_Lat", "dropoff_latitude", "dropoff_latitude"),
        (
            "Payment_Type",
            "payment_type",
            "['Credit', 'CASH', 'No Charge', 'Dispute'][payment_type]"
            if year == 2009
            else "['Cre', 'CAS', 'No ', 'Dis'][payment_type]",
        ),
        ("Fare_Amt", "fare_amount", "fare_amount::DOUBLE"),
        ("surcharge", "surcharge", "extra::DOUBLE"),
        ("mta_tax", "mta_tax", "mta_tax::DOUBLE"),
        ("Tip_Amt", "tip_amount", "tip_amount::DOUBLE"),
        ("Tolls_Amt", "tolls_amount", "tolls_amount::DOUBLE"),
        ("Total_Amt", "total_amount", "total_amount::DOUBLE"),
    ]
    return {old if year == 2009 else new: value for old, new, value in columns}
