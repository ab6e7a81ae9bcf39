"""Works out which place a user means by text such as `Paris, US` or `Home @ 45.65,13.78`."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import etl
from etl.weather.us_states import STATES

_DEGREES = r"([-+]?\d{1,3}(?:\.\d+)?)"
_COORDINATES = re.compile(rf"(?:(.*)[@=] *)?{_DEGREES} *, *{_DEGREES}", re.DOTALL)
_COUNTRY_CODES = {"uk": "gb", "usa": "us"}


@dataclass(frozen=True)
class Place:
    city: str
    latitude: float
    longitude: float

    @classmethod
    def at(cls, city: str, latitude: float, longitude: float) -> Self:
        """The place at these coordinates, rounded. With no `city`, it is named after them."""
        if not (abs(latitude) <= 90 and abs(longitude) <= 180):
            raise etl.EtlError(
                f"{latitude:g},{longitude:g} is not on the globe. Give the latitude (-90 to 90), "
                "then the longitude (-180 to 180)."
            )
        # Five decimals are what the geocoder gives. Adding zero turns -0.0 into 0.0.
        place = cls(city, round(latitude, 5) + 0.0, round(longitude, 5) + 0.0)
        return place if city else replace(place, city=place.id)

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Parse `45.65,13.78` or `Trieste @ 45.65,13.78`. Return None for a bare name."""
        if found := _COORDINATES.fullmatch(text.strip()):
            return cls.at((found[1] or "").strip(), float(found[2]), float(found[3]))
        return None

    @property
    def id(self) -> str:
        """The coordinates, which are the same however the place was spelled."""
        degrees = (f"{value:.5f}" for value in (self.latitude, self.longitude))
        return ",".join(text.rstrip("0").removesuffix(".") for text in degrees)

    def __str__(self) -> str:
        return self.id if self.city == self.id else f"{self.city} @ {self.id}"


@dataclass(frozen=True)
class Match:
    """One of the geocoder's answers."""

    place: Place
    country_code: str
    country: str
    # From the largest down: a state, then a county.
    regions: tuple[str, ...]

    @property
    def area(self) -> str:
        return ", ".join(filter(None, [*self.regions[:1], self.country]))

    @property
    def full_name(self) -> str:
        return ", ".join(filter(None, [self.place.city, *self.regions[:1], self.country_code]))

    def lies_in(self, wanted: str) -> bool:
        text = _normalize(wanted)
        if _COUNTRY_CODES.get(text, text) == self.country_code.lower() or self.is_in_state(wanted):
            return True
        names = [_normalize(name) for name in (self.country, *self.regions)]
        # "Bern" should find "Canton of Bern", but "DE" must not find "Île-de-France".
        return any(text == name or (len(text) > 3 and name.endswith(f" {text}")) for name in names)

    def is_in_state(self, abbreviation: str) -> bool:
        names = STATES.get(_normalize(abbreviation).upper(), ())
        return self.country_code == "US" and any(region in names for region in self.regions[:1])


def is_coordinates(city: str) -> bool:
    return bool(_COORDINATES.fullmatch(city.strip()))


def split(city: str) -> tuple[str, list[str]]:
    """Split `Paris, Texas, US` into the name to look up, and the areas that it must lie in."""
    name, *areas = (" ".join(part.split()) for part in city.split(","))
    return name, [area for area in areas if area]


def area_names(area: str) -> list[str]:
    """The area as it is written and, if it abbreviates a US state, that state's name."""
    return [area, *STATES.get(_normalize(area).upper(), ())[:1]]


def candidates(city: str, matches: Sequence[Match]) -> list[Match]:
    """The matches that lie in all the areas that `city` names."""
    name, areas = split(city)
    found = [match for match in matches if all(match.lies_in(area) for area in areas)]
    # The geocoder also matches the start of a name, but "Dover, DE" does not mean Doveren.
    if areas and any(_normalize(match.place.city) == _normalize(name) for match in matches):
        longer = re.compile(rf"{re.escape(_normalize(name))}\w")
        found = [match for match in found if not longer.match(_normalize(match.place.city))]
    return found


def choose(city: str, matches: Sequence[Match]) -> tuple[Place, str]:
    """Return the geocoder's best match within the areas named, and the area that it lies in.

    A place keeps its bare name unless a better-known one has it, so two Parises differ in `city`.
    """
    found = candidates(city, matches)
    if not found:
        known = list(dict.fromkeys(match.full_name for match in matches))
        raise etl.EtlError(f'No place matches "{city}". Choose one of: {"; ".join(known[:8])}.')
    best = _unambiguous_best(city, found)
    best_known = next(match for match in matches if match.place.city == best.place.city)
    name = best.place.city if best_known.place == best.place else best.full_name
    return replace(best.place, city=name), best.area


def _unambiguous_best(city: str, found: list[Match]) -> Match:
    """The best match. Raises if an area such as CA fits both a US state and a country."""
    name, areas = split(city)
    choices = _best_for_each_reading(found, areas)
    if len(choices) > 1:
        # Richmond Hill in Canada is no reason to doubt a Richmond in California.
        longer = f"{_normalize(name)} "
        exact = [match for match in found if not _normalize(match.place.city).startswith(longer)]
        choices = _best_for_each_reading(exact or found, areas)
    if len(choices) > 1:
        listed = " or ".join(f'"{match.place.city}, {match.area}"' for match in choices)
        raise etl.EtlError(f'"{city}" could be in a US state or in a country. Write {listed}.')
    return choices[0]


def _best_for_each_reading(matches: list[Match], areas: list[str]) -> list[Match]:
    """The best match for each way to read the areas: as US states, or not."""
    best: dict[tuple[bool, ...], Match] = {}
    for match in matches:
        best.setdefault(tuple(match.is_in_state(area) for area in areas), match)
    return list(best.values())


def _normalize(text: str) -> str:
    """The text in lower case, without accents and punctuation."""
    letters = unicodedata.normalize("NFKD", text.casefold().replace(".", ""))
    return " ".join(re.findall(r"\w+", "".join(c for c in letters if not unicodedata.combining(c))))
