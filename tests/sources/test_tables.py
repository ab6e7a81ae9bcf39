import csv
import gzip
import io
import json
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etl import EtlError
from etl.sources import tables
from etl.sources.tables import text
from tests.sources.reading import originals, read, rows

CLEAN = "id,zone,note\n007,N/A,café\n2,NA,\n"
OBJECTS = [{"id": "007", "zone": "N/A", "note": "café"}, {"id": 2, "zone": "NA"}]
SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "bom": "\ufeff" + CLEAN,
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "sep line": "sep=;\r\n" + CLEAN.replace(",", ";"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": "id,zone,note\r\n007,N/A,café\n2,NA,\r",
    "no last line end": CLEAN.strip(),
    "title": "Zones\nExported on Monday\n\n" + CLEAN,
    "comments": "# by zone, day, and note\n#\n" + CLEAN,
    "padded title": "Zones,,\n,,\n" + CLEAN,
    "empty rows": "\nid,zone,note\n\n007,N/A,café\n,,\n  \n , ,\n2,NA,\n\n\n",
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "empty columns in the header": CLEAN.replace("\n", ",,\n", 1),
    "empty column in one row": CLEAN.replace("café", "café,"),
    "all quoted": '"id","zone","note"\n"007","N/A","café"\n"2","NA",""\n',
    "spaced header": CLEAN.replace("id,zone", " id , zone "),
    "spaces after separators": 'id, "zone", note\n007, "N/A", café\n\n2, NA, \n',
    "joined files": CLEAN.replace("2,NA", "id,zone,note\n2,NA"),
    "joined files with marks": CLEAN.replace("2,NA", '\ufeff"id","zone","note"\n2,NA'),
    "ctrl-z": CLEAN.strip() + "\x1a",
    "json array": json.dumps(OBJECTS),
    "json indented": json.dumps(OBJECTS, indent=2),
    "json lines": "\r\n\r\n".join(map(json.dumps, OBJECTS)),
    "json objects in a row": "\n".join(json.dumps(item, indent=2) for item in OBJECTS),
    "json gzip bom": gzip.compress(json.dumps(OBJECTS).encode("utf-8-sig")),
    "json keys in any case": json.dumps([OBJECTS[0], {"ID": 2, "Zone": "NA"}]),
}


@pytest.mark.parametrize("expect", [(), ("ID", "Zone")])
@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_same_text(way, expect):
    table = read(SAVED[way], expect)
    assert list(table.columns) == ["id", "zone", "note"]
    assert rows(table) == [("007", "N/A", "café"), ("2", "NA", None)]


def test_expected_names_find_the_header_under_a_title_as_wide_as_it():
    assert rows(read("Made by,Sales\nid,n\n1,2\n", ["id"]), "id, _row") == [("1", 3)]


def test_decimal_commas_are_not_separators():
    assert rows(read("a;b\n1,5;2,5\n3,5;4,5\n")) == [("1,5", "2,5"), ("3,5", "4,5")]
    assert rows(read("amount\n1,5\n2,5\n", ["amount"])) == [("1,5",), ("2,5",)]


PAD = ". To read the missing ones as NULL, state etl.Spelling(pad_short_rows=True)"


def test_rows_are_numbered_as_in_a_spreadsheet_and_misfits_keep_their_text():
    table = read('Title\na,b,c\n1,"x\ny",2\n\n3,4\n5,6,7,8\n9,9,9\nlast')
    assert rows(table, "a, _row, _fault") == [
        ("1", 3, None),
        (None, 5, "the header has 3 fields and this row has 2" + PAD),
        (None, 6, "the header has 3 fields and this row has 4"),
        ("9", 7, None),
        (None, 8, "the header has 3 fields and this row has 1" + PAD),
    ]
    assert originals(table) == {5: {"_text": "3,4"}, 6: {"_text": "5,6,7,8"}, 8: {"_text": "last"}}


def test_a_value_under_no_name_is_a_fault():
    table = read("a,b,,\n1,2,,\n3,Smith,Jo,\n")
    assert originals(table) == {3: {"_text": "3,Smith,Jo,"}}


def test_numbers_stay_right_across_blocks():
    lines = [f"{n},{'x' * 40}" if n % 9973 else str(n) for n in range(2, 150_000)]
    table = read("n,pad\n" + "\n".join(lines))
    wrong = "count(*) FILTER (n::INT <> _row), list(_row) FILTER (_fault IS NOT NULL), count(*)"
    assert duckdb.sql(f"SELECT {wrong} FROM ({table.traced})").fetchall() == [
        (0, list(range(9973, 150_000, 9973)), len(lines))
    ]


def test_bad_json_lines_keep_their_line_and_text():
    table = read('{"a": 1, "p": {"x": [1]}, "a/b~": true}\n\n{"a": \n[1]\n{"a": ""}\n')
    assert rows(table, 'a, p, "a/b~", _row') == [
        ("1", '{"x":[1]}', "true", 1),
        (None, None, None, 3),
        (None, None, None, 4),
        ("", None, None, 5),
    ]
    assert originals(table) == {3: {"_text": '{"a": '}, 4: {"_text": "[1]"}}


