import itertools
import json
import re
import tomllib
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etl.logs.parse import scanner
from tests.logs.support import TRACE, line, parse
from tests.support.running import REPOSITORY

AT = datetime(2026, 3, 1, 10, 0, 5)
ISO = "2026-03-01T10:00:05Z"


@pytest.mark.parametrize(
    ("text", "app", "module"),
    [
        ("[[]] 01 Mar 2026/10:00:05,000 ERROR  [shop] a.B - Error : Boom", "shop", None),
        (
            "[[]] 01 Mar 2026/10:00:05,000 ERROR [shop] a.B - service Exception P-2 : Boom",
            "shop",
            "P-2",
        ),
        ("2026-03-01 10:00:05.000 ERROR 1 --- [   main] a.B      : Boom", None, "a.B"),
        ("2026-03-01T19:00:05.000+09:00 ERROR 1 --- [shop] [main] a.B : Boom", "shop", "a.B"),
        ("2026-03-01 10:00:05,000 ERROR [IPC handler 3 on 1] a.B: Boom", None, "a.B"),
        (
            "2026-03-01 10:00:05,000 - ERROR [Peer[myid=1]/0:0:2181:Learner@562] - Boom",
            None,
            "Learner",
        ),
        ("26/03/01 10:00:05 ERROR a.B: Boom", None, "a.B"),
        ("260301 100005 148 ERROR a.B$C: Boom", None, "a.B$C"),
        ("2026-03-01 10:00:05,000 - ERROR - views - Boom", None, "views"),
        ("2026-03-01 10:00:05,000 - shop.views - ERROR - Boom", None, "shop.views"),
        ("2026-03-01 10:00:05,000 ERROR Boom", None, None),
        ("2026-03-01 10:00:05.000 [INFO-poller] ERROR a.B - Boom", None, "a.B"),
        ("2026-03-01 10:00:05 ERROR B:42 - Boom", None, "B:42"),
        ("[2026-03-01T10:00:05,000][ERROR][a.B   ] [node1] Boom", None, "a.B"),
        ("01-Mar-2026 10:00:05.000 SEVERE [main] a.B.start Boom", None, "a.B.start"),
        ("2026/03/01 10:00:05 [error] Boom", None, None),
        ("[2026-03-01 10:00:05 +0000] [12] [CRITICAL] Boom", None, None),
        ("[2026-03-01 10:00:05] production.ERROR: Boom", None, "production"),
        ("[2026/03/01 10:00:05] production.ERROR: Boom", None, "production"),
        ("ERROR 2026-03-01 10:00:05,000 Boom", None, None),
        ("[ERROR] 2026-03-01 10:00:05.000 [main] Shop - Boom", None, "Shop"),
        ("2026-03-01 10:00:05.000 [main] ERROR a.B -- Boom", None, "a.B"),
        ("2026-03-01 10:00:05,000 config ERROR Boom", None, "config"),
        ("2026-03-01 10:00:05,000 [config] ERROR Boom", None, None),
        ("2026-03-01 10:00:05,000 [Trace] [ERROR] a.B - Boom", None, "a.B"),
        ("\ufeff2026-03-01 10:00:05 \x1b[31mERROR\x1b[0m a.B: Boom\r", None, "a.B"),
        (json.dumps({"@timestamp": ISO, "log": {"level": "error"}, "message": "Boom"}), None, None),
        (json.dumps({"time": 1772359205000, "level": 50, "msg": "Boom", "name": "x"}), None, "x"),
        (json.dumps({"ts": 1772359205.0, "level": "fatal", "msg": "Boom", "app": "a"}), "a", None),
        (f'level=error ts={ISO} caller=a.go:1 component=db msg="Boom"', None, "db"),
        (json.dumps({"@t": ISO, "@mt": "Boom", "@l": "Error"}), None, None),
        (json.dumps({"Timestamp": ISO, "Level": "Fatal", "MessageTemplate": "Boom"}), None, None),
        (f'time="{ISO}" level=fatal msg=Boom app=shop', "shop", None),
        ('time=2026-03-01 10:00:05 level=ERROR msg=Boom detail="level=info msg=no"', None, None),
        ('logger=db t=2026-03-01T11:00:05+0100 lvl=eror err="Boom"', None, "db"),
        (f"timestamp='{ISO}' level='error' event='Boom' logger='db'", None, "db"),
        (f"request-id=7 time={ISO} level=50 msg=Boom", None, None),
        (f"time={ISO} level=alert msg=Boom", None, None),
        ('time="2026-03-01 11:00:05 +0100 CET" level=ERROR+4 msg=Boom', None, None),
        (json.dumps({"time": ISO, "level": "ERROR+4", "error": "Boom"}), None, None),
        (json.dumps({"time": ISO, "level": 40, "levelname": "ERROR", "msg": "Boom"}), None, None),
        ("2026/03/01 10:00:05 ERRO Boom", None, None),
        ("2026-03-01 10:00:05,000 ERROR a.B: Boom".replace(" ", "\xa0"), None, "a.B"),
    ],
)
def test_layouts(text, app, module):
    _, event = parse(f"{text}\n{text}\n")
    assert (event.occurred_at, event.app, event.module, event.error) == (AT, app, module, "Boom")
    assert event.line == 2


