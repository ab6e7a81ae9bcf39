import gzip
import json
import os
import re
import shutil
import sys
from datetime import date
from pathlib import Path

import pytest

from etl import EtlError
from etl.logs import ErrorReport, probes
from etl.logs.collect import raw_layer
from etl.logs.report import alerting
from tests.logs.support import (
    TRACE,
    append,
    compress,
    errors,
    line,
    lines,
    load,
    read_report,
    report,
    rows,
)
from tests.support.running import attempt, build, command, free_port
from tests.support.smtp import Mailbox, attachments_of, text_of

LUIGI = ("luigi", "--module", "etl.logs", "ErrorReport")
FIRST, SECOND = "2026-03-01", "2026-03-02"


def failure(source):
    result = attempt(ErrorReport(source=str(source)))
    assert not result.ok
    return result.error


def days_built(result):
    return sorted(str(task.day) for task in result.tasks if task.task_family == "DayErrors")


def test_the_whole_way_with_sshd_postgres_and_smtp(folder, ssh, postgres_url, mailbox, monkeypatch):
    monkeypatch.setenv("ETL_LOGS__WAREHOUSE", postgres_url)
    session = "c2Vzc2lvbg+/AAA="
    start = f"[[]] 01 Mar 2026/10:00:00,000 ERROR SessionId : {session} [shop] a.B - Error : "
    append(folder / "shop.log", f"{start}Cart of {session} is lost\n" * 3)
    append(folder / "jobs.out", line("Rare; JSESSIONID=0A1B2C") + TRACE)
    (folder / "notes.txt").write_text("No log")
    output = command(*LUIGI, "--source", ssh.url(folder), "--workers", 2)

    assert output.count("built     FetchLog(") == 2
    assert rows("filename, session_id") == [("jobs.out", None), *[("shop.log", session)] * 3]
    assert not Path("data/warehouse.duckdb").exists()
    assert [row["occurrence"] for row in read_report(FIRST, "stats")] == ["3", "1"]
    [message] = mailbox.messages
    assert text_of(message).split("\n")[:2] == [FIRST, "      3 x (new) Cart of *** is lost"]
    files = attachments_of(message)
    assert {name: text.count(b"\n") for name, text in files.items()} == {
        "error_logs.csv": 5,
        "error_stats.csv": 3,
    }
    sent = f"{text_of(message)} {files}"
    assert not [secret for secret in (session, "0A1B2C", "session_id") if secret in sent]

    assert "built " not in command(*LUIGI, "--source", ssh.url(folder))
    assert len(mailbox.messages) == 1


def test_reports(folder, warehouse_url):
    append(folder / "app.log", line("Order 1 lost", at=f"{FIRST} 23:59:59"))
    for time, message in [("09", "=1+1"), ("10", "Order 3 lost"), ("11", "Order 2 lost")]:
        append(folder / "app.log", line(message, at=f"{SECOND} {time}:00:00"))
    report(folder)
    assert [list(row.values())[:5] for row in read_report(SECOND, "stats")] == [
        ["Order 3 lost", "2", f"{SECOND} 10:00:00", f"{SECOND} 11:00:00", "false"],
        ["'=1+1", "1", f"{SECOND} 09:00:00", f"{SECOND} 09:00:00", "true"],
    ]
    logged = [(row["line"], row["error"]) for row in read_report(SECOND, "logs")]
    assert logged == [("2", "'=1+1"), ("3", "Order 3 lost"), ("4", "Order 2 lost")]


def test_only_the_days_that_change_are_written(folder):
    append(folder / "app.log", line("a") + line("b", at=f"{SECOND} 10:00:00"))
    assert days_built(report(folder)) == [FIRST, SECOND]
    append(folder / "app.log", line("c", at=f"{SECOND} 11:00:00"))
    assert days_built(report(folder)) == [SECOND]
    append(folder / "app.log", line("d", "INFO", at=f"{SECOND} 12:00:00"))
    assert days_built(report(folder)) == []
    # An older archive turns up, after which the group is no longer new on the second day.
    append(folder / "app.log.1", line("b"))
    assert days_built(report(folder)) == [FIRST, SECOND]
    assert days_built(build(ErrorReport(date=date(2026, 3, 1)))) == [FIRST]


