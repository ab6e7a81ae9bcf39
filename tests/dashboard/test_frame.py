"""What all pages share, without a browser."""

import html
import itertools
import json
import re
import sys
import threading
from datetime import timedelta
from pathlib import Path

import pandas as pd
import pyarrow
import pytest
from streamlit.testing.v1 import AppTest

import etl
from etl.cli.dashboard import dashboard
from etl.dashboard import reading
from etl.dashboard.downloads import as_csv
from etl.dashboard.reading import _frame
from tests.dashboard.market import MARKUP, deliver, write_pipeline
from tests.dashboard.viewing import checked, markup, notices, opened
from tests.support.forking import succeeds
from tests.support.running import REPOSITORY, wait_until


def test_a_reader_keeps_its_last_figures_through_a_long_load_and_an_outage(monkeypatch):
    monkeypatch.setattr(reading, "FRESH_FOR", timedelta(0))
    monkeypatch.setattr(reading, "UNCHANGED_FOR", timedelta(0))
    monkeypatch.setattr(reading, "PATIENCE_SECONDS", 0.05)
    load_ended, readings = threading.Event(), []

    def read(tables):
        readings.append(tables)
        if len(readings) > 1:
            load_ended.wait()
            raise etl.EtlError("No connection.")
        return {"figures": 1}

    reader = reading.Reader("any", read)
    assert reader.snapshot().delay == ""
    assert {reader.snapshot().delay for _ in range(5)} == {"The warehouse is busy."}
    assert wait_until(lambda: len(readings) > 1) and len(readings) == 2
    load_ended.set()
    wait_until(lambda: reader.snapshot().delay == "No connection.")
    assert reader.snapshot().value == {"figures": 1}


def test_the_command_names_what_it_lacks(monkeypatch):
    with pytest.raises(etl.EtlError, match="Run `etl demo` first"):
        dashboard(demo=True)
    monkeypatch.setitem(sys.modules, "streamlit", None)
    with pytest.raises(etl.EtlError, match=re.escape("pip install '.[dashboard]'")):
        dashboard()


def shown(body, **address):
    script = f"import pandas as pd, streamlit as st\nfrom etl.dashboard import *\n{body}"
    app = AppTest.from_string(script, default_timeout=60)
    app.query_params.update(address)
    return checked(app, faults=True)


CHOICES = """
options = st.session_state.setdefault("options", [1, 2, 3])
st.text(repr([
    choices.one("One", "one", options, options[-1], name=lambda _: "alike"),
    choices.optional("Some", "some", options),
    choices.span("Span", "span", options),
    choices.number("Number", "number", 5, 0, 9),
    choices.text("Text", "text"),
    choices.switch("Switch", "switch"),
]))
"""


def test_choices_come_from_the_address_and_go_back_to_it():
    app = shown(CHOICES, one="2", some="1", span_from="2", number="7", text="a&b", switch="True")
    assert app.text[0].value == "[2, 1, (2, 3), 7, 'a&b', True]"
    assert app.selectbox(key="one").options == ["alike", "alike (2)", "alike (3)"]
    app.selectbox(key="some").set_value(None)
    app.selectbox(key="span_to").select(1)
    app.number_input[0].set_value(0)
    app.text_input[0].set_value("")
    app.toggle[0].set_value(False)
    for view in (checked(app), shown(CHOICES, **app.query_params)):
        assert view.text[0].value == "[2, None, (1, 2), 0, '', False]"


def test_new_data_moves_only_the_end_of_a_span_that_nobody_chose():
    app = shown(CHOICES, span_from="1")
    app.session_state["options"] = [0, 1, 2, 3, 4]
    assert checked(app).text[0].value == "[3, None, (1, 4), 5, '', False]"


@pytest.mark.parametrize("number", ["nan", "inf", "2.5", "10", MARKUP])
def test_an_address_that_names_no_option_says_so(number):
    app = shown(CHOICES, one=MARKUP, number=number)
    assert app.text[0].value == "[3, None, (1, 3), 5, '', False]"
    assert notices(app) == [
        f'{label}: there is no "{given}" here, so this is the default.'
        for label, given in (("One", MARKUP), ("Number", number))
    ]
    assert "<img" not in markup(app)


def test_an_error_in_a_panel_is_a_notice_with_no_secret_and_the_page_goes_on():
    app = shown("with layout.panel('A'):\n  {}['postgresql://u:hunter2@h/d']\nst.text('after')")
    [notice] = notices(app)
    assert "KeyError" in notice and "hunter2" not in notice
    assert app.text[0].value == "after"


