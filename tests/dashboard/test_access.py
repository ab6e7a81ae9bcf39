"""Only the browser that was given the token gets in."""

import http.server
import signal
import stat
import subprocess
import threading
from pathlib import Path

import pytest
import requests
from playwright.sync_api import expect

from tests.dashboard.viewing import drawn
from tests.support.running import BIN, command, free_port, wait_until

UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}
ON_ONE_WAREHOUSE = pytest.mark.parametrize("room", ["duckdb"], indirect=True)


def status(url, method="GET", **headers):
    with requests.request(method, url, headers=headers, stream=True, timeout=60) as reply:
        return reply.status_code


def token_of(room):
    return room.address.partition("token=")[2]


@pytest.fixture
def neighbour():
    """Another user's server on this machine. Yields its address, and the cookies sent to it."""
    cookies = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            cookies.append(self.headers["Cookie"])
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", cookies
        server.shutdown()


def test_a_browser_without_the_token_is_refused_on_every_route(room, browser):
    page = room.open("tables?table=taxi_zones")
    assert "token" not in page.url
    with page.expect_download() as saved:
        page.get_by_role("button", name="CSV").first.click()
    assert saved.value.url.startswith(f"{room.url}/media/")

    with browser.new_context() as stranger:
        theirs = stranger.new_page()
        for address in (page.url, f"{room.url}/?token={'0' * 48}", saved.value.url):
            assert theirs.goto(address).status == 403
            expect(theirs.locator("body")).to_contain_text("needs its token")
    for path in ("_stcore/health", "_stcore/metrics", "favicon.png", "?token=", "?token=%ff"):
        assert status(f"{room.url}/{path}") == 403
    assert status(f"{room.url}/_stcore/stream", **UPGRADE) == 403

    # The owner's browser remembers it, also after a mistyped one.
    address = page.url
    assert page.goto(f"{room.url}/?token=mistyped").status == 403
    page.goto(address)
    drawn(page)
    expect(page.locator(".heading")).to_contain_text("Tables")


@ON_ONE_WAREHOUSE
def test_what_a_server_on_another_port_gets_from_the_browser_opens_no_data(room, neighbour):
    address, cookies = neighbour
    room.open("mlb")
    page = room.profile.new_page()
    page.goto(address)
    assert "etl-dashboard" in cookies[0] and token_of(room) not in cookies[0]
    assert page.evaluate("localStorage.length") == 0
    assert status(f"{room.url}/_stcore/stream", Cookie=cookies[0], **UPGRADE) == 403
    assert status(f"{room.url}/_stcore/metrics", Cookie=cookies[0]) == 404
    assert status(f"{room.url}/_stcore/agent/interact", "POST", Cookie=cookies[0]) == 403
    shell = requests.get(room.url, headers={"Cookie": cookies[0]}, timeout=60)
    assert token_of(room) not in f"{shell.text}{shell.headers}"

    with page.expect_console_message(lambda message: "frame-ancestors" in message.text):
        page.set_content(f'<iframe src="{room.url}/mlb"></iframe>')


@ON_ONE_WAREHOUSE
def test_even_the_token_is_refused_under_another_name_or_from_another_site(room):
    stream = f"{room.url}/_stcore/stream?token={token_of(room)}"
    # As through an SSH tunnel.
    assert status(stream, Host="localhost:1", Origin="http://localhost:1", **UPGRADE) == 101
    assert status(stream, Origin="http://127.0.0.1:1", **UPGRADE) == 403
    for host in ("other.invalid", "127.0.0.1.other.invalid"):
        assert status(stream, Host=host, Origin=f"http://{host}", **UPGRADE) == 403
        assert status(room.address, Host=host) == 403


def test_the_token_is_only_in_the_output_which_others_cannot_read(tmp_path):
    log, port = Path("log"), str(free_port())
    log.touch()
    log.chmod(0o644)
    arguments = [BIN / "etl", "dashboard", "--port", port]
    with log.open("a") as output, subprocess.Popen(arguments, stdout=output) as process:
        try:
            wait_until(lambda: "Ctrl-C" in log.read_text())
            assert stat.S_IMODE(log.stat().st_mode) == 0o600
            assert status(log.read_text().split()[1]) == 200
            assert [*tmp_path.rglob("*"), *Path.home().rglob("*")] == [log.absolute()]
            assert "Give another --port" in command("etl", "dashboard", "--port", port, code=1)
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
