"""The HTTP client, its replies and its errors."""

from etl.sources.http.client import Http, Query
from etl.sources.http.replies import MIB, Progress, Refused, Reply, Stale, Transient, Unreachable
from etl.sources.urls import without_secrets

__all__ = [
    "MIB",
    "Http",
    "Progress",
    "Query",
    "Refused",
    "Reply",
    "Stale",
    "Transient",
    "Unreachable",
    "without_secrets",
]
