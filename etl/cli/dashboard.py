"""`etl dashboard`"""

import importlib.util
import os
from typing import Annotated

import typer

from etl.core.errors import EtlError
from etl.core.settings import Settings


def dashboard(
    demo: Annotated[bool, typer.Option("--demo", help="Show the demo's invented data.")] = False,
    port: Annotated[
        int,
        typer.Option(
            "--port", metavar="PORT", min=1, max=65535, help="Listen on this port of 127.0.0.1."
        ),
    ] = 8501,
    name: Annotated[
        str,
        typer.Option(
            "--name", metavar="NAME", help="Whom the Weather page greets. Default: dashboard.name."
        ),
    ] = "",
) -> None:
    """Show the data and the runs in a browser, until Ctrl-C.

    Example: etl dashboard --demo --port 8600
    """
    if not all(map(importlib.util.find_spec, ("streamlit", "psutil"))):
        raise EtlError(
            "The dashboard needs its extra. In the checkout, run: pip install '.[dashboard]'"
        )
    from etl.dashboard import DashboardSettings, server
    from etl.demo import session

    if demo:
        if not session.config_file().exists():
            raise EtlError(f"There is no demo in {session.FOLDER} yet. Run `etl demo` first.")
        session.use_settings()
    if name:
        os.environ["ETL_DASHBOARD__NAME"] = name
    # A mistake in the settings is reported here, not in the browser.
    Settings.load()
    DashboardSettings.load()
    server.serve(port)
