"""Runs Streamlit in this process, with no settings file."""

import contextlib
import gc
import os
import socket
import stat
import sys
from pathlib import Path

import streamlit as st
import uvicorn
from streamlit.web import bootstrap

from etl.core.errors import EtlError
from etl.dashboard import tables
from etl.dashboard.access import Gate
from etl.dashboard.pages import all_pages
from etl.dashboard.reading import in_background

# Given as options, which outrank any Streamlit settings that the user has.
_STREAMLIT = {
    "server.address": "127.0.0.1",
    "server.baseUrlPath": "",
    "server.headless": True,
    "server.fileWatcherType": "none",
    "browser.gatherUsageStats": False,
    "client.toolbarMode": "minimal",
    # Streamlit's own download would let a spreadsheet take text from the data for formulas.
    "client.disableDataExport": True,
    "client.showErrorLinks": False,
    "runner.magicEnabled": False,
    "theme.base": "dark",
    "theme.primaryColor": "#f5a524",
    "theme.backgroundColor": "#0f1620",
    "theme.secondaryBackgroundColor": "#1a2432",
    "theme.borderColor": "#2a3749",
    "theme.textColor": "#e6ecf3",
}


def serve(port: int) -> None:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise EtlError(
            f"Port {port}: {os.strerror(error.errno or 0)}. Give another --port."
        ) from None
    # asyncio does this only for sockets of its own making. Small messages would wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for page in all_pages():
        if page.reader:
            page.reader.prepare()
    in_background(tables.prepare)
    bootstrap.load_config_options({**_STREAMLIT, "server.port": port})
    gate = Gate(st.App(Path(__file__).with_name("app.py")), port)
    # A garbage collection of all that has been imported would hold up the first view.
    gc.freeze()
    # A large table's page makes so many objects that the default of 700 costs a tenth of its time.
    gc.set_threshold(20_000)
    _make_output_private()
    print(f"Open http://127.0.0.1:{port}/?token={gate.token}", flush=True)
    print("Whoever has this address can see your data and start runs. Ctrl-C stops.", flush=True)
    # At a lower level, uvicorn would log the websocket's address, which has the token.
    config = uvicorn.Config(
        gate, log_level="error", ws_per_message_deflate=False, timeout_graceful_shutdown=2
    )
    server = uvicorn.Server(config)
    with contextlib.suppress(KeyboardInterrupt):
        server.run([listener])
    # Python would crash if it shut down under a thread that is still inside a query.
    sys.stdout.flush()
    os._exit(0 if server.started else 1)


def _make_output_private() -> None:
    """If the output goes to a file, let only its owner read it, since the token is printed."""
    mode = os.fstat(sys.stdout.fileno()).st_mode
    if stat.S_ISREG(mode) and mode & 0o077:
        try:
            os.fchmod(sys.stdout.fileno(), 0o600)
        except OSError:
            raise EtlError(
                "The output, which has the token, goes to a file that others can read. "
                "Send it to a file of your own."
            ) from None
