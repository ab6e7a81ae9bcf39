"""`etl dashboard`"""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from etl.core.errors import EtlError
from etl.core.settings import Settings
from etl.dashboard.settings import DashboardSettings
from etl.demo import session

_APP = Path(__file__).parents[1] / "dashboard/app.py"
# Given as options, which outrank any Streamlit settings that the user has.
_STREAMLIT = {
    "server.address": "127.0.0.1",
    "server.headless": "true",
    "server.fileWatcherType": "none",
    "browser.gatherUsageStats": "false",
    "client.toolbarMode": "minimal",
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


def dashboard(
    demo: Annotated[bool, typer.Option("--demo", help="Show the demo's invented data.")] = False,
    port: Annotated[int, typer.Option(min=1, max=65535, help="On 127.0.0.1.")] = 8501,
    name: Annotated[str, typer.Option(help="Whom to greet. Default: dashboard.name.")] = "",
) -> None:
    """Show the data and the runs in a browser, until Ctrl-C.

    Example: etl dashboard --demo --port 8600
    """
    if importlib.util.find_spec("streamlit") is None:
        raise EtlError(
            "The dashboard needs its extra. In the checkout, run: pip install '.[dashboard]'"
        )
    if demo:
        if not session.config_file().exists():
            raise EtlError(f"There is no demo in {session.FOLDER} yet. Run `etl demo` first.")
        session.use_settings()
    if name:
        os.environ["ETL_DASHBOARD__NAME"] = name
    # A mistake in the settings is reported here, not in the browser.
    Settings.load()
    DashboardSettings.load()
    options = [f"--{key}={value}" for key, value in {**_STREAMLIT, "server.port": port}.items()]
    # -P keeps a file in the working directory from standing in for a library.
    arguments = ["-P", "-m", "streamlit", "run", str(_APP), *options, *_HOSTS]
    os.execv(sys.executable, [sys.executable, *arguments])
