"""Real logs, with no settings."""

import csv
import shutil
from collections import Counter, defaultdict
from datetime import datetime

import pytest

from etl.logs import LoadErrors
from tests.logs.support import load, parse, rows


@pytest.mark.parametrize(
    "name",
    [
        "elasticsearch7/cluster-2022-09-18-1.json.gz",
        "elasticsearch7/cluster-2022-09-18-1.log.gz",
        "jsonl/ecs_python.json",
        "loghub/Hadoop_2k.log",
        "loghub/Spark_2k.log",
        "python_django/django.log",
        "spring2_mysql/spring.log",
        "spring3_jpa/spring.log",
        "spring3_jpa/spring.log.2025-04-30.0.gz",
        "tutorial/app.log",
    ],
)
def test_each_log_alone(recordings, expected, folder, name):
    shutil.copy(recordings / "logs" / name, folder)
    load(folder)
    wanted, found = expected[f"logs/{name}"], rows("level, trace, exception, occurred_at, module")
    assert not LoadErrors().output().facts["unread"]
    assert len(found) == wanted["error_events"]
    levels = {k: n for k, n in wanted["by_level"].items() if k in ("ERROR", "FATAL", "CRITICAL")}
    assert Counter(level for level, *_ in found) == levels
    traced = [exception for _, trace, exception, *_ in found if trace]
    assert len(traced) == wanted["error_events_with_trace"]
    assert all(traced)
    assert all(time and (module or "tutorial" in name) for *_, time, module in found)


def test_the_tutorials_fields_and_groups(recordings, expected):
    load(recordings / "logs/tutorial")
    wanted = expected["logs/tutorial/errors.txt"]
    assert Counter(rows("occurred_at, session_id, app, module, error")) == Counter(
        (
            datetime.strptime(f"{record['date']} {record['time']}", "%d %b %Y %H:%M:%S,%f"),
            *(record[key] for key in ("session", "app", "module", "error")),
        )
        for record in wanted["records"]
    )
    groups = Counter(rows("error, fingerprint")).most_common()
    assert [[error, count] for (error, _), count in groups] == wanted["error_stats"]


def test_hadoops_errors_group_as_their_labels_do(recordings):
    load(recordings / "logs/loghub/Hadoop_2k.log")
    ours, theirs = defaultdict(set), defaultdict(set)
    for fingerprint, line in rows("fingerprint, line"):
        ours[fingerprint].add(line)
    with (recordings / "logs/loghub/Hadoop_2k.log_structured.csv").open() as file:
        for row in csv.DictReader(file):
            if row["Level"] in ("ERROR", "FATAL"):
                theirs[row["EventId"]].add(int(row["LineId"]))
    assert sorted(map(sorted, ours.values())) == sorted(map(sorted, theirs.values()))


def test_traces_on_warnings_can_be_added(recordings, expected):
    log = (recordings / "logs/spring3_jpa/spring.log").read_bytes()
    added = [e for e in parse(log, exception_levels=["WARN", "INFO"]) if e.level != "ERROR"]
    traced = [event for event in added if event.trace]
    assert len(traced) == expected["logs/spring3_jpa/spring.log"]["other_events_with_trace"]
    assert all(event.exception for event in added)
