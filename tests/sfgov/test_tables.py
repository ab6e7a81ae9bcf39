"""Types, checks and the report."""

import csv
import json
import random
from datetime import datetime
from decimal import Decimal

from etl.sfgov import FetchDataset, LoadDataset, SfgovReport
from etl.sfgov.demo_portal import Dataset
from tests.sfgov.site import KEY, batches, cases, load, quarantine, refusal, rows
from tests.support.running import build


def shops(site, kinds, records):
    dataset = Dataset({name: (name.title(), kind) for name, kind in kinds.items()}, key="id")
    dataset.insert(records, site.tick())
    site.datasets["shop-0001"] = dataset
    site.set(shops__id="shop-0001")
    return dataset


def test_any_dataset_needs_only_its_id(site, warehouse_url):
    kinds = {"id": "text", "open": "checkbox", "big": "number", "site": "url", "at": "point"}
    kinds |= {"home": "location", "note": "text", "x" * 70: "text"}
    address = '{"address": "1 Gull Ln", "city": "Foghorn", "state": "CA", "zip": "00901"}'
    note = ' NULL, "so" \\N\r\n😀 '
    full = {
        "id": "007",
        "open": True,
        "big": "12345678901234567890123",
        "site": {"url": "https://shop.example", "description": "Shop"},
        "at": {"type": "Point", "coordinates": [-122.5, 37.75]},
        "home": {"latitude": "0", "longitude": "9.5", "human_address": address},
        "note": note,
    }
    nowhere = {"id": "7", "at": {"type": "Point", "coordinates": [0, 0]}, "note": ""}
    shops(site, kinds, [full, nowhere, {"id": "A", "note": "a\0b"}, {"id": "a"}])
    load("shops")
    found = {
        r.pop("id"): {k: v for k, v in r.items() if v is not None} for r in rows("sfgov_shops")
    }
    assert found == {
        "007": {
            "open": True,
            "big": Decimal("12345678901234567890123"),
            "site": "https://shop.example",
            "site_description": "Shop",
            "at_latitude": 37.75,
            "at_longitude": -122.5,
            "home_latitude": 0,
            "home_longitude": 9.5,
            "home_address": "1 Gull Ln",
            "home_city": "Foghorn",
            "home_state": "CA",
            "home_zip": "00901",
            "note": note,
        },
        "7": {"note": ""},
        "A": {"note": "a\ufffdb"},
        "a": {},
    }


def test_a_column_widens_and_a_changed_type_is_asked_about(site):
    dataset = shops(site, {"id": "number", "size": "number"}, [{"id": "1", "size": "2.000"}])
    load("shops")
    assert repr(rows("sfgov_shops")) == "[{'id': 1, 'size': 2}]"
    dataset.update(1, {"size": "2.5"}, site.tick())
    load("shops")
    assert rows("sfgov_shops") == [{"id": 1, "size": 2.5}]
    dataset.columns["size"] = ("Size", "text")
    dataset.update(1, {"size": "large"}, site.tick())
    assert "changed size of shops from number to text" in refusal("shops")
    site.set(shops__types={"size": "text"})
    load("shops")
    assert rows("sfgov_shops") == [{"id": 1, "size": "large"}]


def test_fractions_are_exact_and_coordinates_are_doubles(site, warehouse_url):
    kinds = {"id": "number", "fee": "money", "rate": "number", "lat": "number", "lon": "number"}
    first = {"id": "1", "fee": "12345678901234567.89", "rate": "7", "lat": "37.1", "lon": "-122.3"}
    dataset = shops(site, kinds, [first])
    load("shops")
    dataset.insert([{"id": "2", "fee": "0.10", "rate": "1.25E-9"}], site.tick())
    load("shops")
    assert sorted(tuple(row.values()) for row in rows("sfgov_shops")) == [
        (1, Decimal("12345678901234567.89"), 7, 37.1, -122.3),
        (2, Decimal("0.1"), Decimal("0.00000000125"), None, None),
    ]
    assert list(LoadDataset("shops").output().columns().values()) == [
        "BIGINT", "DECIMAL(38,2)", "DECIMAL(38,12)", "DOUBLE", "DOUBLE",
    ]  # fmt: skip


