import csv
from pathlib import Path

import pyarrow

from etl.stage import write_csv


def written():
    with Path(".out.tmp").open(newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file))


def test_formulas_become_text_and_all_else_is_unchanged():
    risky = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "  =1", "\uff1d1"]
    safe = ["a=1", "-5", 'say "x",\n=1', "é"]
    table = pyarrow.table({"=name": risky + safe, "n": [-1] * 12})
    assert write_csv(table, ".out.tmp") == 12
    assert written() == [
        ["'=name", "n"],
        *([f"'{text}", "-1"] for text in risky),
        *([text, "-1"] for text in safe),
    ]


def test_a_query_keeps_its_order_and_an_empty_one_its_header():
    write_csv("SELECT '=x'::ENUM('=x') AS e, range AS n FROM range(2) ORDER BY n DESC", ".out.tmp")
    assert written() == [["e", "n"], ["'=x", "1"], ["'=x", "0"]]
    write_csv("SELECT 1 AS a WHERE false", ".out.tmp")
    assert written() == [["a"]]
