"""The script that Streamlit runs for each view of a page."""

from collections.abc import Callable

import streamlit as st

from etl.core import run
from etl.core.errors import EtlError
from etl.dashboard import layout, runs
from etl.logs import page as errors
from etl.mlb import page as mlb
from etl.sfgov import page as cases
from etl.taxi import page as taxi
from etl.weather import page as weather

REDRAW_SECONDS = 60


def page(draw: Callable[[], None], title: str, icon: str, path: str) -> st.Page:
    @st.fragment(run_every=REDRAW_SECONDS)
    def show() -> None:
        with run.pinned():
            try:
                draw()
            except EtlError as error:
                layout.fault(str(error))

    return st.Page(show, title=title, icon=f":material/{icon}:", url_path=path)


st.set_page_config(page_icon="📊", layout="wide")
st.html(layout.STYLE)
pages = [
    page(weather.draw, "Weather", "thermostat", "weather"),
    page(mlb.draw, "Baseball", "sports_baseball", "mlb"),
    page(taxi.draw, "Taxis", "local_taxi", "taxi"),
    page(cases.draw, "311 cases", "location_city", "sfgov"),
    page(errors.draw, "Errors", "bug_report", "logs"),
    page(runs.draw, "Runs", "history", "runs"),
]
st.navigation(pages, position="top").run()
