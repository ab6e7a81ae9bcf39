"""Every layout of TLC's, and the files that users import."""

import json
import re
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from etl import duck
from etl.stage import quarantined_rows
from etl.taxi import FetchTrips, LoadTrips, LoadZones
from etl.taxi.demo import write_trips
from tests.support.running import attempt, build
from tests.taxi.support import DECEMBER, csv_file, loaded, published, rows, trip

JANUARY_2010 = date(2010, 1, 1)


def parquet_file(count, **columns):
    """A file of 2010 with these columns besides the necessary ones."""
    necessary = {
        "pickup_datetime": ["2010-01-05 10:00:00"] * count,
        "dropoff_datetime": ["2010-01-05 10:09:00"] * count,
        "fare_amount": [5.0] * count,
        "total_amount": [6.0] * count,
    }
    pyarrow.parquet.write_table(pyarrow.table(necessary | columns), "trips.parquet")
    return "trips.parquet"


def test_recorded_files_give_their_counts_and_sums_in_one_table(
    recordings, expected, warehouse_url
):
    files = {name: facts for name, facts in expected.items() if "_tripdata_" in name}
    assert len(files) == 11
    wanted = {}
    for name, facts in files.items():
        color, month = re.search(r"(yellow|green)_tripdata_(\d{4}-\d\d)", name).groups()
        month = date.fromisoformat(f"{month}-01")
        build(LoadTrips(month, color, source=str(recordings / name)))
        flags = facts["out_of_month"], facts["negative_fare"], facts["dropoff_before_pickup"]
        wanted[color, month] = (facts["rows"], Decimal(facts["sum_total_amount"]), *flags)
    found = rows("""
        SELECT color, file_month, count(*) AS n, sum(total_amount) AS amount,
            count(CASE WHEN is_outside_month THEN 1 END) AS outside,
            count(CASE WHEN is_negative_fare THEN 1 END) AS negative,
            count(CASE WHEN ends_before_start THEN 1 END) AS backwards
        FROM taxi_trips GROUP BY color, file_month""")
    assert {row[:2]: row[2:] for row in found} == wanted


def test_every_layout_sits_in_one_table(warehouse_url):
    layouts = ["2009-01", "2010-02", "2023-01", "2023-02", "2025-01", "2026-06"]
    for color, text in [("green", "2014-01"), *(("yellow", text) for text in layouts)]:
        month = date.fromisoformat(f"{text}-01")
        path = write_trips(Path("trips.parquet"), color, month, 400)
        build(LoadTrips(month, color, source=str(path)))
        total = "Total_Amt" if month.year == 2009 else "total_amount"
        assert loaded(f"file_month = DATE '{month}'") == published(path, total)
    assert rows("""
        SELECT count(vendor_id) AS a, count(payment_type) AS b, count(extra) AS c,
            count(pickup_longitude) AS d, count(pickup_location_id) AS e, count(airport_fee) AS f,
            count(cbd_congestion_fee) AS g, count(trip_type) AS h
        FROM taxi_trips""") == [(2800, 2800, 2800, 800, 2000, 1600, 800, 400)]


def test_codes_spelled_as_words_get_their_numbers_and_keep_their_words():
    source = parquet_file(
        5,
        vendor_id=["CMT", "VTS", "DDS", "2", None],
        payment_type=["Cre", "CASH", "No ", "NA ", "4"],
        rate_code=["1", "*", None, "210", "2.0"],
        store_and_fwd_flag=["0", "1", "N", "*", None],
        __index_level_0__=range(5),
    )
    build(LoadTrips(JANUARY_2010, source=source))
    assert rows(
        "SELECT vendor_id, vendor_text, payment_type, payment_text, rate_code, rate_text, "
        "store_and_forward FROM taxi_trips"
    ) == [
        (1, "CMT", 1, "Cre", 1, None, "N"),
        (2, "VTS", 2, "CASH", None, "*", "Y"),
        (None, "DDS", 3, "No ", None, None, "N"),
        (2, None, None, "NA ", 210, None, "*"),
        (None, None, 4, None, 2, None, None),
    ]
    assert not [name for name in LoadTrips().output().columns() if "index" in name]


