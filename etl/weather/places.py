"""What a user's spelling of a city means."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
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
        if not (abs(latitude) <= 90 and abs(longitude) <= 180):
            raise etl.EtlError(
                f"{latitude:g},{longitude:g} is not on the globe. Give the latitude (-90 to 90), "
                "then the longitude (-180 to 180)."
            )
        # Five decimals are what the geocoder gives. Adding zero turns -0.0 into 0.0.
        point = round(latitude, 5) + 0.0, round(longitude, 5) + 0.0
        return cls(city or cls("", *point).id, *point)

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """`45.65,13.78` or `Trieste @ 45.65,13.78`. None for a name, which has to be looked up."""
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
        text = _plain(wanted)
        if _COUNTRY_CODES.get(text, text) == self.country_code.lower() or self.is_in_state(wanted):
            return True
        names = [_plain(name) for name in (self.country, *self.regions)]
        # "Bern" should find "Canton of Bern", but "DE" must not find "Île-de-France".
        return any(text == name or (len(text) > 3 and name.endswith(f" {text}")) for name in names)

    def is_in_state(self, abbreviation: str) -> bool:
        names = STATES.get(_plain(abbreviation).upper(), ())
        return self.country_code == "US" and any(region in names for region in self.regions[:1])


def is_coordinates(city: str) -> bool:
    return bool(_COORDINATES.fullmatch(city.strip()))


def split(city: str) -> tuple[str, list[str]]:
    """`Paris, Texas, US` as the name to look up, and the areas that the place must lie in."""
    name, *areas = (" ".join(part.split()) for part in city.split(","))
    return name, [area for area in areas if area]


def meanings(area: str) -> list[str]:
    """The area as it is written and, if it abbreviates a US state, that state's name."""
    return [area, *STATES.get(_plain(area).upper(), ())[:1]]


def candidates(city: str, matches: Sequence[Match]) -> list[Match]:
    """The geocoder also matches the start of a name, but "Dover, DE" does not mean Doveren."""
    name, areas = split(city)
    longer = re.compile(rf"{re.escape(_plain(name))}\w")
    is_whole = any(_plain(match.place.city) == _plain(name) for match in matches)
    return [
        match
        for match in matches
        if all(map(match.lies_in, areas))
        and not (areas and is_whole and longer.match(_plain(match.place.city)))
    ]


def choose(city: str, matches: Sequence[Match]) -> tuple[Place, str]:
    """The geocoder's best match within the areas named, and where it is.

    A place keeps its bare name unless a better-known one has it, so two Parises differ in `city`.
    """
    if not (found := candidates(city, matches)):
        known = "; ".join(list(dict.fromkeys(match.full_name for match in matches))[:8])
        raise etl.EtlError(f'No place matches "{city}". Choose one of: {known}.')
    best = _in_state_or_country(city, found)[0]
    namesake = next(match for match in matches if match.place.city == best.place.city)
    name = best.place.city if namesake.place == best.place else best.full_name
    return Place(name, best.place.latitude, best.place.longitude), best.area


def _in_state_or_country(city: str, found: list[Match]) -> list[Match]:
    """Raises if two letters, such as CA, fit a place in a US state and another in a country."""
    name, areas = split(city)

    def by_meaning(matches: list[Match]) -> list[Match]:
        """The best match for each way to read the areas."""
        readings = {tuple(map(match.is_in_state, areas)): match for match in reversed(matches)}
        return [match for match in matches if match in readings.values()]

    if len(by_meaning(found)) == 1:
        return found
    # Richmond Hill in Canada is no reason to doubt a Richmond in California.
    longer = f"{_plain(name)} "
    found = [match for match in found if not _plain(match.place.city).startswith(longer)] or found
    if len(choices := by_meaning(found)) > 1:
        listed = " or ".join(f'"{match.place.city}, {match.area}"' for match in choices)
        raise etl.EtlError(f'"{city}" could be in a US state or in a country. Write {listed}.')
    return found


def _plain(text: str) -> str:
    letters = unicodedata.normalize("NFKD", text.casefold().replace(".", ""))
    return " ".join(re.findall(r"\w+", "".join(c for c in letters if not unicodedata.combining(c))))
