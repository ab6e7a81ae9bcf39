"""The script that Streamlit runs for each view of a page."""

import streamlit as st

from etl.core import run
from etl.core.errors import EtlError
from etl.dashboard import layout
from etl.dashboard.pages import Page, all_pages

REDRAW_SECONDS = 60


def tab(page: Page) -> st.Page:
    @st.fragment(run_every=REDRAW_SECONDS)
    def show() -> None:
        with run.pinned():
            try:
                page.draw()
            except EtlError as error:
                layout.fault(str(error))

    return st.Page(show, title=page.title, icon=f":material/{page.icon}:", url_path=page.path)


st.set_page_config(page_icon="📊", layout="wide")
st.html(layout.STYLE)
st.navigation([tab(page) for page in all_pages()], position="top").run()
