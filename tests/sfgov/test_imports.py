import csv
import json
import shutil
from collections import Counter
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import duckdb
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etl.demo.server import Response
from etl.sfgov import SfgovReport, pandas_csv
from etl.sfgov.demo_portal import Dataset
from tests.sfgov.site import KEY, batches, cases, load, quarantine, refusal, rows
from tests.support.running import build

pytestmark = pytest.mark.slow

EXPORT = """\
CaseID,Opened,Updated,Status,Category,Latitude,Longitude,Point,Media URL
1,01/02/2020 12:05:00 AM,01/03/2020 01:00:00 PM,Open,Café,37.5,-122.5,POINT (-122.5 37.5),http://a.example
2,01/02/2020 12:05:00 PM,01/03/2020 01:00:00 PM,Open,Noise,0,0,"(0.0, 0.0)",
"""


def file(content, name="import"):
    text = content if isinstance(content, str) else json.dumps(content)
    Path(name).write_text(text, encoding="utf-8")
    return name


def test_the_recordings_give_their_counts_and_load_once(site, warehouse_url, recordings, expected):
    api, export = "sfgov/vw6y-z8j6_2021-07.json", "sfgov/311_portal_export_2018-2019.csv"
    load(source=recordings / api)
    table, facts = cases(), expected[api]
    assert len(table) == facts["distinct_ids"]
    assert Counter(row["status_description"] for row in table.values()) == facts["by_status"]
    assert sum("lat" not in row for row in table.values()) == facts["rows_with_zero_lat"]
    raw = rows("sfgov_cases_raw")
    for field, count in facts["rows_with_key"].items():
        assert sum(row[field] is not None for row in raw) == count
    for row in json.loads((recordings / api).read_text()):
        for field in ("status_notes", "service_details", "address"):
            assert table[int(row[KEY])].get(field) == row.get(field)

    load(source=recordings / export)
    table = cases()
    assert len(table) == facts["distinct_ids"] + expected[export]["distinct_CaseID"]
    with (recordings / export).open(newline="") as lines:
        for row in csv.DictReader(lines):
            loaded = table[int(row["CaseID"])]
            opened = datetime.strptime(row["Opened"], "%m/%d/%Y %I:%M:%S %p")
            assert loaded["requested_datetime"] == opened
            assert loaded["status_description"] == row["Status"]
            assert loaded.get("status_notes", "") == row["Status Notes"]

    for again in (api, export):
        assert load(source=recordings / again).built == ["FetchDataset"]
    assert (cases(), len(rows("sfgov_cases_raw")), site.requests) == (table, len(table), [])


def test_the_recorded_new_york_dataset(site, warehouse_url, recordings, expected):
    folder, facts = recordings / "sfgov/recorded_nyc", expected["sfgov/recorded_nyc/page1.json"]
    recorded = json.loads((folder / "page1.json.headers").read_text())["headers"]
    headers = {name: value for name, value in recorded.items() if name.startswith("X-")}
    # The recording did not ask for row ids.
    page = [
        {":id": f"row-{r['countid']}", **r} for r in json.loads((folder / "page1.json").read_text())
    ]

    def replay(request):
        if request.path.startswith("/api/views"):
            return Response((folder / "metadata.json").read_bytes())
        return Response.json([] if "$where" in request.query else page, **headers)

    site.meddle = replay
    site.set(bikes__id="uczf-rk3c", offline__id="uczf-rk3c")
    load("bikes")
    table = sorted(rows("sfgov_bikes"), key=lambda row: row["countid"])
    assert (len(table), sum(row["counts"] for row in table)) == (facts["rows"], facts["sum_counts"])
    assert load("bikes").built == ["FetchDataset"]
    for dataset, source in [("bikes", "page1.csv"), ("offline", "page1.json")]:
        load(dataset, folder / source)
        assert sorted(rows(f"sfgov_{dataset}"), key=lambda row: row["countid"]) == table


def test_an_export_reads_alike_however_it_was_saved(site):
    load(source=file(EXPORT))
    table = cases()
    assert table[1] == {
        KEY: 1,
        "requested_datetime": datetime(2020, 1, 2, 0, 5),
        "updated_datetime": datetime(2020, 1, 3, 13),
        "status_description": "Open",
        "service_name": "Café",
        "lat": 37.5,
        "long": -122.5,
        "point_latitude": 37.5,
        "point_longitude": -122.5,
        "media_url": "http://a.example",
    }
    assert not table[2].keys() & {"lat", "long", "point_latitude", "point_longitude"}

    header, first, second = csv.reader(EXPORT.splitlines())
    first[3], first[5], first[6] = " open ", "37,5", "-122,5"
    lines = [
        "\ufeff311 cases",
        "",
        *(";".join(r) for r in ([*map(str.upper, header)], first, second)),
    ]
    load(source=file("\r\n".join(lines)))
    assert (cases(), len(batches())) == (table, 2)


