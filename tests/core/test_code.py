"""Which edits count as a change to a task's code."""

import importlib
import sys
from pathlib import Path

import pytest

from etl.core import source_code, task_code

FILES = {
    "shop/__init__.py": "",
    "shop/tasks.py": '''
import etl
import shop.prices
from shop import report
from .tools import *
from common import RATE

class ShopStage(etl.Task):
    """Stages."""

    def build(self):
        from shop.lazy import heavy as work
        return shop.prices.net(1) + starred() + work() + RATE

    def helper(self):
        return 29

class ShopReport(etl.Task):
    def requires(self):
        return ShopStage()

    def build(self):
        return report.render(), self.requires().helper(), RULES

RULES = []

def rule(function):
    RULES.append(function)

@rule
def positive():
    return 31

def make(factor):
    class Made(etl.Task):
        def build(self):
            return factor
    return Made

ShopMade = make(37)
''',
    "shop/prices.py": "TAX = {}\nTAX['food'] = 7\ndef net(x):\n    return _cut(x)\n"
    "def _cut(x):\n    return x - TAX['food']\ndef unused():\n    return 11\n",
    "shop/report.py": "def render():\n    return '# Title'\n",
    "shop/tools.py": "def starred():\n    return 13\n",
    "shop/lazy.py": "def heavy():\n    return 17\n",
    "common.py": "RATE = 23\n",
}


def fingerprints():
    # As in a new process.
    source_code._sources.clear()
    importlib.invalidate_caches()
    try:
        tasks = importlib.import_module("shop.tasks")
        made = {"stage": tasks.ShopStage, "report": tasks.ShopReport, "made": tasks.ShopMade}
        for task in made.values():
            task._visible_in_registry = False
        return {name: task_code.code_of(task).digest for name, task in made.items()}
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] in ("shop", "common")]:
            del sys.modules[name]


@pytest.mark.parametrize(
    ("file", "old", "new", "changed"),
    [
        ("shop/tasks.py", "net(1)", "net(2)", {"stage"}),
        ("shop/prices.py", "x - TAX", "x + TAX", {"stage"}),
        ("shop/prices.py", "= 7", "= 0", {"stage"}),
        ("shop/tools.py", "13", "14", {"stage"}),
        ("shop/lazy.py", "17", "18", {"stage"}),
        ("common.py", "23", "24", {"stage"}),
        ("shop/report.py", "# Title", "# Heading", {"report"}),
        ("shop/tasks.py", "29", "30", {"stage", "report"}),
        ("shop/tasks.py", "31", "32", {"report"}),
        ("shop/tasks.py", "37", "38", {"made"}),
        ("shop/prices.py", "11", "12", set()),
        ("shop/tasks.py", '"""Stages."""', '"""Other words."""  # and a comment\n\n', set()),
    ],
)
def test_an_edit_changes_only_the_tasks_that_reach_it(file, old, new, changed, monkeypatch):
    Path("shop").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    before = fingerprints()
    Path(file).write_text(FILES[file].replace(old, new))
    assert {task for task, now in fingerprints().items() if now != before[task]} == changed


def test_a_class_with_no_source_file_is_known_by_its_bytecode():
    def typed_in(result):
        scope = {"__name__": "notebook"}
        exec(f"class Cell:\n    def build(self):\n        return {result}", scope)
        return task_code.code_of(scope["Cell"]).digest

    assert typed_in(1) == typed_in(1) != typed_in(2)
