import bz2
import gzip
import io
import lzma
import os
import shutil
import zipfile

import pyarrow
import pytest

from etl import EtlError
from etl.logs.collect import discovery, rotation, unpacking
from etl.sources.folders import Local
from tests.logs.support import TRACE, append, compress, line, lines, load, rows

BANNER = line("Starting " + "*" * 9000, "INFO") + line("No cache")


@pytest.fixture
def log(folder):
    return folder / "app.log"


@pytest.mark.parametrize(
    "name",
    [
        "app.log.1",
        "app.log.12.gz",
        "app.log-20260301",
        "app.log-20260301-1772359205.xz",
        "app.log.2026-03-01.0.gz",
        "app.log.2026-03-01_10-00-00",
        "app.log.old",
        "app-2026-03-01-1.log.gz",
        "app.2026-03-01.0.log",
        "app-2026-03-01T10-00-00.000.log",
        "app20260301.log",
        "app.1.log",
        "app-3.log.gz",
        "app.old.log",
        "app.log.prev",
        "app - Copy (2).log",
        "app_01-03-2026.log",
        "app.log.03-01-2026",
        "2026-03-01-app.log",
        "app.2026-03-01.log.zip",
        "app.log.1.zst",
    ],
)
def test_rotated_names(name):
    assert list(discovery.group_by_log(["app.log", name], lambda log: False)) == ["app.log"]


def test_numbered_logs_are_logs_of_their_own():
    files = ["worker-1.log", "worker-2.log", "worker-2.log.1"]
    assert list(discovery.group_by_log(files, lambda log: False)) == files[:2]
    assert "worker-1.log" in discovery.group_by_log(
        [*files, "worker.log"], lambda log: log in files
    )


def test_rename_with_a_late_writer_then_compression(folder, log):
    append(log, lines("a", "a"))
    assert load(folder) == ["a", "a"]
    append(log, line("b"))
    rotated = log.rename(folder / "app.log.1")
    append(log, line("d"))
    assert load(folder) == [*"aabd"]
    append(rotated, line("c"))
    compress(rotated, folder / "app.log.2.gz")
    assert load(folder) == [*"aabcd"]
    assert rows("error, line") == [("a", 1), ("a", 2), ("b", 3), ("c", 4), ("d", 1)]


@pytest.mark.parametrize("keeps_offset", [False, True])
def test_copytruncate_seen_at_every_step(folder, log, keeps_offset):
    append(log, BANNER + line("a"))
    shutil.copy(log, folder / "app.log.1")
    assert load(folder) == ["No cache", "a"]
    append(log, line("b"))
    assert load(folder) == ["No cache", "a", "b"]
    hole = b"\0" * log.stat().st_size * keeps_offset
    log.write_bytes(hole + lines("c", "d").encode())
    compress(folder / "app.log.1", folder / "app.log.1.gz")
    assert load(folder) == ["No cache", *"abcd"]
    append(log, line("e"))
    compress(log, folder / "app.log.2.gz")
    assert load(folder) == ["No cache", *"abcde"]


def test_a_log_that_begins_alike_and_outgrows_its_old_offset(folder, log):
    append(log, BANNER + line("a"))
    load(folder)
    log.write_text(BANNER + lines("b", "c"))
    assert load(folder) == ["No cache", "No cache", *"abc"]


def test_a_new_file_that_is_as_yet_the_same_as_the_old(folder, log):
    append(log, BANNER)
    load(folder)
    os.utime(log.rename(folder / "app.log.1"), (1e9, 1e9))
    append(log, BANNER)
    assert load(folder) == ["No cache"] * 2
    append(log, line("a"))
    assert load(folder) == ["No cache", "No cache", "a"]


def test_identical_logs_count_apart_and_a_link_does_not(folder):
    for name in ("worker-1.log", "worker-2.log"):
        append(folder / name, BANNER)
    (folder / "current.log").symlink_to("worker-1.log")
    load(folder)
    assert rows("filename") == [("worker-1.log",), ("worker-2.log",)]


def test_a_log_that_is_being_copied_in_again_is_not_counted_again(folder, log):
    text = BANNER + lines(*"abc")
    for length in (len(text) - 10, 5, 9500, len(text)):
        log.write_text(text[:length])
        load(folder)
    assert load(folder) == ["No cache", *"abc"]


def test_the_last_event_is_reported_at_once_and_completed(folder, log, warehouse_url):
    text = (line("Tschüss") + TRACE + "\n" + line("Next", "INFO")).encode()
    log.write_bytes(text[: text.index("ü".encode()) + 1])
    assert load(folder) == ["Tsch\ufffd"]
    log.write_bytes(text[: text.index(b"Next") - 40])
    load(folder)
    log.write_bytes(text)
    load(folder)
    assert rows("error, trace, exception") == [("Tschüss", TRACE, "java.io.IOException")]


def test_half_a_word_that_looked_like_an_error_is_taken_back(folder, log):
    append(log, line("a") + "2026-03-01 10:00:00,000 ERROR")
    assert load(folder) == ["", "a"]
    append(log, "_QUEUE INFO drained\n")
    assert load(folder) == ["a"]


