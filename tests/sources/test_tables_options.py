"""Files that need an option of `Spelling`, or that once were misread. All are invented."""

import csv
import io
import json
from decimal import Decimal

import duckdb
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etl import Column, EtlError, Spelling
from etl.sources import tables
from etl.sources.tables import json_documents
from tests.sources.reading import originals, read, rows

# A file, the option that its refusal names, and its names and rows with that option.
OPTIONS = {
    "encoding": (
        "name;city\nZoë;Köln €\n".encode("cp1252"),
        {"encoding": "cp1252"},
        [("name", "city"), ("Zoë", "Köln €")],
    ),
    "encoding of JSON": (
        '{"name": "Zoë"}'.encode("latin-1"),
        {"encoding": "latin-1"},
        [("name",), ("Zoë",)],
    ),
    "backslashes": (
        '"id","note"\n"1","say hi\\""\n"2","C:\\temp\\\\"\n3,\\N\n4,a\\,b\n',
        {"quotes": "backslash"},
        [("id", "note"), ("1", 'say hi"'), ("2", "C:\\temp\\"), ("3", "\\N"), ("4", "a,b")],
    ),
    "no quoting": (
        'id\ttitle\n1\t"Heroes\n2\t"Low" life\n',
        {"quotes": "none"},
        [("id", "title"), ("1", '"Heroes'), ("2", '"Low" life')],
    ),
    "names for no header": (
        "# by hand\n1;Ann\n2;Bo\n",
        {"header": ["id", "name"]},
        [("id", "name"), ("1", "Ann"), ("2", "Bo")],
    ),
    "no header": (
        "1,Ann\n2,Bo\n",
        {"header": False},
        [("column_1", "column_2"), ("1", "Ann"), ("2", "Bo")],
    ),
    "a header of numbers": ("2023,2024\n5,6\n", {"header": True}, [("2023", "2024"), ("5", "6")]),
    "a comment like a header": (
        "# region, last year, this year\nregion,2023,2024\nNorth,5,6\n",
        {"header": True},
        [("region", "2023", "2024"), ("North", "5", "6")],
    ),
    "repeated names": (
        "a,A,a_2\n1,2,3\na,A,a_2\n",
        {"number_repeated_names": True},
        [("a", "A_3", "a_2"), ("1", "2", "3")],
    ),
    "repeated members": (
        '{"e": "trade", "E": 17}\n{"E": 18}\n',
        {"number_repeated_names": True},
        [("e", "E_2"), ("trade", "17"), (None, "18")],
    ),
    "a wrapped list": (
        '{"type": "shapes", "features": [{"id": 1}, {"id": 2.50}, {"id": "a,\\"\\n"}]}',
        {"records": "features"},
        [("id",), ("1",), ("2.50",), ('a,"\n',)],
    ),
    "a list further in": (
        json.dumps({"errors": [], "the data": {"items": [{"id": 1}]}}, indent=2),
        {"records": "the data.items"},
        [("id",), ("1",)],
    ),
    "a list after its page": ('[{"page": 1}, [{"id": 1}]]', {"records": "1"}, [("id",), ("1",)]),
    "a list in a list of one": (
        '[{"data": [{"id": 1}, {"id": 2}]}]',
        {"records": "0.data"},
        [("id",), ("1",), ("2",)],
    ),
    "an empty list": ('{"data": []}', {"records": "data"}, [()]),
    "a long document": (
        json.dumps({"data": [{"id": "x" * 10**6}] * 7}),
        {"records": "data"},
        [("id",), *[("x" * 10**6,)] * 7],
    ),
    "one row with a list": (
        '{"id": 1, "items": [{"n": 2}]}',
        {"records": ""},
        [("id", "items"), ("1", '[{"n":2}]')],
    ),
}


@pytest.mark.parametrize("case", OPTIONS)
def test_a_refusal_names_the_option_that_reads_the_file(case):
    content, option, (names, *expected) = OPTIONS[case]
    with pytest.raises(EtlError, match=f"{next(iter(option))}="):
        read(content)
    table = read(content, **option)
    assert tuple(table.columns) == names
    assert (rows(table) if names else [()] * table.count) == expected


def test_a_misplaced_quote_is_a_fault_of_its_row():
    lines = ['1,"a \\"wide\\" gap"', '2,"two\nlines" ', '3,"Big" Al', '4,5" nail', '5,"a\\",b"']
    table = read("id,note\n" + "\n".join(lines))
    assert originals(table) == {n + 2: {"_text": lines[n]} for n in (0, 2, 4)}
    found = rows(table, "note, _fault")
    assert (found[1], found[3]) == (("two\nlines ", None), ('5" nail', None))
    assert 'quotes="backslash"' in found[0][1]


