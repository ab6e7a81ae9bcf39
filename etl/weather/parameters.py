"""The task options of the weather pipeline."""

import json
from typing import Any

import luigi

import etl
from etl.weather.places import Place


class CitiesParameter(luigi.ListParameter):
    """A JSON list, or one city as it is."""

    def parse(self, x: str) -> Any:
        try:
            return tuple(json.loads(x)) if x.lstrip().startswith("[") else (x,)
        except ValueError:
            raise etl.EtlError(
                f"""--cities {x} is not a JSON list. Write it as '["Bern", "Paris, US"]'."""
            ) from None


class PlaceParameter(luigi.Parameter[Place]):
    """Spelled `Bern @ 46.94809,7.44744`."""

    def parse(self, x: str) -> Place:
        if place := Place.parse(x):
            return place
        raise etl.EtlError(f'"{x}" has no coordinates. Write a place as "Bern @ 46.95,7.45".')
