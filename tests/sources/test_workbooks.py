import io
import zipfile
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import openpyxl
import pytest

from etl import EtlError
from etl.sources.tables import text, workbook
from tests.sources.reading import originals, read, rows


def book(*cells, **sheets):
    made = openpyxl.Workbook()
    made.remove(made.active)
    for title, lines in (sheets or {"Sheet1": cells}).items():
        sheet = made.create_sheet(title)
        for line in lines:
            sheet.append(line)
    return made


def saved(made, *edits):
    """The workbook's bytes, with each pair of `edits` replaced in its XML."""
    made.save(written := io.BytesIO())
    edited = io.BytesIO()
    with zipfile.ZipFile(written) as old, zipfile.ZipFile(edited, "w", zipfile.ZIP_DEFLATED) as new:
        parts = {name: old.read(name).decode() for name in old.namelist()}
        for before, after in edits:
            assert any(before in part for part in parts.values())
            parts = {name: part.replace(before, after) for name, part in parts.items()}
        for name, part in parts.items():
            new.writestr(name, part)
    return edited.getvalue()


def test_cells_become_the_text_of_their_values():
    values = {
        "007": "007",
        ' a,"b"\n': ' a,"b"\n',
        "a_x000D_\nb": "a\r\nb",
        7.0: "7",
        1.234: "1.234",
        True: "true",
        date(2024, 2, 1): "2024-02-01",
        datetime(2024, 2, 1): "2024-02-01 00:00:00",
        datetime(2024, 2, 1, 21, 5, 1, 250_000): "2024-02-01 21:05:01.250000",
        time(9, 5): "09:05:00",
        timedelta(hours=30, seconds=5): "30:00:05",
        2134: "02134",
    }
    made = book(["k", "x"], *(["a", value] for value in values))
    made.active.cell(len(values) + 1, 2).number_format = "00000"
    assert [x for (x,) in rows(read(saved(made)), "x")] == list(values.values())


def test_a_sheet_is_laid_out_and_typed_as_a_csv_is():
    made = book(
        ["Stock in May"],
        [],
        ["SKU", "Price", "Counted on", "Note"],
        ["A", 1.234, date(2024, 2, 1), "x"],
        ["B", "$2.50", "13 Feb 2024"],
        ["C", "free"],
        ["Total", 3.734],
    )
    table = read(saved(made)).typed({"price": "DECIMAL(6,3)", "counted_on": "DATE"})
    assert rows(table, "_row, price, counted_on, _fault") == [
        (4, Decimal("1.234"), date(2024, 2, 1), None),
        (5, Decimal("2.5"), date(2024, 2, 13), None),
        (6, None, None, "Price is 'free', which is not a valid DECIMAL(6,3)"),
        (7, None, None, "it is a row of totals"),
    ]


def test_a_number_cell_is_never_read_as_thousands():
    content = saved(book(["k", "x"], ["a", 1.234], ["b", "2,5"], ["c", "3,5"]))
    with pytest.raises(EtlError, match="decimal="):
        read(content).typed({"x": "DOUBLE"})
    assert rows(read(content, decimal=",").typed({"x": "DOUBLE"}), "x") == [
        (1.234,),
        (2.5,),
        (3.5,),
    ]


def test_an_error_cell_and_a_formula_with_no_result_are_faults():
    made = book(["k", "x"], ["a", "#DIV/0!"], ["b", "=1+1"], ["c", "=2+2"], ["d", None])
    made.active["B5"].number_format = "0.00"
    table = read(saved(made, ("<f>2+2</f><v />", "<f>2+2</f><v>4</v>")))
    assert rows(table, "x, left(_fault, 39)") == [
        ("#DIV/0!", "cell B2 holds the error #DIV/0!"),
        ("=1+1", "cell B3 holds a formula with no result."),
        ("4", None),
        (None, None),
    ]
    assert originals(table)[2] == {"k": "a", "x": "#DIV/0!"}


def test_one_of_several_sheets_must_be_chosen():
    made = book(Empty=[], May=[["k"], ["a"]], June=[["k"], ["b"]])
    with pytest.raises(EtlError, match=r"several sheets.*Empty, May, June.*sheet="):
        read(saved(made))
    with pytest.raises(EtlError, match="no sheet 'July'"):
        read(saved(made), sheet="July")
    assert rows(read(saved(made), sheet="june")) == rows(read(saved(made), sheet=3)) == [("b",)]
    made["June"].sheet_state = "hidden"
    assert rows(read(saved(made))) == [("a",)]


def test_a_wrongly_recorded_size_loses_no_row():
    content = saved(book(["k", "x"], ["a", 1], ["b", 2]), ('ref="A1:B3"', 'ref="A1"'))
    assert rows(read(content)) == [("a", "1"), ("b", "2")]


def test_damage_is_named():
    content = saved(made := book(["k"], ["a"]))
    for damaged in (content[:-40], saved(made, ("</sheetData>", ""))):
        with pytest.raises(EtlError, match="damaged or incomplete Excel workbook"):
            read(damaged)
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as other:
        other.writestr("orders.csv", "a,b\n")
    with pytest.raises(EtlError, match="zip archive"):
        read(archive.getvalue())


@pytest.mark.parametrize(
    ("module", "limit", "edit", "message"),
    [
        (text, "EXPANSION_ALLOWANCE", ("<sheetData>", "<sheetData>" + " " * 10**7), "unpacks to"),
        (workbook, "MAX_SHARED_BYTES", ("<sheets>", "<sheets>" + " " * 10**6), "text and styles"),
        (workbook, "MAX_ROWS", ('<row r="2"', '<row r="2000000000"'), "more than 50,000 rows"),
    ],
)
def test_a_workbook_past_a_limit_is_refused(monkeypatch, module, limit, edit, message):
    monkeypatch.setattr(module, limit, 50_000)
    with pytest.raises(EtlError, match=message):
        read(saved(book(["k"], ["a"]), edit))
