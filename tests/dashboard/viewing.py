"""Ways to look at a page: without a browser, or in one. The benchmark uses them too.

During a redraw, an old element may stand beside its replacement. A locator that matches both fails
at once, so one that is used while a page may be drawing ends in `.first`.
"""

import contextlib
import html
import re
import threading
import time
from pathlib import Path

from streamlit.testing.v1 import AppTest

from tests.support.running import free_port, start

CHART = '[data-testid="stVegaLiteChart"] > svg.marks'
TABLE = '[data-testid="stDataFrame"]'
FAULT = '.fault, [data-testid="stException"]'

# Without a browser

_SCRIPT = """
import streamlit as st
from etl.dashboard.pages import all_pages

pages = all_pages()
tabs = {{page.path: st.Page(page.show, title=page.title, url_path=page.path) for page in pages}}
st.session_state["_tabs"] = tabs | {{"": tabs[pages[0].path]}}
st.navigation(list(tabs.values()))
next(page for page in pages if {path!r} in (page.path, "")).show()
"""


def opened(path, *, faults=False, **address):
    """The page at `/path`, with these choices in its address."""
    app = AppTest.from_string(_SCRIPT.format(path=path), default_timeout=60)
    app.query_params.update(address)
    return checked(app, faults=faults)


def checked(app, *, faults=False):
    app = app.run()
    assert not app.exception
    assert faults or not notices(app, "fault")
    return app


def markup(app):
    return "".join(element.proto.body for element in app.get("html"))


def tiles(app):
    tile = r'class="tile"><span class="muted">(.*?)</span><b .*?>(.*?)</b>'
    return dict(re.findall(tile, markup(app)))


def notices(app, kind="fault|warning"):
    found = re.findall(f'<div class="(?:{kind})">(.*?)</div>', markup(app), re.DOTALL)
    return list(map(html.unescape, found))


# In a browser

_IS_DRAWN = """() => {
    const all = (selector) => [...document.querySelectorAll(selector)];
    return all('.heading, .fault').length
        && all('[data-test-script-state="notRunning"]').length
        && !all('[data-stale="true"], [data-testid="stSkeleton"]').length
        && all('[data-testid="stVegaLiteChart"]').every((chart) => chart.querySelector('svg.marks'))
}"""
# While a page shows one of these notes, it redraws by itself as soon as that work has ended.
_IS_SETTLED = f"""() => ({_IS_DRAWN})()
    && !/Looking for stale|is running, and goes on/.test(document.body.textContent)"""
# The id of the page's latest run, from Streamlit's React state. The markup cannot tell: a quick run
# can start and end between two renders, and then never shows as running.
_RUN_ID = """() => {
    const app = document.querySelector('[data-test-script-state]');
    let node = app[Object.keys(app).find((key) => key.startsWith('__reactFiber'))];
    while (!node.stateNode?.state?.scriptRunId) node = node.return;
    return node.stateNode.state.scriptRunId;
}"""
_CUT_OFF = """() => {
    const found = [], main = document.querySelector('[data-testid="stMain"]');
    const texts = document.createTreeWalker(main, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        const node = texts.currentNode, text = node.data.trim(), range = new Range();
        range.selectNode(node);
        const box = range.getBoundingClientRect();
        const isSeen = node.parentElement.checkVisibility(
            {opacityProperty: true, visibilityProperty: true});
        if (!text || !box.width || !isSeen || node.parentElement.closest('canvas')) continue;
        // The box of an axis's upright title is wider than its letters.
        const inChart = node.parentElement.closest('svg');
        const slack = node.parentElement.closest('.role-axis-title') ? 5 : 2;
        let isCut = inChart && text.endsWith('…');
        for (let part = node.parentElement; main.contains(part); part = part.parentElement) {
            const limits = part.getBoundingClientRect();
            if (part === main || getComputedStyle(part).overflowX === 'hidden')
                isCut ||= box.left < limits.left - slack || box.right > limits.right + slack;
        }
        if (isCut) found.push(text);
    }
    return found;
}"""
# `etl`, with pages that never show an earlier reading, and are not redrawn in the middle of a test.
_NEVER_BEHIND = """
import datetime, etl.cli.main
from etl.dashboard import live, reading
live.REDRAW_SECONDS = 3600
reading.FRESH_FOR, reading.PATIENCE_SECONDS = datetime.timedelta(0), 60
etl.cli.main.main()
"""


@contextlib.contextmanager
def dashboard(*arguments, never_behind=False, **options):
    """The real command. Yields the address that it prints, with the token."""
    program = ["python", "-c", _NEVER_BEHIND] if never_behind else ["etl"]
    with start(*program, "dashboard", "--port", free_port(), *arguments, **options) as process:
        printed = ""
        try:
            while not (address := re.search(r"http://\S+", printed)):
                printed += (line := process.stdout.readline())
                assert line, printed
            # A full pipe would stop the server.
            threading.Thread(target=process.stdout.read, daemon=True).start()
            yield address[0]
        finally:
            process.kill()


def origin(address):
    return address.partition("/?")[0]


def drawn(page):
    page.wait_for_function(_IS_DRAWN, timeout=60_000)


def settled(page):
    """Wait until no redraw is to come, which could close a menu or drop a download."""
    page.wait_for_function(_IS_SETTLED, timeout=60_000)


@contextlib.contextmanager
def redrawn(page):
    """Wait until the page has been drawn again, after what the block does to it."""
    settled(page)
    before = page.evaluate(_RUN_ID)
    yield
    page.wait_for_function(f"(before) => ({_RUN_ID})() !== before", arg=before, timeout=60_000)
    drawn(page)


def go_to(page, title):
    with redrawn(page):
        page.get_by_test_id("stTopNavLink").filter(has_text=title, visible=True).click()


def choose(page, label, option):
    """Pick another option of a select box."""
    settled(page)
    page.get_by_role("combobox", name=label).click()
    page.get_by_role("combobox", name=label).fill(option)
    with redrawn(page):
        page.get_by_role("option", name=option).first.click()


def enter(page, label, text):
    """Type into a field, and press Enter."""
    with redrawn(page):
        page.get_by_label(label, exact=True).fill(text)
        page.keyboard.press("Enter")


def boxes(locator):
    """The place of each element, all read at one moment."""
    return locator.evaluate_all("all => all.map(each => each.getBoundingClientRect().toJSON())")


def downloaded(page, title):
    """The CSV of the panel with this title."""
    settled(page)
    panel = page.get_by_test_id("stVerticalBlock").filter(
        has=page.locator(".panel h2", has_text=re.compile(re.escape(title)))
    )
    with page.expect_download() as saved:
        panel.last.get_by_role("button", name="CSV").first.click()
    return Path(saved.value.path()).read_text(encoding="utf-8-sig")


def cut_off(page):
    """The texts that are clipped, or run off the side of the screen."""
    # Charts and columns take a moment to follow the window's size.
    deadline = time.monotonic() + 20
    while (found := page.evaluate(_CUT_OFF)) and time.monotonic() < deadline:
        page.wait_for_timeout(200)
    return found