def test_random_numbers_keep_their_digits_or_are_quarantined(site):
    dice, names = random.Random(0), [f"n{places}" for places in (1, 3, 7, 17, 25, 30)]

    def number(places):
        digits = dice.randrange(-(10**38) + 1, 10**38) // 10 ** dice.choice([0, 20, 35])
        return dice.choice(["{:f}", "{:E}"]).format(Decimal(f"{digits}E-{places}"))

    records = [{"id": str(n)} | {name: number(int(name[1:])) for name in names} for n in range(40)]
    shops(site, dict.fromkeys(["id", *names], "number"), [*records, {"id": "40", "n1": "1E+300"}])
    load("shops")
    assert sorted(rows("sfgov_shops"), key=lambda row: row["id"]) == [
        {name: Decimal(text) for name, text in record.items()} for record in records
    ]
    assert [row["source_row"] for row in quarantine("shops")] == [41]


def test_fractions_in_batches_with_no_count_of_digits_are_exact(site):
    dataset = shops(site, {"id": "number", "fee": "money"}, [{"id": "1", "fee": "0.1234567"}])
    build(FetchDataset("shops"))
    manifest = batches("shops")[0].with_name("00000001.batch")
    stored = json.loads(manifest.read_text())
    del stored["cursor"]["shape"]["fields"]["fee"]["digits"]
    manifest.write_text(json.dumps(stored))
    load("shops")
    assert rows("sfgov_shops") == [{"id": 1, "fee": Decimal("0.1234567")}]
    dataset.insert([{"id": "2", "fee": "0.5"}], site.tick())
    load("shops")
    assert {row["fee"] for row in rows("sfgov_shops")} == {Decimal("0.1234567"), Decimal("0.5")}


def test_only_settings_that_shape_a_table_rebuild_it(site):
    site.add(1, 2)
    load()
    site.set(page_rows=7, cases__max_quarantined=0.5, cases__max_shrink=0.3, shops__id="abcd-1234")
    assert load().built == ["FetchDataset"]
    site.change(1, status_notes="Seen")
    assert [task.facts["rows_read"] for task in load().tasks if type(task) is LoadDataset] == [1]
    site.set(cases__checks=[{"not_null": "street"}])
    assert load().built == ["FetchDataset", "LoadDataset"]


def test_a_mostly_bad_extract_is_measured_against_the_rows_held(site):
    site.set(cases__max_quarantined=0.3)
    site.add(*range(1, 401))
    load()
    site.add(*range(401, 501), status_description="Maybe")
    load()
    assert (len(cases()), len(quarantine())) == (400, 100)


def test_the_report_follows_the_quarantine(site):
    site.set(contracts__enabled=False, cases__max_quarantined=0.9)
    site.add(1, street="A", address="A")
    site.add(2, street="B", address="B")
    site.add(3, street="C", address="C")
    # The table and the count of each check stay the same. Only the reasons change.
    for passing, failing in ("BC", "CB"):
        by_street = {"accepted": "street", "values": ["A", passing]}
        site.set(cases__checks=[by_street, {"accepted": "address", "values": ["A"]}])
        build(SfgovReport())
        assert f"street is '{failing}'" in SfgovReport().output()["text"].read_text()


def test_we_is_no_state(site):
    records = [{"id": str(n), "state": "WA" if n else "WE"} for n in range(5)]
    shops(site, {"id": "number", "state": "text"}, records)
    check = {"accepted": "state", "values": ["CA", "WA"]}
    site.set(shops__checks=[check | {"action": "fail"}])
    assert "state is 'WE'" in refusal("shops")
    site.set(shops__checks=[check])
    load("shops")
    assert sorted(row["id"] for row in rows("sfgov_shops")) == [1, 2, 3, 4]

    site.set(shops__checks=[{"accepted": "state", "values": ["Washington"]}])
    assert "5 of 5 rows are bad" in refusal("shops")
    assert len(rows("sfgov_shops")) == 4


