"""Lines of text on a page, none of which is read as Markdown or HTML."""

import contextlib
import re
import string
import sys
import traceback
from collections.abc import Iterator
from html import escape

import streamlit as st

from etl.core.errors import EtlError, printable

_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}]")


def plain(text: str) -> str:
    """Escape text for the label of a Streamlit widget, which is read as Markdown."""
    # Escapes alone leave addresses, `:icons:` and `--` to be replaced. A word joiner splits them.
    escaped = _PUNCTUATION.sub(r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"(?<=[:@<>=-])(?=\\[/=>-])|(?<=[:@])(?=\w)|(?<=www)(?=\\\.)", "\u2060", escaped)


def note(text: str) -> None:
    _line("muted", text)


def warning(text: str) -> None:
    _line("warning", text)


def fault(text: str) -> None:
    _line("fault", text)


def _line(kind: str, text: str) -> None:
    st.html(f'<div class="{kind}">{escape(printable(text))}</div>')


@contextlib.contextmanager
def section() -> Iterator[None]:
    """Show an error in the block as a notice, and go on with the rest of the page."""
    try:
        yield
    except EtlError as error:
        fault(str(error))
    except Exception as error:
        print(printable(traceback.format_exc()), file=sys.stderr)
        fault(f"This part cannot be shown. {type(error).__name__}: {str(error)[:1000]}")