@pytest.mark.parametrize(
    "text",
    [
        line("status: ERROR Exception", "WARN"),
        "2026-03-01 10:00:05.000 [ERROR-handler] INFO a.B - ERROR",
        "2026-03-01 10:00:05,000 - shop.error - INFO - ERROR",
        "2026-03-01 10:00:05,000 - error - INFO - fine",
        json.dumps({"reply": {"level": "error"}, "time": ISO, "level": "info", "msg": "ERROR"}),
        f'ts={ISO} msg="it said level=error" level=info',
        json.dumps({"@t": ISO, "@mt": "No error"}),
        line("Sending", "INFO") + '{"level": "error", "text": "a request\'s body"}',
    ],
)
def test_only_the_level_makes_an_error(text):
    assert parse(text) == []


def test_an_event_runs_until_the_next():
    python = (
        'Traceback (most recent call last):\n  File "a.py", line 1\nKeyError: 1\n\nDuring ...:\n\n'
        'Traceback (most recent call last):\n  File "a.py", line 3\nurls.NoReverseMatch: x'
    )
    java = f"{TRACE}\nCaused by: java.net.SocketException: reset\n\tat a.B.e(B.java:3)"
    text = f"{line('A')}\n{java}\n\n{line('B')}{python}\n{line('C')}SELECT 1\n{line('D', 'INFO')}x"
    assert [(e.line, e.error, e.exception, e.trace) for e in parse(text)] == [
        (1, "A", "java.io.IOException", java),
        (9, "B", "urls.NoReverseMatch", python),
        (19, "C\nSELECT 1", None, None),
    ]


def test_lower_levels_count_when_asked_for_and_with_an_exception():
    text = line("A", "WARNING") + line("B", "WARNING") + TRACE + "\n" + line("C", "INFO") + TRACE
    assert parse(text) == []
    assert [(e.level, e.error) for e in parse(text, exception_levels="warn")] == [("WARN", "B")]


def test_the_time_zone_converts_offsets_and_leaves_plain_times():
    text = line("A", at="2026-03-01T23:30:00Z") + line("B", at="2026-03-01 23:30:00")
    found = [str(event.occurred_at) for event in parse(text, timezone="Asia/Tokyo")]
    assert found == ["2026-03-02 08:30:00", "2026-03-01 23:30:00"]


