"""Invented log lines, and ways to read what the pipeline made of them."""

import csv
import gzip
from pathlib import Path

import etl
from etl.logs import ErrorReport, LoadErrors
from etl.logs.events import Parser, Scanner
from etl.logs.settings import LogSettings
from tests.support.running import build

TRACE = "java.io.IOException: Broken pipe\n\tat a.B.c(B.java:1)\n\tat a.B.d(B.java:2)"


def line(message, level="ERROR", at="2026-03-01 10:00:00,000"):
    return f"{at} {level} [main] shop.Orders: {message}\n"


def lines(*messages, **fields):
    return "".join(line(message, **fields) for message in messages)


def append(path, text):
    with Path(path).open("ab") as file:
        file.write(text if isinstance(text, bytes) else text.encode())


def compress(path, to):
    to.write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()


def parse(*blocks, **settings):
    scanner = Scanner(Parser(LogSettings(**settings)))
    blocks = [block if isinstance(block, bytes) else block.encode() for block in blocks]
    return [event for block in blocks for event in scanner.feed(block)] + scanner.open_events()


def rows(columns="*"):
    found = etl.Warehouse.of("logs").query(f"SELECT {columns} FROM log_errors").to_pylist()
    return sorted((tuple(row.values()) for row in found), key=repr)


def errors():
    return sorted(error for (error,) in rows("error"))


def load(source):
    build(LoadErrors(source=str(source)))
    return errors()


def report(source, **options):
    return build(ErrorReport(source=str(source), **options))


def read_report(day, name):
    with Path("data/reports/logs", day, f"error_{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))
