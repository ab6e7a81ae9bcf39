"""What is not understood is said, and what is old is not said again."""

import csv
import os
import tarfile
from datetime import UTC, datetime
from pathlib import Path

import pytest

from etl.logs import ErrorReport
from tests.logs.support import append, errors, line, lines, report, rows
from tests.support.running import REPOSITORY, attempt, build, command
from tests.support.smtp import attachments_of, text_of

pytestmark = pytest.mark.slow

OWN = r"(?P<level>\w+) at (?P<time>\S+ \S+): (?P<message>.*)"


def odd(message, day="2026-03-01"):
    return f"ERROR at {day} 10:00: {message}\n"


def unread():
    with Path("data/reports/logs/unread_lines.csv").open(newline="") as file:
        return [
            (r["reason"], r["lines_in_log"], r["line"], r["text"]) for r in csv.DictReader(file)
        ]


def test_unread_lines_warn_until_they_are_explained(folder, monkeypatch):
    monkeypatch.setenv("ETL_LOGS__SOURCE", str(folder))
    append(log := folder / "app.log", line("Up", "INFO") + odd("a") + odd("b sid=HUSH"))
    report(folder)
    assert unread() == [
        ("layout", "2", "2", odd("a").strip()),
        ("layout", "2", "3", odd("b sid=***").strip()),
    ]
    append(log, line("c") + line("Up", "INFO") + odd("d")[:-3])
    report(folder)
    append(log, " d\n" + line("Up", "INFO"))
    report(folder)
    command("etl", "run", "logs")
    assert "were not understood: 3 failed" in command("etl", "status")

    monkeypatch.setenv("ETL_LOGS__PATTERNS", OWN)
    command("etl", "run", "logs")
    assert (unread(), errors()) == ([], ["a", "b sid=HUSH", "c", "d"])
    assert "not understood" not in command("etl", "status")


def test_an_excluded_log_no_longer_warns(folder, monkeypatch):
    append(folder / "app.log", line("a"))
    append(folder / "odd.log", "ERROR:root:b\n")
    assert not attempt(ErrorReport(source=str(folder))).ok
    assert unread() == [("undated", "1", "1", "ERROR:root:b")]
    monkeypatch.setenv("ETL_LOGS__EXCLUDE", "odd.log")
    report(folder)
    assert unread() == []


def test_another_encoding(folder, monkeypatch):
    append(folder / "app.log", line("Größe €").encode("cp1252"))
    append(folder / "wide.log", line("Über").encode("utf-16"))
    report(folder)
    assert [reason for reason, *_ in unread()] == ["encoding"]
    monkeypatch.setenv("ETL_LOGS__ENCODING", "cp1252")
    report(folder)
    assert (errors(), unread()) == (["Größe €", "Über"], [])
    append(folder / "odd.log", "Größe\n")
    assert "set logs.encoding" in attempt(ErrorReport(source=str(folder))).error


def test_a_time_with_no_year_takes_it_from_the_files_date(folder):
    append(
        folder / "app.log", "E1231 23:59:59.000000 1 a.go:1] a\nE0101 00:00:01.000000 1 a.go:1] b"
    )
    os.utime(folder / "app.log", (datetime(2024, 1, 5, tzinfo=UTC).timestamp(),) * 2)
    report(folder)
    assert [str(day) for (day,) in rows('"day"')] == ["2023-12-31", "2024-01-01"]


def test_a_wrong_date_makes_no_day(folder):
    append(folder / "app.log", line("a") + line("b", at="2962-03-01 10:00:00"))
    report(folder)
    assert [path.name for path in Path("data/reports/logs").glob("2*")] == ["2026-03-01"]
    assert (errors(), [reason for reason, *_ in unread()]) == (["a", "b"], ["time"])


@pytest.fixture
def today(monkeypatch):
    """Today's date, in a time zone where it is about noon, so that no test runs into midnight."""
    now = datetime.now(UTC)
    monkeypatch.setenv("ETL_LOGS__TIMEZONE", f"Etc/GMT{now.hour - 12:+d}")
    return str(now.date())


def test_a_change_of_parsing_alerts_only_on_what_is_new(folder, mailbox, monkeypatch, today):
    up = line("Up", "INFO")
    append(log := folder / "app.log", lines(*"aaa") + up + odd("old") * 3 + odd("now", today) * 3)
    append(log, up + odd("late") * 2)
    report(folder)
    append(log, odd("late"))
    monkeypatch.setenv("ETL_LOGS__PATTERNS", OWN)
    report(folder)
    append(log, line("b"))
    report(folder)
    append(log, odd("old"))
    report(folder)
    listed = [
        [one.split()[-1] for one in text_of(m).split("\n") if " x " in one]
        for m in mailbox.messages
    ]
    assert listed == [["a"], ["now", "late"], ["old"]]


def test_a_group_of_today_that_is_regrouped_is_not_announced_again(
    folder, mailbox, monkeypatch, today
):
    at = f"{today} 00:00:00"
    append(folder / "app.log", line("a", "WARN", at) + lines(*"aaa", at=at))
    report(folder)
    monkeypatch.setenv("ETL_LOGS__PATTERNS", r"(?P<time>\S+ \S+) (?P<level>\w+) (?P<message>.*)")
    monkeypatch.setenv("ETL_LOGS__LEVELS", '{"WARN": "ERROR"}')
    report(folder)
    assert (len(errors()), len(mailbox.messages)) == (4, 1)


@pytest.mark.parametrize("regrouped", [False, True])
def test_an_upgrade_alerts_on_nothing(regrouped, monkeypatch, capsys):
    with tarfile.open(REPOSITORY / "tests/whole/stored/formats-1.tar.xz") as packed:
        packed.extractall(filter="data")
    monkeypatch.setenv("ETL_OFFLINE", "1")
    before = rows("filename, line, occurred_at, module, error, exception, trace, fingerprint")
    if regrouped:
        # As a release would that finds more errors in the same bytes.
        monkeypatch.setenv("ETL_LOGS__LEVELS", '{"INFO": "ERROR"}')
    assert "LoadErrors" in build(ErrorReport()).built
    after = rows("filename, line, occurred_at, module, error, exception, trace, fingerprint")
    assert set(before) < set(after) if regrouped else before == after
    assert "Log monitor" not in capsys.readouterr().out


def test_nobodys_session_id_is_sent_even_with_no_label(folder, mailbox, warehouse_url):
    start = "[[]] 01 Mar 2026/10:00:00,000 {} SessionId : {} [shop] a.B - Error : {}\n"
    ids = ["hushhush", "SHVzaEh1c2g+/A==", "5F3A9C0D77E1B2A4C6D8", "k2j4h5g6f7d8s9a0q1w2e3r4"]
    append(folder / "app.log", start.format("ERROR", ids[0], "Rare"))
    append(folder / "app.log", start.format("INFO", ids[1], "Fine"))
    for other in ids:
        message = f"Http11NioProtocol lost /cart/7 of {other}, retries=3"
        append(folder / "app.log", start.format("ERROR", "b3du", message) * 3)
    report(folder)
    [message] = mailbox.messages
    assert not [one for one in ids if one in f"{text_of(message)} {attachments_of(message)}"]
    assert "Http11NioProtocol lost /cart/7 of ***, retries=3" in text_of(message)
