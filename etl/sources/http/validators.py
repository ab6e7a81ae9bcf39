"""Validators: the headers that tell one version of a file from another (RFC 9110, 8.8)."""

import contextlib
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any


def of(headers: Mapping[str, str]) -> dict[str, str]:
    """Return the validators of a reply, with which to ask later whether the file has changed."""
    found = {"etag": headers["ETag"]} if "ETag" in headers else {}
    if _has_strong_date(headers):
        size = headers.get("Content-Range", "").partition("/")[2] or headers.get("Content-Length")
        found |= {"modified": headers["Last-Modified"], "size": size or ""}
    return found


def conditions(known: Mapping[str, Any]) -> dict[str, str]:
    """Return the header that asks for a file only if it differs from the `known` version."""
    if "etag" in known:
        return {"If-None-Match": str(known["etag"])}
    return {"If-Modified-Since": str(known["modified"])} if "modified" in known else {}


def for_resuming(headers: Mapping[str, str]) -> str:
    """Return the value for If-Range (RFC 9110, 13.1.5), or "" if the download cannot resume."""
    # The server's offsets would count compressed bytes, and the file holds decompressed ones.
    if headers.get("Content-Encoding", "identity").lower() != "identity":
        return ""
    if "ETag" in headers:
        return "" if headers["ETag"].startswith("W/") else headers["ETag"]
    return headers["Last-Modified"] if _has_strong_date(headers) else ""


def _has_strong_date(headers: Mapping[str, str]) -> bool:
    """Whether Last-Modified is reliable. A file sent in that same second may change again."""
    modified, sent = (parsedate_tz(headers.get(name, "")) for name in ("Last-Modified", "Date"))
    with contextlib.suppress(ValueError, OverflowError):
        return bool(modified and sent and mktime_tz(modified) < mktime_tz(sent))
    return False