def test_a_new_column_is_kept_whatever_type_it_has_in_each_month():
    for day, values in [("2010-01", pyarrow.nulls(1)), ("2010-02", [7]), ("2010-03", ["app"])]:
        source = parquet_file(
            1,
            pickup_datetime=[f"{day}-05 10:00:00"],
            HailKind=values,
            bridge_fee=[0.1],
            color=["x"],
        )
        build(LoadTrips(date.fromisoformat(f"{day}-01"), source=source))
    assert rows(
        "SELECT hail_kind, bridge_fee, source_color, color FROM taxi_trips ORDER BY file_month"
    ) == [(kind, Decimal("0.10"), "x", "yellow") for kind in (None, "7", "app")]


def test_a_renamed_column_does_not_replace_one_that_has_its_new_name():
    build(LoadTrips(JANUARY_2010, source=parquet_file(1, source_color=["a"], color=["b"])))
    assert rows("SELECT source_color, source_source_color FROM taxi_trips") == [("a", "b")]


def test_dirty_trips_are_flagged_and_only_untypable_ones_quarantined():
    source = csv_file(
        trip(pickup="2020-12-01 00:00:00"),
        trip(pickup="2020-12-31 23:59:59", dropoff="2021-01-01 00:10:00"),
        trip(fare=-3),
        trip(dropoff="2020-12-05 09:59:59"),
        trip(fare="", dropoff=""),
        trip(pickup="2021-01-01 00:00:00", dropoff="2021-01-01 00:00:00"),
        trip(pickup=""),
        trip(total="lots"),
    )
    [load] = [t for t in build(LoadTrips(source=source)).tasks if isinstance(t, LoadTrips)]
    assert [load.facts[f"rows_{n}"] for n in ("read", "loaded", "quarantined")] == [8, 7, 1]
    flags = rows("SELECT is_outside_month, is_negative_fare, ends_before_start FROM taxi_trips")
    assert ["".join(str(int(flag)) for flag in row) for row in flags] == [
        *("000", "000", "010", "001", "000", "100", "100")
    ]
    with duck.connect() as db:
        quarantined = db.execute(f"SELECT source_row, reason, original FROM ({quarantined_rows()})")
        [(row, reason, original)] = quarantined.fetchall()
    assert (row, json.loads(original)["total_amount"]) == (9, "lots")
    assert "total_amount" in reason


def test_a_spreadsheets_file_is_read_by_the_month_it_is_for():
    source = csv_file(
        "vendorid;TPEP Pickup Datetime;TPEP Dropoff Datetime;Fare Amount;Total Amount",
        "1;05/12/2020 10:00;05/12/2020 10:20;10,5;1.012,50",
        "1;06/12/20 10:00;06/12/20 10:20;1;2",
        "Total;;;11,5;1.014,50",
        header="Trips of December",
    )
    build(LoadTrips(source=source))
    assert rows("SELECT pickup_at, total_amount FROM taxi_trips") == [
        (datetime(2020, 12, 5, 10), Decimal("1012.50")),
        (datetime(2020, 12, 6, 10), Decimal("2.00")),
    ]


@pytest.mark.parametrize(
    ("lines", "header", "message"),
    [
        ([trip(pickup="2020-11-05 10:00:00")] * 2 + [trip()], None, "with --month 2020-11"),
        ([trip(pickup="2021-02-05 10:00:00"), trip()], None, "one file for each month"),
        ([trip(pickup="soon")], None, "no pickup time"),
        ([], None, "no trips"),
        ([trip(total="lots")] * 2 + [trip()], None, "2 of 3 rows are bad"),
        (
            [trip()],
            "VendorID,lpep_pickup_datetime,lpep_dropoff_datetime,x,fare_amount,total_amount",
            "with --color green",
        ),
        (["1,Queens"], "LocationID,Borough", "no column pickup_at"),
    ],
)
def test_a_wrong_import_never_becomes_the_current_edition(lines, header, message):
    build(LoadTrips(source=csv_file(trip())))
    wrong = csv_file(*lines, name="wrong.csv", **({"header": header} if header else {}))
    assert message in attempt(LoadTrips(source=wrong)).error
    assert len(FetchTrips(DECEMBER).output().editions()) == 1
    assert build(LoadTrips()).built == []
    assert loaded() == (1, Decimal("12.50"))


