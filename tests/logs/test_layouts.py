"""Layouts, envelopes and crashes. Every line here is invented."""

import itertools
import json
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etl.logs.formats.envelopes import ENVELOPES
from etl.logs.formats.json_and_logfmt import RECORDS
from etl.logs.formats.text_layouts import ENVELOPED, TEXT_LAYOUTS, UNDATED
from etl.logs.formats.times import read_time
from etl.logs.parse import prefilter, scanner
from tests.logs.support import TRACE, line, parse, scan

AT = datetime(2026, 3, 1, 10, 0, 5)
ISO = "2026-03-01T10:00:05Z"
TRACEBACK = 'Traceback (most recent call last):\n  File "job.py", line 9, in {}\nKeyError: 7'
UNCAUGHT, CAUGHT = TRACEBACK.format("<module>"), TRACEBACK.format("ship")


def in_docker(text):
    return json.dumps({"log": f"{text}\n", "stream": "stderr", "time": ISO}, separators=(",", ":"))


def in_journal(text, priority=6):
    fields = {"MESSAGE": text, "PRIORITY": str(priority), "SYSLOG_IDENTIFIER": "shop"}
    return json.dumps({"__REALTIME_TIMESTAMP": "1772359205000000", **fields})


WRAPPERS = {e.name: lambda text, e=e: e.sample.replace("TEXT", text) for e in ENVELOPES}
WRAPPERS |= {"json-file": in_docker, "journald": in_journal}
WRAPPERS["Compose with times"] = lambda text: f"web_1   | 2026-03-01T10:00:05.000111222Z {text}"


def wrapped(text, wrap):
    return "".join(f"{wrap(one)}\n" for one in text.removesuffix("\n").split("\n"))


def said(text, **options):
    found, unread = scan(text, **options)
    assert unread == []
    return [(event.error, event.exception) for event in found]


@pytest.mark.parametrize("layout", [*TEXT_LAYOUTS, *RECORDS], ids=lambda layout: layout.name)
def test_each_sample_alone_and_in_every_envelope(layout):
    before = line("Up", "INFO", AT) if layout in UNDATED else ""
    wrappers = [] if layout in ENVELOPED else [str, *WRAPPERS.values()]
    for wrap in [*wrappers, in_docker]:
        [event], unread = scan(wrapped(before + layout.sample, wrap))
        assert event.error == ("KeyError (Boom):" if "Rails with" in layout.name else "Boom")
        assert (event.occurred_at.replace(microsecond=0), unread) == (AT, [])


@pytest.mark.parametrize("layout", TEXT_LAYOUTS, ids=lambda layout: layout.name)
def test_an_error_needs_no_message(layout):
    sample = layout.sample.replace("Boom", "").replace("[] []", "").rstrip()
    assert len(parse(wrapped(sample, in_docker))) == 1


