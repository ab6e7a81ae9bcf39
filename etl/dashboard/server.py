"""Runs Streamlit in this process, with no settings file."""

from pathlib import Path

from streamlit.web import cli

from etl.dashboard import cases, errors, taxi, weather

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


def serve(port: int) -> None:
    for page in (weather, taxi, cases, errors):
        page.READER.prepare()
    options = [f"--{key}={value}" for key, value in {**_STREAMLIT, "server.port": port}.items()]
    cli.main(["run", str(Path(__file__).with_name("app.py")), *options, *_HOSTS], "streamlit")
