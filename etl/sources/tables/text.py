"""A file's bytes as UTF-8 text, within limits."""

import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO

from etl.core.errors import EtlError
from etl.core.limits import MAX_LOCAL_BYTES

# Real tables shrink 5 to 50 times. Past the allowance, more than this is a decompression bomb.
MAX_EXPANSION = 200
EXPANSION_ALLOWANCE = 64 << 20
MAX_ROW_BYTES = 2 << 20

_NOT_TABLES = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"%PDF-": "a PDF",
    b"PAR1": "gzipped Parquet",
    b"\x1f\x8b": "gzipped twice",
    b"<!doctype html": "a web page",
    b"<!DOCTYPE ": "a web page",
    b"<html": "a web page",
    b"<?xml": "XML",
}


def chunks(path: Path, file: str) -> Generator[str, None, None]:
    """The text, a mebibyte at a time, with its line ends as they are."""
    allowed = min(MAX_LOCAL_BYTES, max(EXPANSION_ALLOWANCE, MAX_EXPANSION * path.stat().st_size))
    length = 0
    with _opened(path, file) as text:
        while chunk := text.read(1 << 20):
            length += len(chunk)
            if length > allowed:
                raise EtlError(
                    f"{file} unpacks to more than {allowed >> 20:,} MiB, the limit for its size. "
                    "If it really is a table, unpack it first."
                )
            yield chunk


@contextlib.contextmanager
def _opened(path: Path, file: str) -> Iterator[io.TextIOWrapper]:
    with path.open("rb") as stored:
        binary: IO[bytes] | gzip.GzipFile = stored
        if stored.peek(2).startswith(b"\x1f\x8b"):
            binary = gzip.GzipFile(fileobj=stored)
        try:
            start = binary.read(64)
            binary.seek(0)
            for mark, kind in _NOT_TABLES.items():
                if start.lstrip().startswith(mark):
                    raise EtlError(f"{file} is {kind}. Give a CSV, JSON or Parquet file.")
            with io.TextIOWrapper(binary, json.detect_encoding(start), newline="") as text:
                yield text
        except UnicodeDecodeError as error:
            near = error.object[max(error.start - 20, 0) : error.end + 20]
            raise EtlError(
                f"{file} is not UTF-8 text, near {near.decode(errors='replace')!r}. "
                'Save it as UTF-8 (in Excel, "CSV UTF-8").'
            ) from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise EtlError(f"{file} is a damaged or incomplete gzip file: {error}") from None


def row_group(size: int, rows: int) -> str:
    """The option that keeps a Parquet writer's memory bounded, however long the rows are."""
    return f"ROW_GROUP_SIZE {min(max((24 << 20) * max(rows, 1) // max(size, 1), 2048), 122_880)}"


def too_long(file: str) -> EtlError:
    return EtlError(
        f"{file} has a row of more than {MAX_ROW_BYTES >> 20} MiB, which is the limit. "
        "A quote that is never closed looks like one."
    )