def test_a_yellow_file_is_not_loaded_as_green():
    assert "--color yellow" in attempt(LoadTrips(color="green", source=csv_file(trip()))).error


def test_an_amount_that_is_no_number_is_quarantined():
    build(LoadTrips(JANUARY_2010, source=parquet_file(3, total_amount=[1.0, float("nan"), 2.0])))
    assert loaded() == (2, Decimal("3.00"))


def test_a_zone_lookup_that_cannot_load_never_becomes_the_current_edition():
    header = "LocationID,Borough,Zone"
    build(LoadZones(source=csv_file("1,Queens,A", header=header)))
    wrong = csv_file("1,Queens,A", "1,Bronx,B", header=header, name="wrong.csv")
    assert "unique(location_id)" in attempt(LoadZones(source=wrong)).error
    assert build(LoadZones()).built == []


@pytest.mark.parametrize(
    ("zone", "unit"),
    [(None, None), ("America/New_York", "us"), ("America/New_York", "ns"), ("-05:00", "us")],
)
def test_times_with_a_zone_stay_on_the_wall_clock(zone, unit):
    written = "2010-01-31T22:30:00-05:00"
    times = [written]
    if zone:
        times = pyarrow.array([datetime.fromisoformat(written)], pyarrow.timestamp(unit, zone))
    source = parquet_file(1, pickup_datetime=times, dropoff_datetime=times)
    build(LoadTrips(JANUARY_2010, source=source))
    assert rows("SELECT pickup_at, dropoff_at, is_outside_month FROM taxi_trips") == [
        (datetime(2010, 1, 31, 22, 30), datetime(2010, 1, 31, 22, 30), False)
    ]


def test_a_file_saved_by_r_loses_no_trip_and_adds_no_column():
    build(LoadTrips(source=csv_file(trip())))
    columns = LoadTrips().output().columns()
    source = csv_file(
        "1,NA,2020-12-05 10:00:00,2020-12-05 10:09:00,NA,NA,10,12.5",
        "2,1,2020-12-06 10:00:00,2020-12-06 10:09:00,2,N,10,12.5",
        ",Total,,,2,,20,25",
        header='"",VendorID,pickup_at,dropoff_at,passenger_count,store_and_fwd_flag,'
        "fare_amount,total_amount",
    )
    build(LoadTrips(source=source))
    assert rows("SELECT vendor_id, passenger_count, store_and_forward FROM taxi_trips") == [
        (None, None, None),
        (1, 2, "N"),
    ]
    assert LoadTrips().output().columns() == columns


@pytest.mark.parametrize("vendor", ["#1", "#N/A", "'1"])
def test_a_commented_row_or_a_spoilt_code_is_no_vendor(vendor):
    build(LoadTrips(source=csv_file(trip(), vendor + trip()[1:])))
    assert rows("SELECT vendor_id FROM taxi_trips") == [(1,)]
    assert "vendor_text" not in LoadTrips().output().columns()


def test_a_zone_lookup_loses_its_padding_and_its_count():
    source = csv_file("1, Queens ,A ", "7,Queens,", "2,,", header="LocationID,Borough,Zone")
    build(LoadZones(source=source))
    found = rows("SELECT location_id, borough, zone FROM taxi_zones ORDER BY 1")
    assert found == [(1, "Queens", "A"), (7, "Queens", None)]


def test_a_zone_lookup_may_gain_and_lose_columns_but_not_all_its_zones():
    build(LoadZones(source=csv_file("1,Queens,A,big", header="LocationID,Borough,Zone,Size")))
    assert rows("SELECT zone, size FROM taxi_zones") == [("A", "big")]
    build(LoadZones(source=csv_file("1,Queens,B", header="LocationID,Borough,Zone")))
    assert (
        "row_count" in attempt(LoadZones(source=csv_file(header="LocationID,Borough,Zone"))).error
    )
    assert rows("SELECT zone FROM taxi_zones") == [("B",)]


def test_rows_that_do_not_fit_the_header_are_named():
    error = attempt(LoadTrips(source=csv_file(f"1,{trip()}"))).error
    assert "In row 2, the header has 6 fields and this row has 7." in error