def through_pandas(source, **options):
    pandas.read_json(source).to_csv("pandas.csv", **options)
    return "pandas.csv"


@pytest.mark.parametrize("index", [True, False])
def test_an_extract_that_went_through_pandas_gives_the_same_table(site, index):
    site.add(*range(1, 20))
    address = json.dumps({"address": "1 O'Farrell St", "city": "Foghorn", "state": "", "zip": ""})
    point = {"latitude": "1.5", "longitude": "2", "human_address": address, "needs_recoding": False}
    site.add(20, point=point, status_notes="{'note': 'as typed'}")
    extract = file([{k: v for k, v in r.items() if k[0] != ":"} for r in site.cases.rows.values()])
    load(source=through_pandas(extract, index=index))
    table = rows("sfgov_cases")
    assert cases()[20]["point_address"] == "1 O'Farrell St"
    shutil.rmtree("data")
    load(source=extract)
    assert sorted(map(str, table)) == sorted(map(str, rows("sfgov_cases")))


def test_the_recorded_extract_survives_pandas(site, recordings):
    load(source=recordings / "sfgov/vw6y-z8j6_2021-07.json")
    table = cases()
    shutil.rmtree("data")
    load(source=through_pandas(recordings / "sfgov/vw6y-z8j6_2021-07.json"))
    assert (cases(), quarantine()) == (table, [])


@settings(max_examples=25)
@given(st.lists(st.text() | st.text("'\"\\xU0 \n\xa0\U000e0001"), min_size=5))
def test_any_text_in_pythons_notation_becomes_json(texts):
    value = {"url": texts, "more": [None, True, False, -1.5e-7, {"True": "None"}]}
    query = f"SELECT {pandas_csv.as_json('v')} FROM (SELECT $1 AS v)"
    assert json.loads(duckdb.execute(query, [repr(value)]).fetchall()[0][0]) == value


def test_money_in_an_export_is_exact(site):
    site.datasets["abcd-1234"] = Dataset({"id": ("Id", "text"), "fee": ("Fee", "money")}, key="id")
    site.set(shops__id="abcd-1234", shops__spelling={"encoding": "cp1252"})
    load("shops")
    Path("fees.csv").write_text('Id,Fee\né,"$1,234.10"\nb,($0.07)\n', encoding="cp1252")
    load("shops", "fees.csv")
    fees = {row["id"]: row["fee"] for row in rows("sfgov_shops")}
    assert fees == {"é": Decimal("1234.10"), "b": Decimal("-0.07")}


def test_a_later_import_with_no_update_times_keeps_the_other_columns(site, warehouse_url):
    site.set(shops__id="abcd-1234", shops__key="id")
    for text in ("id,a,b\n1,x,y\n2,x,y\n", "id,a\n1,p\n", "id,a\n2,q\n3,r\n"):
        load("shops", file(text))
    table = sorted(tuple(row.values()) for row in rows("sfgov_shops"))
    assert table == [(1, "p", "y"), (2, "q", "y"), (3, "r", None)]


def test_the_newest_version_wins_and_a_missing_column_blanks_nothing(site):
    load(source=file(EXPORT))
    load(
        source=file([{KEY: "1", "updated_datetime": "2021-01-01T00:00:00", "status_notes": "New"}])
    )
    load(
        source=file(
            "CaseID,Updated,Category,Street\n1,2020-06-01,Trees,Gull Ln\n2,2019-01-01,Old,\n"
        )
    )
    table = cases()
    assert table[2]["service_name"] == "Noise"
    assert [table[1][c] for c in ("updated_datetime", "status_notes", "service_name", "lat")] == [
        datetime(2021, 1, 1), "New", "Trees", 37.5,
    ]  # fmt: skip


def test_an_import_stays_beside_later_extracts(site):
    site.add(*range(10, 20))
    load(source=file(EXPORT))
    assert not site.requests
    load()
    assert sorted(cases()) == [1, 2, *range(10, 20)]


def test_a_key_spelled_otherwise_is_not_taken_for_deleted(site):
    site.set(since="2020-01-01", compare_hours=0)
    site.add(*range(1, 10))
    load()
    load(source=file("CaseID,Opened\n07.0,1 March 2020\n99,2 March 2020\n"))
    load()
    assert sorted(cases()) == list(range(1, 10))


@pytest.mark.parametrize("loses_the_ledger", [False, True])
def test_an_import_with_no_dates_leaves_its_keys_in_the_window(site, loses_the_ledger):
    site.set(compare_hours=0)
    site.add(*range(1, 10))
    load()
    load(source=file("CaseID,Street\n7,Gull Ln\n"))
    if loses_the_ledger:
        shutil.rmtree("data/state/ledgers")
    site.remove(7)
    load()
    assert sorted(cases()) == site.numbers()