@pytest.mark.parametrize(
    ("layout", "errors", "others"),
    [
        (
            "[Sun Mar 01 10:00:05 2026] [core:{}] [pid 1] an error",
            "emerg alert crit error",
            "warn notice info debug trace1 trace8",
        ),
        ("[Sun Mar  1 10:00:05 2026] [{}] [client 192.0.2.1] ERROR", "error", "notice"),
        ("2026/03/01 10:00:05 [{}] 1#1: error", "emerg alert crit error", "warn notice info debug"),
        (
            "2026-03-01 11:00:05.000 CET [7] {}:  ERROR:  UPDATE a SET b = 'ERROR'",
            "ERROR FATAL PANIC FEHLER ОШИБКА",
            "DEBUG DEBUG2 LOG INFO NOTICE WARNING DETAIL HINT QUERY CONTEXT STATEMENT LOCATION",
        ),
        ("2026-03-01 10:00:05 UTC:192.0.2.1(5):ann@shop:[7]:{}:  ERROR", "ERROR", "LOG"),
        (f"{ISO} 0 [{{}}] [MY-010116] [Server] error", "ERROR Error", "System Warning Note"),
        ("2026-03-01 10:00:05 3 [{}] InnoDB: error 28", "ERROR", "Warning Note"),
        (f'{{{{"t":{{{{"$date":"{ISO}"}}}},"s":"{{}}",  "msg":"error"}}}}', "F E", "W I D1 D5"),
        ("{}0301 10:00:05.000000  1 a.go:1] ERROR", "E F", "I W"),
        ("A, [2026-03-01T10:00:05 #1] {:>5} -- : error", "ERROR FATAL", "DEBUG INFO WARN ANY"),
        (
            "[01-Mar-2026 11:00:05 Europe/Zurich] PHP {}:  error",
            "Fatal_error Parse_error Recoverable_fatal_error",
            "Warning Notice Deprecated Strict_Standards",
        ),
        (
            "[2026-03-01 10:00:05] local.{}: error",
            "EMERGENCY ALERT CRITICAL ERROR",
            "WARNING NOTICE INFO DEBUG",
        ),
        ("2026-03-01 10:00:05 {}: Shop[0]\n      error", "fail crit", "trce dbug info warn"),
        (
            f'{{{{"Timestamp":"{ISO}","LogLevel":"{{}}","Message":"error"}}}}',
            "Error Critical",
            "Trace Debug Information Warning",
        ),
        (
            "01-Mar-2026 10:00:05.000 {} [main] a.B.c ERROR",
            "SEVERE GRAVE SCHWERWIEGEND 严重",
            "WARNING INFO CONFIG FINE FINEST INFOS AVERTISSEMENT 信息",
        ),
        ("Mar 01, 2026 10:00:05 AM a.ErrorValve run\n{}: error", "SEVERE GRAVE", "WARNING INFO"),
        ("[2026-03-01 10:00:05,000: {}/MainProcess] ERROR", "ERROR CRITICAL", "WARNING INFO"),
        (f"<{{}}>1 {ISO} web1 shop - - - Disk gone", "0 9 130 11", "12 14 191"),
        (
            f'{{{{"timestamp":"{ISO}","severityNumber":{{}},"body":"error"}}}}',
            "17 20 21 24",
            "1 9 16",
        ),
        (f'{{{{"time":"{ISO}","level":{{}},"msg":"error"}}}}', "50 60", "10 20 30 40"),
        ("2026-03-01 10:00:05.000 +00:00 [{}] An error", "ERR FTL", "VRB DBG INF WRN"),
    ],
)
def test_every_level_of_a_layout(layout, errors, others):
    for words, times in [(errors, [AT]), (others, [])]:
        for word in words.split():
            found, unread = scan(layout.format(word.replace("_", " ")))
            assert ([event.occurred_at for event in found], unread) == (times, []), word


@pytest.mark.parametrize("wrap", [str, *WRAPPERS.values()], ids=["none", *WRAPPERS])
def test_traces_are_read_inside_envelopes(wrap):
    text = f"{line('A')}{CAUGHT}\n{line('B')}second line\n{line('C')}\n{TRACE}\n"
    text += f"{line('Retrying after an error', 'INFO')}{CAUGHT}\n{line('Up', 'INFO')}{UNCAUGHT}\n"
    assert [(e.line, e.error, e.exception, e.trace) for e in parse(wrapped(text, wrap))] == [
        (1, "A", "KeyError", CAUGHT),
        (5, "B\nsecond line", None, None),
        (7, "C", "java.io.IOException", TRACE),
        (17, "KeyError: 7", "KeyError", UNCAUGHT),
    ]


def test_the_traces_of_services_that_write_at_once_stay_apart():
    web = wrapped(line("A") + CAUGHT, "web-1   | {}".format).splitlines(keepends=True)
    jobs = wrapped(line("B") + TRACE, "jobs-1  | {}".format).splitlines(keepends=True)
    found = parse("".join(itertools.chain(*zip(web, jobs, strict=True))))
    assert [(e.app, e.trace) for e in found] == [("web-1", CAUGHT), ("jobs-1", TRACE)]


