"""Runs one task or model on given rows, away from real sources, settings and warehouses."""

from etl.testing.given import batches
from etl.testing.result import Result
from etl.testing.runner import run

__all__ = ["Result", "batches", "run"]
