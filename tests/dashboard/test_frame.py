"""What all pages share, without a browser."""

import re
import sys
import threading
from datetime import timedelta

import pytest

import etl
from etl.cli.dashboard import dashboard
from etl.dashboard import reading
from tests.support.running import wait_until


def test_a_reader_keeps_its_last_figures_through_a_long_load_and_an_outage(monkeypatch):
    monkeypatch.setattr(reading, "FRESH_FOR", timedelta(0))
    monkeypatch.setattr(reading, "UNCHANGED_FOR", timedelta(0))
    monkeypatch.setattr(reading, "PATIENCE_SECONDS", 0.05)
    load_ended, readings = threading.Event(), []

    def read(tables):
        readings.append(tables)
        if len(readings) > 1:
            load_ended.wait()
            raise etl.EtlError("No connection.")
        return {"figures": 1}

    reader = reading.Reader("any", read)
    assert reader.snapshot().delay == ""
    assert {reader.snapshot().delay for _ in range(5)} == {"The warehouse is busy."}
    assert wait_until(lambda: len(readings) > 1) and len(readings) == 2
    load_ended.set()
    wait_until(lambda: reader.snapshot().delay == "No connection.")
    assert reader.snapshot().frames == {"figures": 1}


def test_the_command_names_what_it_lacks(monkeypatch):
    with pytest.raises(etl.EtlError, match="Run `etl demo` first"):
        dashboard(demo=True)
    monkeypatch.setitem(sys.modules, "streamlit", None)
    with pytest.raises(etl.EtlError, match=re.escape("pip install '.[dashboard]'")):
        dashboard()