def test_a_line_that_the_container_runtime_has_split_is_joined():
    record = json.dumps({"msg": "Boom", "time": ISO, "level": "error"})
    start, end = record[:-5], record[-5:]
    cri = f"{ISO} stdout P {start}\n{ISO} stderr F other\n{ISO} stdout F {end}\n"
    docker = in_docker(start).replace("\\n", "") + "\n" + in_docker(end)
    assert said(cri) == said(docker) == [("Boom", None)]


def test_syslog_lines_are_events_of_their_own_unless_they_are_a_trace():
    texts = [
        "error: No key",
        "Listening on port 22",
        "fatal: Gone#012" + TRACE.replace("\n", "#012"),
    ]
    log = "".join(f"Mar  1 10:00:05 web1 sshd[4]: {text}\n" for text in texts)
    assert said(log) == [("No key", None), ("Gone", "java.io.IOException")]
    journal = [in_journal("Disk gone", 3), in_journal("Up", 6), in_journal(UNCAUGHT, 3)]
    assert said("\n".join(journal)) == [("Disk gone", None), ("KeyError: 7", "KeyError")]


def test_a_traceback_long_after_an_error_is_another():
    later = wrapped(CAUGHT, "2026-03-01T11:00:00Z stderr F {}".format)
    found = parse(f"{ISO} stderr F {line('A')}{later}")
    assert [(e.error, e.occurred_at.hour) for e in found] == [("A", 10), ("KeyError: 7", 11)]


def test_a_line_of_opentelemetry_holds_many_records():
    def text(key, value):
        return {"key": key, "value": {"stringValue": value}}

    def record(number, body, *attributes):
        fields = {"severityNumber": number, "body": {"stringValue": body}}
        return {"timeUnixNano": "1772359205000000000", "attributes": attributes, **fields}

    logged = [record(17, "A", text("exception.type", "Gone")), record(9, "B"), record(21, "C")]
    resource = {"resource": {"attributes": [text("service.name", "shop")]}}
    resource["scopeLogs"] = [{"scope": {"name": "pay"}, "logRecords": logged}]
    first, second = parse(json.dumps({"resourceLogs": [resource]}))
    assert first[2:9] == (AT, "ERROR", "shop", "pay", None, "A", "Gone")
    assert (second.level, second.error, second.offset > first.offset) == ("FATAL", "C", True)


@pytest.mark.parametrize(
    ("text", "error", "exception"),
    [
        (
            '[2026-03-01 10:00:05] local.ERROR: No cart {"userId":4,"exception":"[object] (App\\\\'
            'Gone(code: 0): No cart at /a.php:8)\n[stacktrace]\n#0 /b.php(2): f()\n#1 {main}\n"}',
            "No cart",
            "App\\Gone",
        ),
        (
            "01-Mar-2026 10:00:05.000 SEVERE [main] a.B.c Threw\n\tjava.io.EOFException\n\t\tat B",
            "Threw",
            "java.io.EOFException",
        ),
        (
            "2026-03-01 10:00:05 fail: Shop[1]\n      No cart\n      Shop.Gone: 7\n        at B()",
            "No cart",
            "Shop.Gone",
        ),
        (
            "F, [2026-03-01T10:00:05 #1] FATAL -- :\n  \nShop::Gone (cart):\n  \na.rb:4:in 'show'",
            "Shop::Gone (cart):",
            "Shop::Gone",
        ),
        (
            "[01-Mar-2026 10:00:05 UTC] PHP Fatal error:  Uncaught Gone: 7\n"
            "Stack trace:\n#0 {main}",
            "Uncaught Gone: 7",
            "Gone",
        ),
    ],
)
def test_the_traces_of_frameworks(text, error, exception):
    [event], unread = scan(text)
    assert (event.error, event.exception, unread) == (error, exception, [])
    assert event.trace.endswith(text.rpartition("\n")[2])


