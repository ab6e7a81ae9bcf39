"""Starts the real `etl dashboard`, and tells when a page is drawn. The benchmark uses it too."""

import contextlib

from tests.support.running import free_port, is_listening, start, wait_until

CHART = '[data-testid="stVegaLiteChart"] > svg.marks'
TABLE = '[data-testid="stDataFrame"]'
# For each page: the start of its heading, and its charts and tables on the demo's data.
PAGES = {
    "Weather": ("Hello", 3, 1),
    "Baseball": ("Alder Bay Herons", 0, 2),
    "Taxis": ("New York taxis", 4, 0),
    "311 cases": ("San Francisco 311 cases", 3, 2),
    "Errors": ("Errors in the logs", 1, 1),
    "Runs": ("Runs", 1, 2),
}
_IS_DRAWN = """([heading, chart, charts, table, tables]) =>
    document.querySelector('.heading h1')?.innerText.startsWith(heading)
    && document.querySelector('[data-test-script-state="notRunning"]')
    && !document.querySelector('[data-stale="true"]')
    && document.querySelectorAll(chart).length == charts
    && document.querySelectorAll(table).length == tables"""


@contextlib.contextmanager
def dashboard(*arguments, **options):
    port = free_port()
    with start("etl", "dashboard", "--port", port, *arguments, **options) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_listening(port))
            assert process.poll() is None, process.stdout.read()
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def drawn(page, title):
    heading, charts, tables = PAGES[title]
    page.wait_for_function(_IS_DRAWN, arg=[heading, CHART, charts, TABLE, tables], timeout=60_000)


def go_to(page, title):
    page.get_by_test_id("stTopNavLink").filter(has_text=title, visible=True).click()
    drawn(page, title)