def test_a_users_pattern_works_beside_the_known_layouts():
    own = {
        "patterns": r"(?P<app>\pL+)→(?P<time>[\d. :]+)\|(?P<level>\w+)\|(?P<message>.*)$",
        "time_formats": "%d.%m.%Y %H:%M:%S",
    }
    text = f"Лавка→01.03.2026 10:00:05|error|Boom\r\n{TRACE}\nshop→01.03.2026 10:00:06|info|error\n"
    first, second = parse(text + line("Other"), **own)
    assert (first.occurred_at, first.app, first.error, first.trace) == (AT, "Лавка", "Boom", TRACE)
    assert second.error == "Other"


def test_bad_bytes_bad_dates_and_huge_lines_stop_nothing():
    text = b"".join(
        [
            line("caf? \0").encode().replace(b"?", b"\xe9"),
            line("x" * 3_000_000).encode(),
            line("No such day", at="2026-02-30 10:00:00").encode(),
            b'{"time": "%s", "level": "error", "msg": "\\ud800\\u0000!"}\n' % ISO.encode(),
            b'{"time": "%s", "level": "error", "msg": "Deep", "a": ' % ISO.encode() + b"[" * 99_999,
        ]
    )
    found = parse(text[:2_000_000], text[2_000_000:])
    assert [event.error for event in found] == [
        "caf\ufffd",
        "x" * 4000,
        "No such day",
        "?!",
        "Deep",
    ]
    assert [event.line for event in found] == [1, 2, 3, 4, 5]
    assert found[2].occurred_at is None


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "filler",
    ["[", "a.", "a@", "\n", "\n ", '"msg":"', "a", "\\", "sess", "1-", "session ", "\nINFO:a:"],
)
def test_long_runs_take_linear_time(filler):
    """A pattern that took quadratic time would need hours for a megabyte."""
    run = filler * ((100_000 if "\n" in filler else 1_000_000) // len(filler))
    starts = [
        "2026-03-01 10:00:05 ERROR ",
        line("A") + "Traceback (most recent call last):\n",
        line("A") + "\tat a\n",
        "[2026-03-01 10:00:05] shop.ERROR: ",
        f'{{"time": "{ISO}", "level": "error", ',
    ]
    assert [len(parse(start + run + "x")) for start in starts] == [1] * 5


PIECES = [line("é"), line("B", "INFO"), TRACE, "\n", "x" * 70, "2026-03-01 10:00:00 ERROR", "S"]
PIECES += ["ERROR:a:b\n"]


@given(st.lists(st.sampled_from(PIECES), max_size=25), st.sets(st.integers(0, 1000), max_size=12))
def test_the_cuts_between_blocks_do_not_matter(pieces, cuts):
    data = "".join(pieces).encode()
    blocks = [data[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scanner, "MAX_EVENT_BYTES", 100)
        assert parse(*blocks) == parse(data)


def group(message):
    return parse(line(message))[0].fingerprint


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Order 12 took 1.5s", "Order 99811 took 20ms"),
        ("Offset -1", "Offset 7"),
        ("No route to 192.0.2.1:80", "No route to 2001:db8::1"),
        ("Job 123e4567-e89b-12d3-a456-426614174000", "Job 00000000-aaaa-bbbb-cccc-dddddddddddd"),
        ("Lost a.Event@7317849d", "Lost a.Event@fcdeabfe"),
        ("Lost 7317849d", "Lost fcdeabfe"),
        ("Bounced: ann@example.org", "Bounced: bo@mail.example.com"),
        ("GET /orders/17/items", "GET /orders/230/items"),
        ("Expired sessionId=abc/d+E=", "Expired sessionId=QQQ="),
    ],
)
def test_ids_numbers_and_addresses_are_masked(one, other):
    assert group(one) == group(other)


def test_different_errors_stay_apart_and_fingerprints_are_stable():
    messages = ["GET /orders/1", "GET /users/1", "Failed", f"Failed\n{TRACE}", "a=1 b", "c=1 b"]
    messages += ["s3.Upload failed", "s3.Delete failed", "Failed:3", "Missing:3"]
    assert len({*map(group, messages)}) == len(messages)
    assert group("Order 12 failed") == "d19f167dbded8a63"