def test_quotes_are_followed_from_one_chunk_to_the_next():
    lines = ['1,"' + "x\n" * 300_000 + '"'] * 6 + ['2,"a"b']
    assert list(originals(read("id,note\n" + "\n".join(lines)))) == [8]


@settings(max_examples=40)
@given(st.lists(st.text('a,"\\\n', min_size=1, max_size=5).filter(str.strip), max_size=4))
def test_any_text_comes_back_from_backslashes(notes):
    content = io.StringIO()
    writer = csv.writer(content, doublequote=False, escapechar="\\", quoting=csv.QUOTE_ALL)
    writer.writerows([("k", "note"), *(("x", note) for note in notes)])
    assert rows(read(content.getvalue(), quotes="backslash")) == [("x", note) for note in notes]


@pytest.mark.parametrize("expect", [(), ["sku"]])
@pytest.mark.parametrize("content", ["sku;\nA;\nB;\n", "sku,\nA,\nB\n", "sku\nA|\nB|\n"])
def test_a_single_column_loses_its_trailing_separator(content, expect):
    table = read(content, expect)
    assert (list(table.columns), rows(table)) == (["sku"], [("A",), ("B",)])


def test_a_value_beside_a_single_column_is_a_fault():
    table = read("sku,\nA,\nB,old\n", ["sku"])
    assert (rows(table)[0], originals(table)) == (("A",), {3: {"_text": "B,old"}})


def test_short_rows_are_padded_if_that_is_stated():
    content = "day,n,code,note\nMon,1\nTue,2,R\nWed,3\nday,n,code,note\nThu\nFri,5,S,x,y\n"
    assert "pad_short_rows=True" in rows(read(content), "_fault")[0][0]
    table = read(content, pad_short_rows=True)
    assert rows(table, "day, n, code, _row")[:4] == [
        ("Mon", "1", None, 2),
        ("Tue", "2", "R", 3),
        ("Wed", "3", None, 4),
        ("Thu", None, None, 6),
    ]
    assert list(originals(table)) == [7]


def test_a_file_with_no_header_may_need_its_separator_stated():
    names = ["name", "amount"]
    with pytest.raises(EtlError, match="separator="):
        read("Ann;12,50\n", header=names)
    assert rows(read("Ann;12,50\n", header=names, separator=";")) == [("Ann", "12,50")]
    assert rows(read("Ann;1,5;2,5;x\n", header=[*names, "a", "b"]), "amount") == [("1,5",)]
    with pytest.raises(EtlError, match="separator="):
        read("Ann;12,50;\n", header=names)
    assert rows(read("12,50\n", header=["amount"])) == [("12,50",)]


def test_a_file_with_no_header_loses_no_row():
    assert rows(read("#f00,red\n#0f0,\n", header=["code", "name"]), "code, _row") == [
        ("#f00", 1),
        ("#0f0", 2),
    ]
    assert rows(read("", header=["code"])) == []
    with pytest.raises(EtlError, match=r"header=\[\.\.\.\]"):
        read("1,2\n", header=False).typed({"id": "BIGINT"})


@pytest.mark.parametrize(
    "content",
    [
        "# made by Ann, in May\nname;city\nAnn;Bern\n",
        "# made by Ann, in May, for Bo\nname,city\nAnn,Bern\n",
        "# a, b\n# c, d, e\nname\tcity\nAnn\tBern\n",
    ],
)
def test_a_comment_of_another_shape_is_not_the_header(content):
    assert rows(read(content), "name, city") == [("Ann", "Bern")]


def test_an_option_that_comes_after_the_reading_is_refused():
    with pytest.raises(EtlError, match=r"Give the spelling to tables\.read"):
        read("a\n1\n").typed({}, Spelling(pad_short_rows=True))
    with pytest.raises(ValueError, match="encoding that Python knows"):
        Spelling(encoding="hex")


# JSON


def test_numbers_are_typed_from_their_text():
    row = (
        '{"a": 98765432109876543.21, "b": 2.000000000000000003, "c": 812345678901234.3, "v": 2.10}'
    )
    columns = {"a": "DECIMAL(20,2)", "b": "DECIMAL(38,18)", "c": "DECIMAL(16,1)"}
    [found] = rows(read(row).typed(columns))
    assert tuple(map(str, found)) == tuple(json.loads(row, parse_float=str).values())