@pytest.mark.parametrize(
    ("crash", "error", "exception"),
    [
        (UNCAUGHT, "KeyError: 7", "KeyError"),
        (f"{UNCAUGHT}\n\nDuring handling ...\n\n{CAUGHT[:-1]}8", "KeyError: 8", "KeyError"),
        (f"Exception in thread Thread-1:\n{CAUGHT}", "KeyError: 7", "KeyError"),
        (f'Exception in thread "main" {TRACE}', TRACE.split("\n")[0], "java.io.IOException"),
        ("Unhandled exception. A.XException: 7\n   at A.B()", "A.XException: 7", "A.XException"),
        ("panic: no cart\n\ngoroutine 1 [running]:\n\t/a.go:8", "panic: no cart", None),
    ],
)
@pytest.mark.parametrize(
    "before", [line("A", "INFO"), line("A", "WARN"), f"{line('A')}{CAUGHT}\n", ""]
)
def test_a_crash_is_an_error(before, crash, error, exception):
    *others, event = parse(f"{before}{crash}\n{line('Up', 'INFO')}")
    assert (event.level, event.error, event.exception) == ("ERROR", error, exception)
    assert (event.trace, event.occurred_at.day, len(others)) == (crash, 1, "ERROR" in before)


def test_spaces_at_the_ends_of_lines_and_split_accents_change_no_group():
    text = f"{line('Café')}\tjava.io.EOFException\n\t\tat B\n{line('Slow', 'WARN')}{UNCAUGHT}\n"
    other = text.replace("\n", " \n").replace("é", "e\u0301")
    assert said(other) == [("Café", "java.io.EOFException"), ("KeyError: 7", "KeyError")]


def test_a_traceback_that_was_logged_belongs_to_its_event():
    assert said(line("Slow", "WARN") + CAUGHT) == said(line("It failed", "INFO") + CAUGHT) == []
    assert said(line("Started", "INFO") + CAUGHT) == [("KeyError: 7", "KeyError")]
    assert said(f"{line('A')}{CAUGHT}\nERROR:shop:A\n{CAUGHT}") == [("A", "KeyError")]


@pytest.mark.parametrize(
    ("cut", "error"),
    [
        (line("Half a li", "INFO"), line("Boom", at=AT)),
        ("2026-03-01 10:00:05,000 IN", line("Boom", at=AT)),
        ("Loading...", "[2026-03-01 10:00:05] shop.ERROR: Boom"),
        (
            f'{{"time": "{ISO}", "level": "info", "msg": "Hal',
            json.dumps({"time": ISO, "level": "error", "msg": "Boom"}),
        ),
        (f'level=info ts={ISO} msg="Hal', f"level=error ts={ISO} msg=Boom"),
    ],
)
def test_an_error_that_is_glued_to_an_unfinished_line(cut, error):
    [event] = parse(cut.rstrip("\n") + error)
    assert (event.occurred_at, event.error) == (AT, "Boom")


@pytest.mark.parametrize(
    "text",
    [
        "2026-03-01 10:00:05 Job 7 ended with ERROR 3",
        "2026-03-01 10:00:05 Error opening the cart",
        "ERROR cart 7 is gone",
        "shop|01.03.2026 10.00|error|Boom",
        json.dumps({"when": ISO, "sev": "error", "what": "Boom"}),
        json.dumps({"time": ISO, "kind": "fatal", "msg": "Boom"}),
        json.dumps({"time": ISO, "level": "trouble", "msg": "Boom"}),
        f"ts={ISO} level=trouble msg=Boom",
        "TypeError: cart is undefined\n    at show (/a.js:1:2)",
        TRACE,
        "Mar  1 10:00:05 web1 kernel: shop[4]: segfault at 0",
        line("Cut off after a space " + line("Boom"), "INFO"),
    ],
)
def test_what_only_looks_like_an_error_is_counted(text):
    found, unread = scan(f"{line('Up', 'INFO')}{text.rstrip()}\n{line('Up', 'INFO')}")
    assert (found, [(one.line, one.reason) for one in unread]) == ([], [(2, "layout")])
    assert scan(f"{line('Up', 'INFO')}{text}", harmless=text.split("\n")[0][-12:]) == ([], [])