def test_an_import_with_no_key_stands_until_a_fetch_is_forced(site, monkeypatch):
    site.contracts.insert([{"docusignid": "portal"}], site.tick())
    load("contracts", file("docusignid\nfile\n"))
    load("contracts")
    assert rows("sfgov_contracts") == [{"docusignid": "file"}]
    monkeypatch.setenv("ETL_FORCE", "FetchDataset")
    load("contracts")
    assert [row["docusignid"] for row in rows("sfgov_contracts")] == ["portal"]
    monkeypatch.delenv("ETL_FORCE")
    assert "does not look like contracts" in refusal("contracts", file(EXPORT))


def test_a_ragged_row_is_quarantined_with_its_place(site):
    load(source=file(EXPORT + "3,too,short\n"))
    assert [(row["source_row"], "too,short" in row["original"]) for row in quarantine()] == [
        (4, True)
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("[]", "has no rows"),
        ('[{"service_request_id": "1"}, {"serv', "not valid JSON"),
        ("Opened,Status\n2020-01-01,Open\n", "no column service_request_id (or CaseID)"),
        ("CaseID,Opened\n1,soon\n2,later\n", "2 of 2 rows are bad"),
        ("CaseID,Opened\n1,01/02/2020\n", "whether the day or the month comes first"),
    ],
)
def test_a_refused_file_leaves_no_trace(site, content, message):
    assert message in refusal(source=file(content))
    assert not batches()


def test_a_refused_file_does_not_block_later_runs(site):
    site.add(1)
    assert "There is no file" in refusal(source="absent.csv")
    refusal(source=file("CaseID,Opened,Extra\n1,soon,x\n2,later,y\n"))
    load()
    assert cases() == site.expected()


def test_a_comparison_restores_the_rows_that_an_old_file_overwrote(site):
    shops = Dataset({"id": ("Id", "text"), "owner": ("Owner", "text")}, key="id")
    site.datasets["abcd-1234"] = shops
    site.set(shops__id="abcd-1234", compare_hours=0)
    shops.insert([{"id": "a", "owner": "present"}], site.tick())
    load("shops")
    load("shops", file("id,owner\na,former\n"))
    load("shops")
    assert rows("sfgov_shops") == [{"id": "a", "owner": "present"}]
    site.rows_served = 0
    assert (load("shops").built, site.rows_served) == (["FetchDataset"], 0)


def test_the_report_takes_a_file_and_then_asks_no_portal(site):
    def reported(**options):
        build(SfgovReport(**options))
        report = SfgovReport().output()["json"].read_json()
        return report["cases"], sorted(report["quality"])

    site.add(3)
    assert (reported(source=file(EXPORT)), site.requests) == ((2, ["cases"]), [])
    assert reported() == (3, ["cases", "contracts"])


def test_the_report_counts_a_file_that_has_no_category_or_neighbourhood(warehouse_url):
    build(SfgovReport(source=str(file("CaseID,Opened,Status\n1,2024-01-02 10:00:00,Open\n"))))
    report = SfgovReport().output()["json"].read_json()
    counts = {"cases": 1, "closed": 0, "median_hours_to_close": None}
    assert report["by_day"] == [{"day": "2024-01-02", **counts}]
    assert report["by_category"] == [{"category": None, **counts}]
    assert report["by_neighbourhood"] == [{"neighbourhood": None, **counts}]


@pytest.mark.parametrize("kind", ["text", "number"])
def test_keys_that_a_spreadsheet_rounded_are_not_merged(site, kind):
    site.set(shops__id="abcd-1234", shops__key="id", shops__types={"id": kind})
    rounded = file("id,owner\n7,a\n1.01001E+11,b\n1.01001E+11,c\n")
    assert "id is 1.01001E+11 in row 3: a spreadsheet" in refusal("shops", rounded)
    assert not batches("shops")


def test_a_field_with_a_reserved_name_is_refused_from_the_portal_and_renamed_in_a_file(site):
    site.datasets["abcd-1234"] = Dataset({"id": ("Id", "text"), "_n": ("# N", "text")})
    site.set(shops__id="abcd-1234", shops__key="id")
    assert "has a field named _n," in refusal("shops")
    load("shops", file("id,_n,_version,_row\na,x,y,z\na,first,second,third\n"))
    assert [sorted(row.values()) for row in rows("sfgov_shops")] == [
        ["a", "first", "second", "third"]
    ]


def test_a_count_below_the_rows_is_no_case(site):
    load(source=file(EXPORT.replace("\n2,", "\n7,") + "2,,,,,,,,\n"))
    assert sorted(cases()) == [1, 7]