def test_bad_rows_are_quarantined_and_the_counts_add_up(site):
    site.add(*range(1, 101))
    site.add(101, closed_date="2026-02-30T00:00:00.000")
    site.add(102, lat="north")
    site.add(103, **{KEY: None})
    load()
    site.change(1, status_description="Maybe")
    site.change(2, status_description="Perhaps")
    load()
    assert sorted(cases()) == list(range(1, 101))
    assert cases()[1]["status_description"] in ("Open", "Closed")
    assert [(row["source_row"], row["reason"].split(",")[0]) for row in quarantine()] == [
        (101, "closed_date is '2026-02-30T00:00:00.000'"),
        (102, "lat is 'north'"),
        (103, "service_request_id is NULL"),
        (1, "status_description is 'Maybe'"),
        (2, "status_description is 'Perhaps'"),
    ]
    build(SfgovReport())
    quality = SfgovReport().output()["json"].read_json()["quality"]["cases"]
    assert [quality[n] for n in ("rows", "rows_read", "rows_quarantined")] == [100, 105, 5]
    assert len(rows("sfgov_cases_raw")) == 105


def test_a_broken_release_is_refused_until_the_portal_mends_it(site):
    site.add(*range(1, 11), lat="north")
    assert "10 of 10 rows are bad" in refusal()
    assert not batches()
    for number in range(1, 11):
        site.change(number, lat="1", long="2", point={"latitude": "1", "longitude": "2"})
    load()
    assert cases() == site.expected()


def test_the_report_counts_cases_and_takes_medians(site, warehouse_url):
    site.set(since="2023-01-01")
    for number, (day, hours, category) in enumerate(
        [("2023-12-31", 1, "=Tree"), ("2023-12-31", 2, "=Tree"), ("2024-01-01", 9, "=Tree"),
         ("2024-01-01", None, "Noise")]
    ):  # fmt: skip
        site.add(
            number,
            requested_datetime=f"{day}T00:00:00.000",
            closed_date=hours and f"{day}T0{hours}:00:00.000",
            status_description="Closed" if hours else "Open",
            service_name=category,
            neighborhoods_sffind_boundaries="Ropewalk" if number else None,
        )
    build(SfgovReport())
    output = SfgovReport().output()
    report = output["json"].read_json()
    assert {by: [tuple(row.values()) for row in report[by]] for by in report if "by_" in by} == {
        "by_day": [("2023-12-31", 2, 2, 1.5), ("2024-01-01", 2, 1, 9)],
        "by_category": [("=Tree", 3, 3, 2), ("Noise", 1, 0, None)],
        "by_neighbourhood": [("Ropewalk", 3, 2, 5.5), (None, 1, 1, 1)],
    }
    assert "4 cases, 3 closed, opened from 2023-12-31 to 2024-01-01" in output["text"].read_text()
    with output["category"].open() as file:
        assert [row["category"] for row in csv.DictReader(file)] == ["'=Tree", "Noise"]
    assert cases()[0]["closed_date"] == datetime(2023, 12, 31, 1)


def test_a_dropped_raw_table_is_filled_again_and_the_typed_one_stands(site, outsider):
    site.add(1, 2)
    load()
    outsider("DROP TABLE sfgov_cases_raw")
    load()
    assert (cases(), len(rows("sfgov_cases_raw"))) == (site.expected(), 2)


def test_a_key_may_have_several_columns(site):
    records = [{"id": str(n % 5), "day": f"2024-01-0{n // 5 + 1}T00:00:00.000"} for n in range(10)]
    dataset = shops(site, {"id": "text", "day": "calendar_date", "n": "number"}, records)
    site.set(shops__key=["id", "day"], compare_hours=0)
    load("shops")
    del dataset.rows[1]
    dataset.update(6, {"n": "1"}, site.tick())
    load("shops")
    table = rows("sfgov_shops")
    assert len(table) == 9
    assert [(row["day"].day, row["n"]) for row in table if row["id"] == "0"] == [(2, 1)]


def test_a_field_may_be_named_like_a_column_of_the_machinery(site):
    names = ["file_index", "filename", "c0", "hash", "deleted", "value", "reason", "rowid"]
    record = {"id": "a", **dict.fromkeys(names, "1")}
    shops(site, dict.fromkeys(record, "text"), [record])
    site.set(shops__key="id")
    load("shops")
    assert rows("sfgov_shops") == [record]
    assert [row["_batch"] for row in rows("sfgov_shops_raw")] == [1]
