"""TLC replaces files after publishing them, so each is asked about again now and then."""

from datetime import timedelta

import etl
from etl.core.receipt import Recipe
from etl.core.targets import Target
from etl.stage import quarantine_of
from etl.taxi.settings import TaxiSettings


class RecheckedDownload(etl.Download):
    def max_age(self) -> timedelta:
        return timedelta(days=TaxiSettings.load().recheck_days)


class EditionLoad(etl.LoadTask):
    """Loads the one download that it requires."""

    def byproducts(self) -> list[Target]:
        return [quarantine_of(self)]

    def recipe(self, inputs: dict[str, str]) -> Recipe:
        # The edition counts, and not whether its recheck succeeded.
        edition = self.input().receipt()
        return super().recipe(dict.fromkeys(inputs, edition.digest if edition else ""))
