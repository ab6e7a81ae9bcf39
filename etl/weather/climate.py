"""The tasks that load the monthly series of global land temperature."""

from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import etl
from etl.sources import tables
from etl.weather.settings import CLIMATE_URL, WeatherSettings

if TYPE_CHECKING:
    import pandas

_UNITS_PER_DEGREE = 10**9
_COLUMNS = {
    # Every date is the first of a month, which tells 01/02/1900 from 02/01/1900.
    "dt": etl.Column("DATE", ["date"], usually="day(value) = 1"),
    "LandAverageTemperature": etl.Column("DOUBLE"),
    "LandAverageTemperatureUncertainty": etl.Column("DOUBLE", required=False),
}


class FetchClimate(etl.Download):
    isolated = True

    def output(self) -> etl.Raw:
        return self.raw("climate.csv")

    def address(self) -> str:
        return WeatherSettings.load().climate_source

    def max_age(self) -> timedelta | None:
        # The default URL names a fixed commit, and a local file is read whenever it changes.
        is_url = self.address().lower().startswith(("http://", "https://"))
        return timedelta(days=1) if is_url and self.address() != CLIMATE_URL else None

    def verify(self, path: Path) -> None:
        tables.read(path, self.scratch, expect=tables.names(_COLUMNS)).typed(_COLUMNS)


class StageClimate(etl.SqlTask):
    isolated = True
    columns = _COLUMNS
    checks = [
        etl.not_null("month_start").quarantine(),
        etl.unique("month_start"),
        etl.between("land_average_c", -20, 35).quarantine(),
        etl.row_count(at_least=1),
        etl.shrinks_at_most(0.5),
    ]

    def requires(self) -> FetchClimate:
        return FetchClimate()


class LoadClimate(etl.LoadTask):
    isolated = True

    def requires(self) -> StageClimate:
        return StageClimate()

    def output(self) -> etl.Table:
        return self.table("climate_monthly")

    def build(self) -> None:
        self.replace(with_averages(self.input().to_pandas()))


def with_averages(months: "pandas.DataFrame") -> "pandas.DataFrame":
    """Add to each month the mean temperature of its year, its decade and its calendar month."""
    start = months["month_start"].dt
    year, decade = start.year.astype("int32"), (start.year // 10 * 10).astype("int32")
    # Whole numbers add up exactly, so a mean does not depend on the order of the rows.
    units = (months["land_average_c"].astype("Float64") * _UNITS_PER_DEGREE).round().astype("Int64")

    def count(period: "pandas.Series[int]") -> "pandas.Series[int]":
        return units.groupby(period).transform("count")

    def mean(period: "pandas.Series[int]") -> "pandas.Series[float]":
        total = units.groupby(period).transform("sum", min_count=1)
        return total / (count(period) * _UNITS_PER_DEGREE)

    return months.assign(
        year=year,
        decade=decade,
        year_average_c=mean(year),
        decade_average_c=mean(decade),
        calendar_month_average_c=mean(start.month),
        # A year that lacks its summer looks cold, so each mean comes with its count.
        year_months_with_data=count(year).astype("int32"),
        decade_months_with_data=count(decade).astype("int32"),
    )
