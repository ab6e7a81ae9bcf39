"""The script that Streamlit runs for each view of a page."""

from pathlib import Path

import streamlit as st

from etl.dashboard import live
from etl.dashboard.pages import Page, all_pages


def tab(page: Page) -> st.Page:
    @st.fragment(run_every=live.REDRAW_SECONDS)
    def show() -> None:
        page.show()

    return st.Page(show, title=page.title, icon=f":material/{page.icon}:", url_path=page.path)


st.set_page_config(page_icon="📊", layout="wide")
st.html(Path(__file__).with_name("style.css"))
tabs = [tab(page) for page in all_pages()]
# For `layout.link`.
st.session_state["_tabs"] = {each.url_path: each for each in tabs} | {"": tabs[0]}
st.navigation(tabs, position="top").run()
