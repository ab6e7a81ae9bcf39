"""Unpacks and decodes a text file, within the limits on its size."""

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

# Real tables shrink 5 to 50 times. A file that grows more than this, and past the allowance, is
# refused as a decompression bomb.
MAX_EXPANSION = 200
EXPANSION_ALLOWANCE = 64 << 20
MAX_ROW_BYTES = 2 << 20
FORMATS = "Give a CSV, JSON, Parquet or .xlsx file."

ZIP_SIGNATURE = b"PK\x03\x04"

# How files begin that cannot be read as text, once any gzip is unpacked.
_NOT_TABLES = {
    ZIP_SIGNATURE: "a gzipped zip archive or Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook in the old .xls format, or one with a password",
    b"%PDF-": "a PDF",
    b"PAR1": "gzipped Parquet",
    b"\x1f\x8b": "gzipped twice",
    b"<!doctype html": "a web page",
    b"<!DOCTYPE ": "a web page",
    b"<html": "a web page",
    b"<?xml": "XML",
}


def allowed_size(path: Path) -> int:
    """The number of bytes that a file may unpack to."""
    return min(MAX_LOCAL_BYTES, max(EXPANSION_ALLOWANCE, MAX_EXPANSION * path.stat().st_size))


def chunks(path: Path, file: str, encoding: str | None = None) -> Generator[str, None, None]:
    """The text, a mebibyte at a time, with its line ends as they are."""
    allowed = allowed_size(path)
    length = 0
    with _opened(path, file, encoding) as text:
        while chunk := text.read(1 << 20):
            length += len(chunk)
            if length > allowed:
                raise EtlError(
                    f"{file} unpacks to more than {allowed >> 20:,} MiB, the limit for its size. "
                    "If it really is a table, unpack it first."
                )
            yield chunk


@contextlib.contextmanager
def _opened(path: Path, file: str, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    with path.open("rb") as stored:
        binary: IO[bytes] | gzip.GzipFile = stored
        if stored.peek(2).startswith(b"\x1f\x8b"):
            binary = gzip.GzipFile(fileobj=stored)
        try:
            start = binary.read(64)
            binary.seek(0)
            for signature, kind in _NOT_TABLES.items():
                if start.lstrip().startswith(signature):
                    raise EtlError(f"{file} is {kind}. {FORMATS}")
            codec = encoding or json.detect_encoding(start)
            with io.TextIOWrapper(binary, codec, newline="") as text:
                yield text
        except UnicodeDecodeError as error:
            near = error.object[max(error.start - 20, 0) : error.end + 20]
            shown = near.decode(errors="replace")
            raise EtlError(
                f"{file} is not {encoding or 'UTF-8'} text, near {shown!r}. "
                'Save it as UTF-8 (in Excel, "CSV UTF-8"), or state its encoding, as in '
                'etl.Spelling(encoding="cp1252").'
            ) from None
        except UnicodeError as error:
            raise EtlError(f"{file} is not {encoding} text: {error}") from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise EtlError(f"{file} is a damaged or incomplete gzip file: {error}") from None


def row_group(size: int, rows: int, most: int = 122_880) -> str:
    """A COPY option for row groups of about 24 MiB, so that long rows do not fill the memory."""
    fitting = (24 << 20) * max(rows, 1) // max(size, 1)
    return f"ROW_GROUP_SIZE {min(max(fitting, 2048), most)}"


def too_long(file: str, advice: str = "A quote that is never closed looks like one.") -> EtlError:
    return EtlError(
        f"{file} has a row of more than {MAX_ROW_BYTES >> 20} MiB, which is the limit. {advice}"
    )