def test_the_manuals_examples():
    manual = (REPOSITORY / "docs/logs.md").read_text()
    examples = re.findall(r"`([^`]*Boom[^`]*)`", manual)
    assert len(examples) > 5
    assert [[event.error for event in parse(text)] for text in examples] == [["Boom"]] * len(
        examples
    )
    own = tomllib.loads(re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)[-1])["logs"]
    [event] = parse("01.03.2026 10:00:05|ERROR|cart|Boom", **own)
    assert (event.occurred_at, event.module, event.error) == (AT, "cart", "Boom")


@pytest.mark.parametrize(
    ("stray", "module"),
    [
        ("ERROR:shop.views:Boom", "shop.views"),
        ("ERROR:    Boom", None),
        ("SEVERE: Boom", None),
        ('level=error component=db msg="Boom"', "db"),
        ("10:00:07.000 [main] ERROR a.B -- Boom", "a.B"),
        ("Mar  1 10:00:05 web1 shop: ERROR Boom", None),
        ("web_1  | 2026-03-01 10:00:05,000 ERROR a.B: Boom", "a.B"),
        (" 2026-03-01 10:00:05,000 ERROR a.B: Boom", "a.B"),
    ],
)
@pytest.mark.parametrize("level", ["INFO", "ERROR"])
def test_an_error_in_another_layout_is_not_lost_in_the_event_before(stray, module, level):
    text = f"{line('A', level, AT)}{stray}\n{TRACE}\nINFO:root:Fine\n{stray}\n"
    *dated, first, second = parse(text)
    assert [event.error for event in dated] == ["A"] * (level == "ERROR")
    assert (first.occurred_at, first.module, first.error, first.trace) == (
        AT,
        module,
        "Boom",
        TRACE,
    )
    assert (first.line, second.line, second.offset) == (2, 7, text.rindex(stray))


def test_a_json_error_with_no_time_has_that_of_the_event_before():
    dated = json.dumps({"time": ISO, "level": "info", "msg": "Fine"})
    [event] = parse(f'{dated}\n{{"level": "error", "msg": "Boom"}}\n{dated}\n')
    assert (event.occurred_at, event.error, event.line) == (AT, "Boom", 2)


def test_an_unquoted_logfmt_message_runs_to_the_next_key():
    [event] = parse(f"ts={ISO} level=error msg=It's 2 + 2 = 5 app=shop")
    assert (event.error, event.app) == ("It's 2 + 2 = 5", "shop")


@pytest.mark.parametrize(
    ("record", "found"),
    [
        ("caller=a.go:1 level=error msg=Boom", [(AT, "Boom")]),
        ('{"level": "error", "error": "Boom"}', [(AT, "Boom")]),
        ("logger=root level=ERROR", []),
    ],
)
def test_a_record_with_no_time_needs_a_message(record, found):
    parsed = parse(f"ts={ISO} level=info msg=Up\n{record}\n")
    assert [(event.occurred_at, event.error) for event in parsed] == found


def test_logfmt_gives_the_message_and_its_cause():
    [event] = parse(rf'ts={ISO} level=error msg="No \"cart\"" err="C:\\x\nfailed"')
    assert event.error == 'No "cart": C:\\x\nfailed'


@pytest.mark.parametrize(
    "rest", ["ERROR:shop:Boom", "ERROR: duplicate key", "Caused by: a.X: at 10:00:00 ERROR 7"]
)
def test_an_echo_or_a_quotation_is_no_second_error(rest):
    assert len(parse(line("Boom") + rest)) == 1


def test_a_crash_before_a_line_with_an_impossible_time():
    [event] = parse("panic: Boom\n20260301 77:77:77 INFO Up\n")
    assert (event.error, event.occurred_at) == ("panic: Boom", datetime(2026, 6, 1))
