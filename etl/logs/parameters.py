"""The task options of the log monitor."""

from datetime import date
from typing import Any

import luigi

import etl
from etl.logs.settings import checked_source


def _checked(source: object) -> Any:
    """Parameters call this, before Luigi can put a password into a task id."""
    try:
        return checked_source(str(source)) if source else None
    except ValueError as error:
        raise etl.EtlError(f"--source {error}.") from None


class Origin(luigi.Parameter[str]):
    normalize = staticmethod(_checked)


class Source(etl.SourceParameter):
    normalize = staticmethod(_checked)

    def __init__(self) -> None:
        super().__init__("A folder, file or pattern: local, or sftp://user@host:port/folder.")


class OptionalDay(luigi.parameter.OptionalParameterMixin[date], luigi.DateParameter):  # type: ignore[misc]
    expected_type = date
