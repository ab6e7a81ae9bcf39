"""A real browser that can reach one loopback server and nothing else."""

import contextlib
import re

from playwright.sync_api import sync_playwright

from tests.support.running import program

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]


@contextlib.contextmanager
def chromium():
    """The system's Chromium, which can resolve no name."""
    path = program("chromium", "chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_OFFLINE)
        yield browser
        browser.close()


@contextlib.contextmanager
def browser_page(url, width=1400, height=900):
    """A page in which any request outside `url` is blocked."""
    with chromium() as browser:
        page = browser.new_page(viewport={"width": width, "height": height})
        # With a function for a pattern, each of the page's own requests would wait for Python.
        page.route(re.compile(f"^(?!{re.escape(url)})"), lambda route: route.abort())
        yield page