def zipped(*members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for number, data in enumerate(members):
            archive.writestr(f"{number}.log", data)
    return file.getvalue()


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zip": zipped,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("suffix", PACKERS)
def test_an_archive_caught_half_written(folder, suffix):
    messages = sorted(f"event {number}" for number in range(300))
    archive, whole = folder / f"app.log.1.{suffix}", PACKERS[suffix](lines(*messages).encode())
    archive.write_bytes(whole[: len(whole) // 2])
    load(folder)
    archive.write_bytes(whole)
    assert load(folder) == messages


def test_an_archive_that_stays_broken_is_an_error(folder):
    (folder / "app.log.1.gz").write_bytes(gzip.compress(lines(*"abc").encode())[:-9])
    os.utime(folder / "app.log.1.gz", (1e9, 1e9))
    with pytest.raises(EtlError, match=r"app\.log\.1\.gz is cut off"):
        load(folder)


def test_a_damaged_or_explosive_archive_is_an_error_at_once(folder, monkeypatch):
    monkeypatch.setattr(unpacking, "_ALWAYS_ALLOWED_BYTES", 0)
    (folder / "app.log.1.gz").write_text(line("Not compressed"))
    (folder / "app.log.2.bz2").write_bytes(bz2.compress(b"\n" * 1_000_000))
    with pytest.raises(
        EtlError, match=r"(?s)1\.gz is damaged.*2\.bz2 unpacks|2\.bz2 unpacks.*1\.gz is d"
    ):
        load(folder)


def test_a_truncation_during_the_read_mixes_nothing(folder, log, monkeypatch):
    append(log, lines(*"abcd"))
    monkeypatch.setattr(rotation, "BATCH_BYTES", 2 * len(line("a")))
    compress_batch, calls = rotation.raw_layer.compress, []

    def rotating(blocks, path):
        calls.append(path)
        if len(calls) == 2:
            shutil.copy(log, folder / "app.log.1")
            log.write_text(lines(*"wxyz"))
        return compress_batch(blocks, path)

    monkeypatch.setattr(rotation.raw_layer, "compress", rotating)
    assert load(folder) == [*"abwxyz"]
    assert load(folder) == [*"abcdwxyz"]


def test_settled_files_are_not_opened_and_the_index_can_be_lost(folder, log, monkeypatch, tmp_path):
    monkeypatch.setattr(rotation, "_TICK_SECONDS", 0)
    append(log, line("a"))
    load(folder), load(folder)
    with monkeypatch.context() as patch:
        patch.setattr(Local, "open", None)
        assert load(folder) == ["a"]
    next(tmp_path.glob("data/raw/logs/*/bytes/.index")).write_text("{")
    append(log, line("b"))
    assert load(folder) == ["a", "b"]


def test_a_large_log_that_grows_within_a_huge_line(folder, log, monkeypatch):
    monkeypatch.setattr(rotation.raw_layer, "_READ_BYTES", 1 << 20)
    filler = line("x" * 1000, "INFO") * 4000
    append(log, (filler + line("a")) * 3 + line("b" * 3_000_000).rstrip())
    load(folder)
    append(log, "bbb\n" + line("c"))
    load(folder)
    found = [(error[:2], number) for error, number in rows("error, line")]
    assert sorted(found) == [("a", 4001), ("a", 8002), ("a", 12003), ("bb", 12004), ("c", 12005)]


def test_a_damaged_batch_is_an_error(folder, log, tmp_path, monkeypatch):
    append(log, lines(*"abc"))
    load(folder)
    [batch] = tmp_path.glob("data/raw/logs/*/bytes/*.zst")
    batch.write_bytes(batch.read_bytes()[:-5])
    monkeypatch.setenv("ETL_FORCE", "LoadErrors")
    with pytest.raises(EtlError, match="is damaged"):
        load(folder)


def test_a_rotation_in_mid_trace_is_no_unknown_layout(folder, log):
    append(folder / "app.log.1", line("a") + TRACE[:40])
    append(log, TRACE[40:] + "\n")
    assert load(folder) == ["a"]


def test_a_zip_of_several_files_is_refused(folder):
    (folder / "app.log.zip").write_bytes(zipped(line("a"), line("b")))
    with pytest.raises(EtlError, match="should hold exactly one file"):
        load(folder)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_log_in_utf16_grows_and_rotates(folder, log, encoding):
    text = ("\ufeff" + lines("Größe", "🙂", "c")).replace("\n", "\r\n").encode(encoding)
    log.write_bytes(text[: text.index("🙂".encode(encoding)) + 3])
    assert load(folder) == ["", "Größe"]
    log.write_bytes(text)
    compress(log, folder / "app.log.1.gz")
    assert load(folder) == ["Größe", "c", "🙂"]


def test_a_trace_in_an_envelope_is_completed_by_a_later_run(folder, log, monkeypatch):
    monkeypatch.setattr("etl.logs.parse.table_rows._LOOK_BACK", (60, 1 << 21))
    texts = (line("a") + TRACE).split("\n")
    wrapped = [f"2026-03-01T10:00:00.000000000Z stderr F {text}\n" for text in texts]
    for part in (wrapped[:3], wrapped[3:]):
        append(log, "".join(part))
        load(folder)
    assert rows("error, trace") == [("a", TRACE)]


def test_stray_errors_at_the_end_are_counted_once(folder, log):
    append(log, line("Started", "INFO") + "ERROR:root:a\n")
    assert load(folder) == ["a"]
    append(log, "ERROR:root:a\n" + line("b"))
    assert load(folder) == ["a", "a", "b"]
