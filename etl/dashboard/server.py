"""Runs Streamlit in this process, with no settings file."""

import gc
import os
import socket
import sys
from pathlib import Path

from streamlit.web import cli

from etl.core.errors import EtlError
from etl.dashboard.pages import all_pages

# Given as options, which outrank any Streamlit settings that the user has.
_STREAMLIT = {
    "server.address": "127.0.0.1",
    "server.headless": "true",
    "server.fileWatcherType": "none",
    "browser.gatherUsageStats": "false",
    "client.toolbarMode": "minimal",
    # A download would let a spreadsheet take text from the data for formulas.
    "client.disableDataExport": "true",
    "client.showErrorLinks": "false",
    "runner.magicEnabled": "false",
    "theme.base": "dark",
    "theme.primaryColor": "#f5a524",
    "theme.backgroundColor": "#0f1620",
    "theme.secondaryBackgroundColor": "#1a2432",
    "theme.borderColor": "#2a3749",
    "theme.textColor": "#e6ecf3",
}
# Another site could otherwise read the pages, by pointing a name of its own at this machine.
_HOSTS = ["--server.allowedHosts=127.0.0.1", "--server.allowedHosts=localhost"]


def serve(port: int) -> None:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise EtlError(
            f"Port {port}: {os.strerror(error.errno or 0)}. Give another --port."
        ) from None
    for page in all_pages():
        if page.reader:
            page.reader.prepare()
    # Scanning all that has been imported would hold up the first view.
    gc.freeze()
    options = [f"--{key}={value}" for key, value in {**_STREAMLIT, "server.port": port}.items()]
    try:
        cli.main(["run", str(Path(__file__).with_name("app.py")), *options, *_HOSTS], "streamlit")
    except SystemExit as ending:
        # Python would crash if it shut down under a thread that is still inside a query.
        sys.stdout.flush()
        os._exit(1 if ending.code else 0)