def test_another_time_zone_moves_errors_and_empties_the_day_they_left(folder, monkeypatch):
    append(folder / "app.log", line("a", at=f"{FIRST}T23:00:00Z"))
    report(folder)
    monkeypatch.setenv("ETL_LOGS__TIMEZONE", "Asia/Tokyo")
    report(folder)
    assert (len(read_report(FIRST, "logs")), len(read_report(SECOND, "logs"))) == (0, 1)


def test_a_log_with_no_errors(folder, warehouse_url):
    append(folder / "app.log", line("Fine", "INFO"))
    (folder / "empty.log").touch()
    assert days_built(report(folder)) == errors() == []


def test_an_alert_is_sent_once_for_a_group_and_day(folder, mailbox, monkeypatch):
    log = folder / "app.log"
    append(log, lines("Order 1 lost", "Order 2 lost", "b", "b"))
    report(folder)
    assert mailbox.messages == []
    append(log, lines("Order 3 lost", "b"))
    report(folder)
    append(log, line("b"))
    report(folder)
    assert [message["Subject"] for message in mailbox.messages] == [
        "Log monitor: 2 errors seen 3 or more times in a day"
    ]

    # Another parser gives other fingerprints, in a table that is built anew.
    monkeypatch.setenv("ETL_LOGS__PATTERNS", r"(?P<time>\S+ \S+) (?P<level>\w+) (?P<message>.*)")
    assert "LoadErrors" in report(folder).built
    assert len(mailbox.messages) == 1
    append(log, lines(*"bbb", at=f"{SECOND} 10:00:00"))
    report(folder)
    assert text_of(mailbox.messages[1]).split("\n")[0] == SECOND


def test_a_failed_delivery_is_tried_again_where_it_failed(folder, mailbox, monkeypatch):
    append(folder / "app.log", lines(*"aaa"))
    mailbox.refusing = True
    assert "not delivered" in failure(folder)
    assert len(read_report(FIRST, "logs")) == 3
    mailbox.refusing = False
    monkeypatch.setenv("ETL_ALERTS__URLS", json.dumps([mailbox.url, Mailbox().url]))
    for _ in range(2):
        assert "entry 2 of alerts.urls" in failure(folder)
    assert len(mailbox.messages) == 1
    append(folder / "app.log", lines(*"bbb"))
    failure(folder)
    other = mailbox.url.replace("team@", "other@")
    monkeypatch.setenv("ETL_ALERTS__URLS", json.dumps([mailbox.url, other]))
    report(folder)
    assert [message["To"] for message in mailbox.messages] == [
        "team@example.org",
        "team@example.org",
        "other@example.org",
    ]
    assert [text_of(message).count(" x ") for message in mailbox.messages] == [1, 1, 2]


def test_dropping_a_broken_destination_repeats_nothing(folder, mailbox, monkeypatch):
    append(folder / "app.log", lines(*"aaa"))
    monkeypatch.setenv("ETL_ALERTS__URLS", json.dumps([Mailbox().url, mailbox.url]))
    assert "entry 1 of alerts.urls" in failure(folder)
    monkeypatch.setenv("ETL_ALERTS__URLS", mailbox.url)
    report(folder)
    assert len(mailbox.messages) == 1


def test_a_report_too_large_to_attach_is_left_out(folder, mailbox, monkeypatch):
    monkeypatch.setattr(alerting, "MAX_ATTACHMENT_BYTES", 1000)
    append(folder / "app.log", line("a") * 50)
    report(folder)
    assert list(attachments_of(mailbox.messages[0])) == ["error_stats.csv"]
    assert "error_logs.csv is too large" in text_of(mailbox.messages[0])


def test_with_no_destination_the_summary_is_printed(folder, capsys):
    append(folder / "app.log", lines(*"aaa"))
    report(folder)
    assert "3 x (new) a\n" in capsys.readouterr().out