def test_any_member_name_will_do():
    table = read(json.dumps([{"": 1, "a.\"b'": 2, "$[0]": 3, "v": 4, "json": 5}, {"V": 6}]))
    assert list(table.columns) == ["column_1", "a.\"b'", "$[0]", "v", "json"]
    assert rows(table) == [("1", "2", "3", "4", "5"), (None, None, None, "6", None)]


def test_a_remark_above_json_lines_is_a_bad_line():
    assert originals(read('# export\n{"a": 1}\n')) == {1: {"_text": "# export"}}


def test_parquet_is_read_in_place(tmp_path):
    path = tmp_path / "k=v [1]" / "it's"
    path.parent.mkdir()
    duckdb.sql("SELECT 1.5::DOUBLE AS x, 7 AS _row, 9 AS file_row_number").write_parquet(str(path))
    table = tables.read(path, path.parent)
    assert table.columns == {"x": "DOUBLE", "_row_2": "INTEGER", "file_row_number": "INTEGER"}
    assert rows(table, "x, _row_2, _row") == [(1.5, 7, 1)]
    assert list(path.parent.iterdir()) == [path]


def test_several_files_are_matched_by_name(tmp_path):
    contents = {
        "1": "id,Full Name\n1,a\n",
        "2": "id,Full Name\n2,b\n",
        "3": "full_name,x,ID\nc,y,3",
    }
    (folder := tmp_path / "data").mkdir()
    for name, content in contents.items():
        (folder / name).write_text(content)
    table = tables.read([folder / name for name in contents], tmp_path)
    assert rows(table, 'id, "Full Name", x, _file') == [
        ("1", "a", None, "1"),
        ("2", "b", None, "2"),
        ("3", "c", "y", "3"),
    ]


def test_names_match_whatever_their_case_spacing_and_punctuation():
    table = read("Case ID,amount ($),amount (%)\n1,2,3\n")
    assert table.find("number", "case_id") == "Case ID"
    assert table.find("amount (%)") == "amount (%)"
    assert table.find("case") is None
    with pytest.raises(EtlError, match="could be the column amount"):
        table.find("amount")


@pytest.mark.parametrize("way", ["title", "gzip", "json lines"])
def test_header(way, tmp_path):
    content = SAVED[way]
    (tmp_path / "f").write_bytes(content.encode() if isinstance(content, str) else content)
    assert tables.header(tmp_path / "f") == ["id", "zone", "note"]


@pytest.mark.parametrize("content", ["a,b\n", "a", "[]"])
def test_no_rows(content):
    assert rows(read(content), "_row") == []


REFUSED = {
    "is empty": "\n\n",
    "not UTF-8 text, near .*caf": CLEAN.encode("cp1252"),
    "incomplete gzip": gzip.compress(CLEAN.encode())[:-12],
    "incomplete Parquet": b"PAR1\x15\x00\x15",
    "Excel workbook": b"PK\x03\x04....",
    "web page": "<!DOCTYPE html><p>Not found, sorry</p>",
    "not text": b"ab\x01\x02\x00\x00c,d\n",
    "no header": "1,2.5\n3,4\n",
    "two columns named 'A'": "a,A\n1,2\n",
    "Row 2 of .* quote": 'a,b\n1,"open\n2,3\n',
    "Row 3 of .* quote": 'a,b\n0,0\n1,"open\n2,"x"\n3,4\n',
    "Row 4 of .* quote": 'a,b\n0,0\n0,0\n"open,1\n2,3\n',
    "not valid JSON": '[{"a": 1}, {"a"',
    "more than 2,000 columns": ",".join(f"c{n}" for n in range(2001)),
    "has more than 2,000 columns": json.dumps([{f"c{n}": 1} for n in range(2500)]),
    "nested more than 64": '[{"a": ' + "[" * 100_000 + "]" * 100_000 + "}]",
    "more than 2 MiB": "a,b\n1," + "x" * (7 << 20),
    "row of more than 2 MiB": 'a,b\n1,"' + "x\n" * (4 << 20),
    "a row of more than 2 MiB": '{"a": 1}\n{"a": "' + "x" * (7 << 20) + '"}',
    "no header that ends": "x" * (3 << 20),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_cause(message):
    with pytest.raises(EtlError, match=message):
        read(REFUSED[message])


def test_a_decompression_bomb_is_refused(monkeypatch):
    monkeypatch.setattr(text, "EXPANSION_ALLOWANCE", 1 << 20)
    with pytest.raises(EtlError, match="unpacks to more than"):
        read(gzip.compress(b"a,b\n" + b"1,2\n" * (2 << 20)))


def test_brackets_in_text_are_not_nesting():
    assert rows(read(json.dumps([{"a": '\\"[' * 200}]))) == [('\\"[' * 200,)]


_cells = st.text("ab ,;\t|\"'\r\n\\é😀\0=", max_size=6)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.just("k"), _cells, _cells), max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_text_comes_back(written, separator, quoting):
    content = io.StringIO()
    csv.writer(content, delimiter=separator, quoting=quoting).writerows([("x", "y", "z"), *written])
    assert rows(read(content.getvalue())) == [tuple(c or None for c in row) for row in written]