def test_a_download_has_no_formula_and_keeps_its_values():
    rows = pd.DataFrame(
        {
            "=name": ["=1+1", " @x", "-5", None],
            "mixed": [1, "+a", 2.5, None],
            "day": pd.to_datetime(["2024-01-01", None, "2024-01-03", "2024-01-04"]),
            "kind": pd.Categorical(["-a", "é", "é", "é"]),
        }
    )
    assert as_csv(rows).decode().splitlines() == [
        "\ufeff'=name,mixed,day,kind",
        "'=1+1,1,2024-01-01,'-a",
        "' @x,'+a,,é",
        "-5,2.5,2024-01-03,é",
        ",,2024-01-04,é",
    ]


def test_a_download_keeps_counts_whole_when_one_is_missing():
    rows = pd.DataFrame({"days": [9, None, 0], "degrees": [1.5, None, 2.0]})
    assert as_csv(rows).decode("utf-8-sig").splitlines() == ["days,degrees", "9,1.5", ",", "0,2.0"]


@pytest.mark.parametrize("kind", [pyarrow.int64(), pyarrow.uint64(), pyarrow.decimal128(38, 0)])
def test_long_ids_keep_every_digit_from_the_query_to_the_download(kind):
    ids = pyarrow.array([2**53 + 1, None, 1234567890123456789], kind)
    rows = _frame(pyarrow.table({"id": ids, "days": pyarrow.array([9, None, 0], kind)}))
    assert as_csv(rows).decode("utf-8-sig").splitlines() == [
        "id,days",
        "9007199254740993,9",
        ",",
        "1234567890123456789,0",
    ]
    assert rows["days"].dtype == float


def test_all_zeros_get_an_axis_of_whole_numbers_and_bars_of_no_length():
    app = shown("""
days = pd.Series(0, pd.date_range("2024-01-01", periods=3))
charts.timeline(days, "trips", charts.BLUE, 200)
charts.ranking(pd.DataFrame({"zone": ["<b>"], "trips": [0]}), "zone", "trips", "Trips", "red")
""")
    y = json.loads(app.get("vega_lite_chart")[0].proto.spec)["encoding"]["y"]
    assert (y["scale"]["domain"], y["axis"]["tickMinStep"]) == ([0, 1], 1)
    assert '--share: 0.0%; --color: red"><span>&lt;b&gt;</span><b>0</b>' in markup(app)


def test_an_empty_page_mentions_the_demo_only_if_there_is_one():
    assert [code.value for code in opened("tables").code] == ["etl run PIPELINE"]
    assert not Path("data").exists()
    Path("data/demo").mkdir(parents=True)
    Path("data/demo/etl.toml").touch()
    assert opened("tables").code[1].value == "etl dashboard --demo"


def test_a_reading_is_repeated_only_after_a_load(monkeypatch):
    monkeypatch.setattr(reading, "FRESH_FOR", timedelta(0))
    monkeypatch.setattr(reading, "PATIENCE_SECONDS", 60)
    numbers = itertools.count()
    reader = reading.Reader("shop", lambda tables, step: step * next(numbers)).given(10)
    assert [reader.snapshot().value for _ in range(2)] == [0, 0]
    write_pipeline("shop")
    deliver("shop", "2024-01-01", "tea,1")
    succeeds("run", "shop:LoadSales", "--day", "2024-01-01")
    assert [reader.snapshot().value for _ in range(2)] == [10, 10]


def test_the_manuals_page_of_your_own_is_drawn(monkeypatch):
    manual = (REPOSITORY / "docs/dashboard.md").read_text()
    Path("orders").mkdir()
    Path("orders/page.py").write_text(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[0])
    Path("orders/__init__.py").write_text("""import etl
class Load(etl.LoadTask):
    def output(self):
        return self.table("orders")
    def build(self):
        rows = "VALUES ('a', 'tea', 1), ('b', 'jam', 2)"
        self.replace(etl.Rows(f"FROM ({rows}) t(shop, item, amount)"))
""")
    Path("etl.toml").write_text('[pipelines.orders]\ntask = "orders:Load"')
    monkeypatch.setenv("ETL_CONFIG", "etl.toml")
    monkeypatch.syspath_prepend(Path.cwd())
    succeeds("run", "orders")
    try:
        app = opened("orders", shop="b")
    finally:
        for name in ("orders", "orders.page"):
            sys.modules.pop(name, None)
    assert re.findall("<span>(.*?)</span><b>(.*?)</b>", markup(app)) == [("jam", "2")]
    assert (app.code[0].value, app.button[0].label) == ("etl run orders", "Load now")


def test_headings_figures_and_notices_show_markup_as_text():
    app = shown(f"""
text = {MARKUP!r}
layout.heading(text, text)
with layout.panel(text, text):
    layout.tiles(layout.tile(text, text, text))
    layout.legend({{text: "red"}})
    layout.note(text)
""")
    assert markup(app).count(html.escape(MARKUP)) == 9
