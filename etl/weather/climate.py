"""The monthly series of global land temperature."""

from datetime import timedelta
from pathlib import Path

import etl
from etl.sources import tables
from etl.stage import SqlTask, between, not_null, row_count, shrinks_at_most, unique
from etl.weather.settings import CLIMATE_URL, WeatherSettings

_COLUMNS = {
    # Every date is the first of a month, which tells 01/02/1900 from 02/01/1900.
    "dt": tables.Column("DATE", ["date"], usually="day(value) = 1"),
    "LandAverageTemperature": tables.Column("DOUBLE"),
    "LandAverageTemperatureUncertainty": tables.Column("DOUBLE", required=False),
}


class FetchClimate(etl.Download):
    isolated = True

    def output(self) -> etl.Raw:
        return self.raw("climate.csv")

    def address(self) -> str:
        return WeatherSettings.load().climate_source

    def max_age(self) -> timedelta | None:
        is_url = self.address().lower().startswith(("http://", "https://"))
        return timedelta(days=1) if is_url and self.address() != CLIMATE_URL else None

    def verify(self, path: Path) -> None:
        tables.read(path, self.scratch, expect=tables.names(_COLUMNS)).typed(_COLUMNS)


class StageClimate(SqlTask):
    isolated = True
    columns = _COLUMNS
    checks = [
        not_null("month_start").quarantine(),
        unique("month_start"),
        between("land_average_c", -20, 35).quarantine(),
        row_count(at_least=1),
        shrinks_at_most(0.5),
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
        staged = etl.Rows.parquet(self.input())
        self.replace(etl.Rows.of(self.sql("climate_monthly.sql"), staged=staged))
