"""What the tests of the five pipelines' pages share."""

import csv
import io

import pyarrow
import tomli_w

import etl
from tests.dashboard.viewing import FAULT, cut_off, downloaded, redrawn
from tests.support.running import wait_until

MARKUP = "**bold** <img src=x id=planted> ![a](/planted) :red[x] $1$"


def start_empty(room, request, **settings):
    """Point the shared dashboard at a new data folder and warehouse, until the test ends."""
    settings["data_dir"] = str(request.getfixturevalue("tmp_path") / "data")
    if room.warehouse == "postgres":
        settings["warehouse"] = request.getfixturevalue("postgres_server").new_database()
    room.config.write_text(tomli_w.dumps(settings))


def rows_of(sql):
    return etl.Warehouse.of("any").query(sql).to_pylist()


def one(sql):
    return etl.Warehouse.of("any").query(sql)[0][0].as_py()


def chart_rows(app, place=0):
    """The data of a chart that AppTest drew, or of its largest layer."""
    datasets = app.get("vega_lite_chart")[place].proto.datasets
    return max((pyarrow.ipc.open_stream(rows.data.data).read_all() for rows in datasets), key=len)


def figures(page):
    """The figure of each tile in a browser, by its label."""
    texts = page.locator(".tile").evaluate_all(
        "tiles => tiles.map(tile => [...tile.children].map(part => part.textContent))"
    )
    return {label: figure for label, figure, _ in texts}


def saved(page, title):
    """The rows that a panel's CSV button gives."""
    return list(csv.DictReader(io.StringIO(downloaded(page, title))))


def chosen(page, label):
    return page.get_by_role("combobox", name=label).input_value()


def redraw(page):
    """Draw the page again, as it does by itself each minute."""
    page.evaluate("document.activeElement.blur()")
    with redrawn(page):
        page.keyboard.press("r")


def axis_labels(page, place=0):
    """Those of a chart's vertical axis."""
    axis = page.locator("svg.marks").nth(place).locator('[aria-label^="Y-axis"]')
    # A chart is empty for a moment while it takes new data.
    return wait_until(axis.locator(".role-axis-label text").all_text_contents)


def narrow_screens(page):
    """Narrow the window to a tablet's and then a phone's, and yield when each has been drawn."""
    for width in 800, 390:
        page.set_viewport_size({"width": width, "height": 900})
        page.wait_for_function(
            """() => [...document.querySelectorAll('svg.marks')].every(chart =>
                Math.abs(chart.clientWidth - chart.closest('.stElementContainer').clientWidth) < 3
            )"""
        )
        yield width


def assert_whole_and_plain(page):
    """No fault, no text that became markup, and nothing cut off on a narrow screen."""
    assert page.locator(f"{FAULT}, #planted, img[src*=planted], strong, .katex").count() == 0
    for width in narrow_screens(page):
        assert cut_off(page) == [], width