def test_a_nested_number_is_typed_from_its_text():
    column = Column("DECIMAL(20,2)", ["price"], sql="value ->> 'net'")
    table = read('{"price": {"net": 98765432109876543.21}}').typed({"net": column})
    assert rows(table) == [(Decimal("98765432109876543.21"),)]


_number = st.from_regex(
    r"-?[1-9][0-9]{0,20}|-?(0|[1-9][0-9]{0,18})\.[0-9]{1,18}([eE]-?[0-9])?", fullmatch=True
)
_value = _number | st.text('1.0e:,"\\[]} ', max_size=8).map(json.dumps)


@settings(max_examples=40)
@given(st.lists(_value, min_size=1, max_size=20))
def test_any_number_keeps_its_text_however_it_is_nested(values):
    lines = (f'{{"a": {value}, "b": {{"x 1.0": [{value}]}}}}' for value in values)
    assert rows(read("\n".join(lines))) == [
        (json.loads(value, parse_float=str, parse_int=str), f'{{"x 1.0":[{value}]}}')
        for value in values
    ]


def test_a_number_of_json_is_never_read_as_thousands():
    content, columns = '[{"a": 1.234, "b": "2,5"}]', {"a": "DOUBLE", "b": "DOUBLE"}
    with pytest.raises(EtlError, match="decimal="):
        read(content).typed(columns)
    assert rows(read(content, decimal=",").typed(columns)) == [(1.234, 2.5)]


def test_a_name_stays_with_the_column_that_has_it():
    table = read('{"_id": "x9", "ID": 4, "id_2": 5}').typed({})
    assert rows(table, "id, id_2, id_3") == [("4", "5", "x9")]
    assert rows(read('{"_id": "x9", "ID": 4}').typed({"id": "INT"}), "id") == [(4,)]


def test_a_name_stays_with_its_column_among_several_files(tmp_path):
    (tmp_path / "a").write_text('{"_id": "x9", "id": 4}')
    (tmp_path / "b").write_text('{"id": 5}')
    table = tables.read([tmp_path / "a", tmp_path / "b"], tmp_path)
    assert rows(table, "_id, id") == [("x9", "4"), (None, "5")]


def test_one_object_is_a_row_if_its_names_or_its_files_name_say_so(tmp_path):
    content = '{"id": 1, "items": [{"n": 2}]}\n'
    assert rows(read(content, ["id"]), "id") == [("1",)]
    (tmp_path / "orders.jsonl").write_text(content)
    assert rows(tables.read(tmp_path / "orders.jsonl", tmp_path), "id") == [("1",)]
    with pytest.raises(EtlError, match='records="items"'):
        read(content, ["id", "n"])
    with pytest.raises(EtlError, match='orient="records"'):
        read('{"id": {"0": 1, "1": 2}, "n": {"0": 5, "1": 6}}', ["id"])


def test_every_document_must_have_its_list():
    page = '{"data": [{"id": 1}, 2.50]}\n'
    table = read(page * 2, records="data")
    assert (table.count, originals(table)[4]) == (4, {"_text": " 2.50"})
    with pytest.raises(EtlError, match='no list at records="data"'):
        read(page + '{"error": "busy"}', records="data")
    with pytest.raises(EtlError, match="cut short"):
        read(page[:-4], records="data")


_names = st.text('a"\\[]{},: é', max_size=3)
_json = st.recursive(
    _names | st.integers(),
    lambda inner: st.lists(inner) | st.dictionaries(_names, inner),
    max_leaves=6,
)


@settings(max_examples=60)
@given(st.lists(_json, max_size=4), _json, st.integers(1, 40), st.sampled_from([None, 1]))
def test_any_list_is_found_however_its_document_is_cut_into_chunks(rows, other, size, indent):
    document = {"a": other, "rows": [other], "the": {"b": other, "rows": rows, "c": [other]}}
    text = json.dumps(document, indent=indent, ensure_ascii=False)
    chunks = (text[at : at + size] for at in range(0, len(text), size))
    lines = "".join(json_documents.items(chunks, "the.rows", "f")).splitlines()
    assert [json.loads(line) for line in lines if line.strip()] == rows


# Parquet


def test_a_decimal_of_more_than_38_digits_keeps_them(tmp_path):
    value = Decimal("12345678901234567890.123456789")
    column = pyarrow.array([value], pyarrow.decimal256(76, 38))
    pyarrow.parquet.write_table(pyarrow.table({"x": column}), "f")
    table = tables.read("f", tmp_path)
    assert Decimal(duckdb.sql(table.traced).fetchall()[0][0]) == value
    assert rows(table.typed({"x": "DECIMAL(38,9)"})) == [(value,)]
