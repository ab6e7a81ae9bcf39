"""Counts the lines that were not understood, so that no error is missed in silence."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import etl
from etl import duck
from etl.logs.collect import discovery
from etl.logs.collect.raw_layer import Stream
from etl.logs.formats.envelopes import storable
from etl.logs.parse import fingerprints
from etl.logs.parse.multiline import Unread
from etl.logs.report import daily
from etl.stage import write_csv

# For each reason, what the lines are and what to do about them.
REASONS = {
    "layout": (
        "lines that look like errors and were not understood",
        "Describe them in logs.patterns or logs.levels, or name them in logs.harmless.",
    ),
    "undated": (
        "errors with no date in or before them, which were not loaded",
        "Add the date to the logger's format, or add the file to logs.exclude.",
    ),
    "time": (
        "errors whose time is unreadable or in the future, which have no day",
        "See logs.time_formats, or name them in logs.harmless.",
    ),
    "encoding": (
        "errors with bytes that are not of the encoding in logs.encoding",
        'Set it to the one that the log is in, such as "cp1252".',
    ),
}
_SAMPLES_PER_LOG = 10
_SETTLED = "settled"


class Tally:
    """By log, as JSON: a count and the first few lines for each reason.

    Those at the open end of a file are kept apart, since its next bytes may explain them.
    """

    def __init__(self, earlier: Mapping[str, Any]) -> None:
        self.logs: dict[str, Any] = copy.deepcopy(dict(earlier))

    def add(self, log: str, stream: Stream, lines: Iterable[Unread], part: str = _SETTLED) -> None:
        for line in lines:
            blank = {"source": stream.place, "log": stream.log, "parts": {}}
            counts = self.logs.setdefault(log, blank)["parts"].setdefault(part, {})
            found = counts.setdefault(line.reason, {"count": 0, "samples": []})
            found["count"] += 1
            if len(found["samples"]) < _SAMPLES_PER_LOG:
                text = etl.printable(fingerprints.without_sessions(line.text))
                found["samples"].append([stream.filename, line.line, text])

    def set_open_end(self, log: str, stream: Stream, lines: Iterable[Unread]) -> None:
        self.logs.get(log, {}).get("parts", {}).pop(str(stream.number), None)
        self.add(log, stream, lines, str(stream.number))


def samples(logs: Mapping[str, Any], exclude: Sequence[str]) -> Iterator[dict[str, Any]]:
    """The rows of the report. Each has the number of such lines in its log."""
    for _, log in sorted(logs.items()):
        if discovery.matches(log["log"], [pattern.rpartition("/")[2] for pattern in exclude]):
            continue
        for reason in REASONS:
            found = [part[reason] for part in log["parts"].values() if reason in part]
            count = sum(part["count"] for part in found)
            for filename, line, text in (sample for part in found for sample in part["samples"]):
                yield {
                    "source": log["source"],
                    "log": log["log"],
                    "reason": reason,
                    "lines_in_log": count,
                    "filename": filename,
                    "line": line,
                    "text": text,
                }


def checks(rows: Sequence[Mapping[str, Any]], report: str) -> list[dict[str, Any]]:
    """A result for each reason, in the form that `etl status` shows. A failed one is printed."""
    results = []
    for reason, (lines, remedy) in REASONS.items():
        found = [row for row in rows if row["reason"] == reason]
        count = sum({(row["source"], row["log"]): row["lines_in_log"] for row in found}.values())
        results.append({"check": lines, "action": "warn", "failed": count, "passed": not count})
        if count:
            first = "{filename}, line {line}: {text}".format_map(found[0])
            etl.log.warning(
                "Found %s: %d.\n    %s\n  See %s. %s", lines, count, first, report, remedy
            )
    return results


def write_report(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    columns = ["source", "log", "reason", "lines_in_log", "filename", "line", "text"]
    cells = {name: [storable(str(row[name])) for row in rows] for name in columns}
    lists = (f"unnest({duck.literal(texts)}::VARCHAR[]) AS {name}" for name, texts in cells.items())
    write_csv(daily.labelled(f"SELECT {', '.join(lists)}"), path)