def test_bad_logs_fail_the_run_and_hold_back_nothing(folder, mailbox, monkeypatch):
    append(folder / "good.log", lines(*"aaa"))
    append(folder / "odd.log", "E|01.03.2026 10:00|error|b\n")
    (folder / "gone.log").symlink_to("nowhere")
    (folder / "good.log.1").symlink_to("nowhere")
    message = failure(folder)
    assert "layout of odd.log is unknown" in message
    assert "E|01.03.2026 10:00|error|b" in message
    assert "Cannot read gone.log" in message
    assert (errors(), len(mailbox.messages)) == ([*"aaa"], 1)
    append(folder / "good.log", line("c"))
    assert "odd.log" in failure(folder)
    assert errors() == [*"aaac"]

    monkeypatch.setenv("ETL_LOGS__EXCLUDE", '["gone.log", "good.log.1"]')
    monkeypatch.setenv("ETL_LOGS__PATTERNS", r"E\|(?P<time>.*)\|(?P<level>.*)\|(?P<message>.*)")
    assert "layout of odd.log" in failure(folder)
    monkeypatch.setenv("ETL_LOGS__TIME_FORMATS", "%d.%m.%Y %H:%M")
    report(folder)
    assert errors() == [*"aaabc"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"name": "no log"}', "is unknown"),
        (b"2026-03-01 10:00:00 No level\n", "is unknown"),
        ((line("a", "INFO") + line("b")).replace("\n", "\r"), "end in CR alone"),
        (b"WARNING:root:a\nERROR:root:b\n", "have no date"),
        (b"10:00:00.000 [main] ERROR a.B -- a\n", "have no date"),
        ("Banner\nERROR:root:early\n" + line("a", "INFO"), "ERROR:root:early"),
    ],
)
def test_an_unread_file_never_passes_for_a_clean_one(folder, content, cause):
    append(folder / "app.json", content)
    assert cause in failure(folder)


def test_a_host_that_is_down_holds_back_no_other(folder, ssh, monkeypatch):
    append(folder / "app.log", line("a"))
    down = f"sftp://127.0.0.1:{free_port()}/var/log"
    sources = [down, ssh.url(folder), ssh.url(f"{folder}/../logs/app.log")]
    monkeypatch.setenv("ETL_LOGS__SOURCE", json.dumps(sources))
    assert "Connection refused" in attempt(ErrorReport()).error
    assert errors() == ["a"]
    assert probes()[sources[1]]() == "app.log"
    with pytest.raises(EtlError, match="Connection refused"):
        probes()[down]()


def test_named_files_and_patterns(folder, monkeypatch):
    for name in ("messages", "messages.1", "web/APP.LOG", "web/other.txt", "top.log"):
        (folder / name).parent.mkdir(exist_ok=True)
        append(folder / name, line(name))
    monkeypatch.setenv("ETL_LOGS__FILES", '["messages", "*/*.log", "absent.log"]')
    assert "has no absent.log" in failure(folder)
    assert errors() == ["messages", "messages.1", "web/APP.LOG"]
    assert "top.log" in load(folder / "t*.log")


def test_a_log_is_the_same_however_it_is_reached(folder, monkeypatch):
    (folder / "web").mkdir()
    (folder / "current").symlink_to("web")
    append(folder / "web/app.log", line("a"))
    assert load(folder / "*/*.log") == load(folder / "web") == ["a"]
    monkeypatch.setenv("ETL_LOGS__FILES", "*/*.log")
    assert load(folder) == ["a"]


@pytest.mark.parametrize("over_sftp", [False, True])
def test_a_moved_folder_is_not_counted_again(folder, tmp_path, request, over_sftp):
    def source(path):
        pattern = f"{path}/*/*.log"
        return request.getfixturevalue("ssh").url(pattern) if over_sftp else pattern

    for host in ("web1", "web2"):
        (folder / host).mkdir()
        append(folder / host / "app.log", line(f"{host} a"))
    assert load(source(folder)) == ["web1 a", "web2 a"]
    folder = folder.rename(tmp_path / "second")
    (folder / "web1").rename(folder / "web3")
    assert load(source(folder)) == ["web1 a", "web2 a"]

    folder = folder.rename(tmp_path / "third")
    append(folder / "web2/app.log", line("web2 b"))
    (folder / "web2/app.log").rename(folder / "web2/app.log.1")
    append(folder / "web2/app.log", line("web2 c"))
    assert load(source(folder)) == ["web1 a", "web2 a", "web2 b", "web2 c"]
    command("etl", "verify")


