"""Reports the lines that were not understood, so that no error is missed in silence."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import etl
from etl import duck
from etl.logs.collect import discovery
from etl.logs.formats.envelopes import clean_json_text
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


def samples(logs: Mapping[str, Any], exclude: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield the rows of the report. Each also has the number of such lines in its log."""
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
    """Return a check result for each reason, for `etl status`. Log a warning for each failure."""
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
    cells = {name: [clean_json_text(str(row[name])) for row in rows] for name in columns}
    lists = (f"unnest({duck.literal(texts)}::VARCHAR[]) AS {name}" for name, texts in cells.items())
    write_csv(daily.labelled(f"SELECT {', '.join(lists)}"), path)
