"""Redraws a page when something that it shows has changed."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import streamlit as st

from etl.core import run


@contextlib.contextmanager
def following(look: Callable[[], object], seconds: float | None) -> Iterator[None]:
    """Draw the block, and the page again once `look()` gives another answer. None never looks."""
    drawn, calls = look() if seconds else None, itertools.count()

    @st.fragment(run_every=seconds)
    def watch() -> None:
        # The first call is part of the drawing, which a busy run would otherwise never let end.
        if next(calls):
            with run.pinned():
                has_changed = look() != drawn
            if has_changed:
                st.rerun()

    yield
    if seconds:
        watch()