def test_a_log_that_was_moved_and_compressed_is_not_counted_again(folder, tmp_path):
    append(folder / "app.log", line("a"))
    load(folder)
    folder = folder.rename(tmp_path / "second")
    (folder / "app.log.1.gz").write_bytes(gzip.compress((line("a") + line("b")).encode()))
    (folder / "app.log").write_text(line("c"))
    assert load(folder) == ["a", "b", "c"]


@pytest.mark.parametrize("record", ['{"level": "error", "msg": "a"}', "msg=a level=error"])
def test_a_file_of_records_with_no_time_is_refused_for_that(folder, record):
    append(folder / "app.log", record + "\n")
    assert "The lines of app.log have no date" in failure(folder)


def test_a_json_array_is_refused_rather_than_read_without_its_first_record(folder):
    record = json.dumps({"time": f"{FIRST}T10:00:00Z", "level": "error", "msg": "a"})
    append(folder / "app.json", f"[{record},\n{record}]\n")
    assert "The layout of app.json is unknown" in failure(folder)


@pytest.mark.parametrize("order", ["logs archive", "archive logs"])
def test_a_new_log_may_take_the_place_of_one_that_moved(folder, order, monkeypatch):
    append(folder / "app.log", line("a"))
    load(folder)
    append(folder / "app.log", line("b"))
    folder.rename("archive")
    folder.mkdir()
    append(folder / "app.log", line("c"))
    for source in order.split():
        load(source)
    merged = rows()
    assert errors() == ["a", "b", "c"]
    monkeypatch.setenv("ETL_FORCE", "LoadErrors")
    load(folder)
    assert rows() == merged


def test_rotation_into_another_folder(folder, monkeypatch):
    monkeypatch.setenv("ETL_LOGS__FILES", '["*.log", "*/*.log"]')
    (folder / "old").mkdir()
    for turn in range(3):
        append(folder / "app.log", line(f"{turn} early"))
        load(folder)
        append(folder / "app.log", line(f"{turn} late"))
        compress(folder / "app.log", folder / f"old/app.log.{9 - turn}.gz")
    assert load(folder) == [f"{turn} {when}" for turn in range(3) for when in ("early", "late")]


def test_a_twin_in_a_folder_of_its_own_is_another_log(folder, tmp_path):
    append(folder / "app.log", line("a"))
    load(folder)
    assert load(shutil.copytree(folder, tmp_path / "twin")) == ["a", "a"]


def test_session_ids_are_left_out_however_they_are_labelled(folder, mailbox):
    messages = [
        "Invalid session 5F3AHUSH0D",
        "Cookie: sid=HUSH; connect.sid=s%3AHUSH",
        "Session ID:  HUSH",
        "session_id => HUSH",
        "Session[HUSH] expired",
        "sessionId is HUSH",
        r"Body {\"sessionId\":\"HUSH\"}",
        "Session expired inside the shop",
    ]
    append(folder / "app.log", lines(*messages) * 3)
    report(folder)
    [message] = mailbox.messages
    assert "HUSH" not in f"{text_of(message)} {attachments_of(message)}"
    assert messages[-1] in text_of(message)


def test_odd_names_stay_in_the_data_folder(folder, ssh, tmp_path):
    odd = [
        "a b;$(x)'.log",
        "-rf..\\..\\x.log",
        "é" * 120 + ".log",
        "[1]%2f..%2f.log",
        "A.log",
        "a.log",
    ]
    for name in odd:
        append(folder / name, line("a"))
    load(ssh.url(folder))
    assert {name for (name,) in rows("filename")} == set(odd)
    assert len(list(tmp_path.glob("data/raw/logs/*/bytes/*.zst"))) == len(odd)