@pytest.mark.parametrize(
    "text",
    [
        line("An ERROR was avoided", "INFO"),
        line("", "INFO") + "Error starting the shop. Run it again with debug for more.",
        line("Slow query", "INFO") + "SELECT error FROM jobs WHERE state = 'ERROR'",
        line("Slow", "WARN") + f"{TRACE}\nCaused by: a.XException: ERROR: duplicate key",
        "2026-03-01 10:00:05 INFO The database said ERROR:  gone",
        "2026-03-01 10:00:05 GET /error took 5 ms, error=nil, 0 errors",
    ],
)
def test_what_is_understood_raises_no_doubt(text):
    assert scan(text) == ([], [])


def test_an_error_that_no_date_is_near_is_counted(monkeypatch):
    monkeypatch.setattr(scanner, "MAX_EVENT_BYTES", 100)
    found, unread = scan(line("Up", "INFO") + "ERROR:a:near\n" + "\n" * 100 + "ERROR:a:far\n")
    assert ([e.error for e in found], [u.reason for u in unread]) == (["near"], ["undated"])


@pytest.mark.parametrize(
    ("text", "written", "moment"),
    [
        ("Dec 31 23:59:59", (2027, 1, 2), "2026-12-31 23:59:59"),
        ("Jan  1 00:30:00", (2026, 12, 31), "2027-01-01 00:30:00"),
        ("0229 10:00:05.25", (2026, 6, 1), "2024-02-29 10:00:05.250000"),
        ("31.12. 10:00", (2027, 1, 2), "2026-12-31 10:00:00"),
        ("Mar 01, 2026 12:00:05 AM", (2026, 6, 1), "2026-03-01 00:00:05"),
        ("2026-03-01  9:00:05", (2026, 6, 1), "2026-03-01 09:00:05"),
        ("2026-03-01 10:00:05.000 +03", (2026, 6, 1), "2026-03-01 10:00:05+03:00"),
        ("03/01/2026 10:00:05", (2026, 6, 1), "None"),
    ],
)
def test_times(text, written, moment):
    assert str(read_time(text, ["%d.%m. %H:%M"], datetime(*written, tzinfo=UTC))) == moment


def test_a_time_in_the_future_gives_no_day():
    [event], [unread] = scan(line("A", at="2062-03-01 10:00:05"))
    assert (event.occurred_at, unread.reason) == (None, "time")


def test_a_users_own_levels():
    own = {"patterns": r"(?P<time>\S+ \S+) <(?P<level>\pL+|\d)> (?P<message>.*)"}
    text = "".join(f"{AT} <{word}> {word}\n" for word in ("Błąd", "9", "ok", "E", "info"))
    found, unread = scan(text, **own)
    assert ([event.error for event in found], [one.line for one in unread]) == (["E"], [1, 2, 3])
    found, unread = scan(text, **own, levels={"błąd": "error", "9": "fatal", "OK": "info"})
    assert ([event.level for event in found], unread) == (["ERROR", "FATAL", "ERROR"], [])
    assert said(line("A", "WARN"), levels={"WARN": "ERROR"}) == [("A", None)]


TEXTS = [layout.sample for layout in [*TEXT_LAYOUTS, *RECORDS]]
TEXTS += [line("A"), line("B", "INFO"), line("C", "WARN"), TRACE, CAUGHT, UNCAUGHT, "", "x"] * 8
TEXTS += ["ERROR here", "panic: x", "2026-03-01 10:00:05 no level", f"{ISO} stderr P ERR"] * 3


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from(TEXTS), st.sampled_from([str] * 9 + [*WRAPPERS.values()])),
        min_size=5,
        max_size=25,
    ),
    st.sets(st.integers(0, 3000), max_size=4),
    st.sampled_from([300, 1 << 20]),
)
def test_neither_skimming_nor_blocks_change_the_result(pieces, cuts, reach):
    data = "".join(wrapped(*piece) for piece in pieces).encode()
    blocks = [data[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scanner, "MAX_EVENT_BYTES", reach)
        skimmed = scan(*blocks)
        patch.setattr(prefilter, "_hints", lambda *_: "")
        patch.setattr(prefilter, "_BEFORE_LEVEL", "never")
        assert skimmed == scan(data)
