"""Invented log lines, and ways to read what the pipeline made of them."""

import csv
import gzip
from datetime import UTC, datetime
from pathlib import Path

import etl
from etl.logs import ErrorReport, LoadErrors
from etl.logs.parse.line_parser import LineParser
from etl.logs.parse.look_back import FileDates
from etl.logs.parse.scanner import Scanner
from etl.logs.settings import LogSettings
from tests.support.running import build

WRITTEN = datetime(2026, 6, 1, tzinfo=UTC)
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


def scan(*blocks, **settings):
    """The errors and the unread lines of a file that was written and fetched on 1 June 2026."""
    scanner = Scanner(LineParser(LogSettings(**settings)))
    scanner.dates = FileDates(WRITTEN, WRITTEN)
    blocks = [block if isinstance(block, bytes) else block.encode() for block in blocks]
    found = [event for block in blocks for event in scanner.feed(block)]
    last, unread = scanner.open_end()
    return sorted(found + last, key=lambda event: event.offset), sorted(
        scanner.take_unread() + unread
    )


def parse(*blocks, **settings):
    return scan(*blocks, **settings)[0]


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
