"""A user's own module, written into the working directory and imported as a new process would."""

import importlib
import sys
import textwrap
from pathlib import Path

import luigi
import pytest

from etl.core import source_code
from etl.engine.walk import Walk

HEADER = """
import functools, json, os
from datetime import date, timedelta
from pathlib import Path

import luigi
from pydantic import SecretStr

import etl
"""


@pytest.fixture
def shop(tmp_path, monkeypatch):
    """`shop(code)` writes and imports shop.py. `shop()` imports it again."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(f"{tmp_path}/"):
                del sys.modules[name]
                source_code._sources.pop(module.__file__, None)
                # Luigi finds a task by its name, and would see two classes.
                for task in luigi.task_register.Register._reg:
                    if task.__module__ == name:
                        task._visible_in_registry = False
        importlib.invalidate_caches()

    def load(*parts):
        if parts:
            Path(tmp_path, "shop.py").write_text(HEADER + "".join(map(textwrap.dedent, parts)))
        forget()
        return importlib.import_module("shop")

    yield load
    forget()


def reason(task):
    """What `etl plan` says of a task. Empty if it is complete."""
    return Walk.over(task).evaluate(task).reason
