"""Logs that are trimmed, copied or moved count once."""

import random
import shutil

import pytest

from etl.logs.collect import rotation
from tests.logs.support import TRACE, append, compress, line, lines, load, rows


def numbered(first, last):
    return lines(*(f"{number:03}" for number in range(first, last)))


def up_to(last):
    return [f"{number:03}" for number in range(last)]


def tail(path, count, to=None):
    (to or path).write_text("".join(path.read_text().splitlines(keepends=True)[-count:]))


def assert_a_rebuild_is_the_same(source, monkeypatch):
    step_by_step = rows()
    monkeypatch.setenv("ETL_FORCE", "LoadErrors")
    load(source)
    assert rows() == step_by_step


@pytest.mark.parametrize("kept", [3, 150])
def test_a_trimmed_log_is_read_on(folder, kept, monkeypatch, tmp_path):
    monkeypatch.setattr(rotation, "BATCH_BYTES", 5000)
    append(log := folder / "app.log", numbered(0, 200))
    load(folder)
    append(log, numbered(200, 202))
    tail(log, kept)
    append(log, numbered(202, 205))
    assert load(folder) == up_to(205)
    log.write_bytes(log.read_bytes()[30:] + numbered(205, 206).encode())
    shutil.copy(log, folder / "app.log.1")
    next(tmp_path.glob("data/raw/logs/*/bytes/.index")).unlink()
    assert load(folder) == up_to(206)
    append(log, numbered(206, 207))
    compress(log, folder / "app.log.2.gz")
    append(log, numbered(207, 208))
    assert load(folder) == up_to(208)


def test_equal_lines_on_both_sides_of_a_rotation_all_count(folder):
    append(folder / "app.log", lines(*"abb"))
    load(folder)
    (folder / "app.log").rename(folder / "app.log.1")
    append(folder / "app.log", lines(*"bbc"))
    assert load(folder) == [*"abbbbc"]


def test_copies_under_other_names(folder, monkeypatch):
    append(log := folder / "app.log", numbered(0, 4))
    load(folder)
    shutil.copy(log, folder / "saved.log")
    tail(log, 2, to=folder / "last.log")
    append(log, numbered(4, 5) + TRACE[:45])
    shutil.copy(log, folder / "a-copy.log")
    append(log, f"{TRACE[45:]}\n{numbered(5, 6)}")
    assert load(folder) == up_to(6)
    assert ("004", TRACE) in rows("error, trace")
    append(log, line("x"))
    append(folder / "saved.log", lines("y", "z"))
    assert load(folder) == [*up_to(6), *"xyz"]
    assert_a_rebuild_is_the_same(folder, monkeypatch)


def test_a_log_that_only_begins_like_another_takes_none_of_its_errors(folder):
    banner = "* * * The shop's banner * * *\n" * 10
    append(folder / "a.log", banner + line("a"))
    load(folder)
    append(folder / "b.log", banner + line("b")[:-2])
    load(folder)
    append(folder / "b.log", "b\n")
    load(folder)
    assert rows("filename, error") == [("a.log", "a"), ("b.log", "b")]


def test_a_folder_that_is_reached_at_another_host(folder, ssh):
    append(folder / "app.log", numbered(0, 12))
    load(folder)
    before = rows()
    append(folder / "app.log", numbered(12, 13))
    assert load(ssh.url(folder)) == up_to(13)
    assert set(before) < set(rows())


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(1, 20))]
)
def test_mirrors_that_overtake_each_other(folder, seed, monkeypatch):
    dice = random.Random(seed)
    text = "".join(line(f"{number:03}") + f"{TRACE}\n" * (number % 2) for number in range(30))
    lengths = dict.fromkeys(["a.log", "b.log", "c.log"], 600)
    for _ in range(5):
        for name in dice.sample(sorted(lengths), 2):
            lengths[name] += dice.randrange(700)
            (folder / name).write_text(text[: lengths[name]])
        load(folder)
    (folder / "b.log").write_text(text)
    assert load(folder) == up_to(30)
    assert rows("count(trace)") == [(15,)]
    assert_a_rebuild_is_the_same(folder, monkeypatch)