@pytest.mark.parametrize("pattern", ["taxi/*tripdata*", "sfgov/*.*", "weather/*.csv"])
def test_recorded_files_have_the_rows_that_other_readers_find(recordings, pattern, tmp_path):
    paths = sorted(recordings.glob(pattern))
    assert paths
    for path in paths:
        table = tables.read(path, tmp_path)
        found = duckdb.sql(f"SELECT count(*) FROM ({table.good})").fetchall()
        assert found == duckdb.sql(f"SELECT count(*) FROM '{path}'").fetchall() == [(table.count,)]


@pytest.mark.parametrize(
    "content", ["id,kind,note\n1,x,y\n2,amount,id\n", "a,b,c\n1,x,y\n2,amount,z\n"]
)
def test_a_value_that_is_a_declared_name_does_not_become_the_header(content):
    assert rows(read(content, ["id", "amount"]), "#1") == [("1",), ("2",)]


def test_a_first_row_of_values_is_not_taken_for_names():
    with pytest.raises(EtlError, match="no header"):
        read("1,Ada,2024-01-05\n2,Grace,2024-01-06\n")
    assert rows(read("2024,Q1\nNorth,5\n")) == [("North", "5")]
    assert rows(read("region,2023,2024\n1,5,6\n")) == [("1", "5", "6")]


def test_members_that_differ_only_in_case_are_not_merged():
    with pytest.raises(EtlError, match=r"Row 2 .* 'e' and 'E'"):
        read('{"e": "trade"}\n{"e": "trade", "E": 17}\n')


def test_a_row_that_starts_with_a_hash_is_the_header_only_if_no_other_can_be():
    assert rows(read("# x,y\n1,a\n2,b\n")) == [("1", "a"), ("2", "b")]
    assert list(read("#,name\nx,Ann\n").columns) == ["#", "name"]
    with pytest.raises(EtlError, match=r"Row 1 .* may be a comment or the header"):
        read("# by name, city\nname,city\nAnn,Bern\n")
    assert rows(read("# by name, city\nname,city\nAnn,Bern\n", ["city"])) == [("Ann", "Bern")]


@pytest.mark.parametrize("footer", ["Total,,3", 'Grand total:,"1,200.50",$3\n\nSource: us,,\nNote'])
def test_a_row_of_totals_is_set_aside(footer):
    table = read(f"name,a,b\nx,1,1\ny,2,2\n{footer}\n")
    faults = rows(table, "_row, name, _fault")[:3]
    assert faults == [(2, "x", None), (3, "y", None), (4, None, "it is a row of totals")]
    assert originals(table)[4] == {"_text": footer.partition("\n")[0]}


@pytest.mark.parametrize(
    "body", ["x,1\nTotal,1\nx,2\nTotal,2", "Shell,1\nTotal,2\nBP,3", "BP,UK\nTotal,FR", "Total,1"]
)
def test_a_total_among_the_data_is_data(body):
    assert originals(read(f"name,value\n{body}\n")) == {}


@pytest.mark.parametrize(
    "footer", ["2,,", "2,,\nSource: us,,", "(2 rows),,", "Count,2,", "Total records: 2,,"]
)
def test_a_count_of_the_rows_is_set_aside(footer):
    table = read(f"id,a,b\n1,x,y\n2,x,\n{footer}\n")
    assert rows(table, "id, _fault")[:3] == [
        ("1", None),
        ("2", None),
        (None, "it is a count of the rows"),
    ]


@pytest.mark.parametrize(
    "content",
    [
        "id,a,b\n0,x,y\n1,x,y\n2,,",
        "id,a,b\n7,x,y\n8,x,y\n3,,",
        "id,a,b\n7,x,y\n8,x,y\n2,,\n9,x,y",
        "id,a\n7,x\n8,y\n2,",
        "size\n5 rows\n9 rows",
    ],
)
def test_a_number_that_is_no_count_is_data(content):
    assert originals(read(content)) == {}


def test_a_row_that_shares_values_with_the_header_is_data():
    assert rows(read("a,b\na,1\n,b\na,\n")) == [("a", "1"), (None, "b"), ("a", None)]
    assert rows(read("a\nb\na\n")) == [("b",), ("a",)]


def test_rows_that_a_spreadsheet_kept_in_one_cell_are_named():
    with pytest.raises(EtlError, match="Each row is one quoted field"):
        read('"id,zone"\n"1,A"\n', ["id"]).typed({"id": "BIGINT"})


def test_a_clean_csv_is_read_without_importing_pandas():
    Path("a.csv").write_text('id,100%_sure\n1,"a, b"\nid,100%_sure\nid,100 xsure\n')
    script = (
        "import sys, pathlib; from etl.sources import tables; "
        "print(tables.read('a.csv', pathlib.Path.cwd()).count, 'pandas' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "2 False\n"