@pytest.mark.skipif(sys.platform == "darwin", reason="its disks refuse such names")
def test_a_name_that_is_not_utf8(folder, ssh):
    append(folder / os.fsdecode(b"caf\xe9.log"), line("a"))
    command(*LUIGI, "--source", folder)
    assert rows("filename, error") == [("caf?.log", "a")]
    assert "has a name that is not UTF-8" in failure(ssh.url(folder))


def test_what_the_server_has_deleted_stays_and_fills_another_warehouse(folder, monkeypatch):
    append(folder / "old.log", line("a"))
    load(folder)
    (folder / "old.log").unlink()
    append(folder / "new.log", line("b"))
    before = load(folder)
    shutil.rmtree(folder)
    monkeypatch.setenv("ETL_WAREHOUSE", "duckdb:///other.duckdb")
    build(ErrorReport(date=date(2026, 3, 1)))
    assert errors() == before
    assert len(before) == 2


def test_a_newer_format_is_refused(folder, tmp_path):
    append(folder / "app.log", line("a"))
    load(folder)
    [manifest] = tmp_path.glob("data/raw/logs/*/bytes/*.batch")
    content = json.loads(manifest.read_text())
    content["cursor"]["format"] = raw_layer.FORMAT + 1
    manifest.write_text(json.dumps(content))
    manifest.with_name(".index").unlink()
    assert "Upgrade etl" in failure(folder)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Give --source FOLDER"),
        (["--source", "sftp://me:hunter2@127.0.0.1:1/logs"], "logs.ssh.password"),
        (["--source", "nowhere/logs"], "Cannot list nowhere/logs"),
        (["--source", "."], "has no file that matches *.log"),
    ],
)
def test_mistakes_get_a_sentence(arguments, cause, tmp_path):
    output = command(*LUIGI, *arguments, code=None)
    assert cause in output
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert "Traceback" not in output
    assert b"hunter2" not in output.encode() + stored


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("SOURCE", "sftp://me:hun/ter@2@web1.invalid/logs", "must not hold a password"),
        ("SOURCE", "me@web1.invalid:/var/log", "should be written as sftp://"),
        ("TIMEZONE", "Mars", "time zone"),
        ("EXCEPTION_LEVELS", "LOUD", "level below ERROR"),
        ("PATTERNS", "(?P<time>.*", "RE2"),
        ("PATTERNS", "(?P<time>.*)", "needs the groups time and level"),
        ("TIME_FORMATS", "%H:%M", "should hold a day"),
        ("LEVELS", '{"X": "LOUD"}', "should be a level"),
        ("ENCODING", "utf-16", "keeps ASCII"),
        ("ENCODING", "martian", "keeps ASCII"),
    ],
)
def test_bad_settings(key, value, cause, monkeypatch):
    monkeypatch.setenv(f"ETL_LOGS__{key}", value)
    with pytest.raises(EtlError, match=cause):
        probes()


def test_a_run_with_nothing_new_imports_nothing_heavy(folder):
    append(folder / "app.log", line("a"))
    report(folder)
    imports = command(*LUIGI, "--source", folder, env={"PYTHONPROFILEIMPORTTIME": 1})
    assert "etl.logs.tasks" in imports
    assert not re.findall(r"\b(?:pyarrow|pandas|numpy|paramiko|apprise)$", imports, re.MULTILINE)


def test_only_the_settings_of_parsing_parse_the_logs_again(folder, monkeypatch):
    append(folder / "app.log", lines(*"aa"))
    report(folder)
    for key, value in [("THRESHOLD", "2"), ("SOURCE", "elsewhere"), ("SSH__AGENT", "false")]:
        monkeypatch.setenv(f"ETL_LOGS__{key}", value)
        built = report(folder).built
        assert ("LoadErrors" in built, "SendErrorAlert" in built) == (False, key == "THRESHOLD")
    monkeypatch.setenv("ETL_LOGS__TIMEZONE", "Asia/Tokyo")
    assert "LoadErrors" in report(folder).built
