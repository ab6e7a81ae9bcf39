"""The `[taxi]` section of the settings, and the types of the tasks' options."""

import re
from datetime import date
from typing import Annotated, ClassVar, Literal

import luigi
from pydantic import BeforeValidator, Field

import etl


def first_day(value: object) -> date:
    """The first day of a month, which is given as a date or as text such as 2020-12."""
    if isinstance(value, date):
        return date(value.year, value.month, 1)
    if found := re.fullmatch(r"(\d{4})-(0?[1-9]|1[0-2])", str(value).strip()):
        return date(int(found[1]), int(found[2]), 1)
    raise ValueError(f"{value} is not a month, such as 2020-12")


class MonthParameter(luigi.MonthParameter):
    """Luigi's month, with an error message that shows how to write one."""

    def parse(self, x: str) -> date:
        return first_day(x)


class ColorParameter(luigi.Parameter[str]):
    def __init__(self) -> None:
        super().__init__(description="yellow or green.")


_Month = Annotated[date, BeforeValidator(first_day)]
_Color = Annotated[Literal["yellow", "green"], BeforeValidator(lambda text: str(text).lower())]


class TaxiSettings(etl.PipelineSettings):
    section: ClassVar[str] = "taxi"

    url: etl.Url = "https://d37ci6vzurychx.cloudfront.net"
    color: _Color = "yellow"
    month: _Month = date(2020, 12, 1)
    start: _Month = date(2020, 12, 1)
    end: _Month = Field(default_factory=lambda given: given["start"])
    recheck_days: float = Field(7, ge=0, le=36_500)
