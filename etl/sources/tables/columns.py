"""Columns: how they are declared, and how their names are matched."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from etl.core.errors import EtlError

MAX_COLUMNS = 2000
# The columns that the reader adds to each row: its file, its row number, the reason why it is bad,
# and its text if it could not be split into fields.
OWN = ("_file", "_row", "_fault", "_text")
# In a batch, this column is true for a key that its source has deleted.
DELETED = "_deleted"


@dataclass(frozen=True)
class Column:
    """A column to read from a file. In `usually` and `sql`, `value` stands for its value."""

    type: str
    # Other names that it may have in the file.
    aliases: Sequence[str] = ()
    # If False, a file may lack it, and it is then NULL.
    required: bool = True
    # A SQL condition that most values meet. It decides whether 1/2 is in January or February.
    usually: str | None = None
    # A SQL expression to read instead of the value itself, such as a member of nested JSON.
    sql: str | None = None
    # If True, a number or a time with more decimals than the type is rounded, not quarantined.
    round: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.aliases, str):
            object.__setattr__(self, "aliases", (self.aliases,))


Declaration = Mapping[str, str | Column]


def declared(columns: Declaration) -> dict[str, Column]:
    """The declaration with a `Column` in place of each bare type."""
    return {name: Column(c) if isinstance(c, str) else c for name, c in columns.items()}


def names(columns: Declaration) -> list[str]:
    """Every name that the declared columns may have in a file."""
    return [alias for name, c in declared(columns).items() for alias in (name, *c.aliases)]


def key(name: str) -> str:
    """The form in which names are compared: without case, spacing and punctuation."""
    if name == DELETED:
        return name
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()) or name


def snake_case(name: str) -> str:
    """`Status Notes` and `StatusNotes` are both status_notes."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", "_", name)
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", words)).strip("_").lower()


def unused(name: str, taken: Iterable[str]) -> str:
    """`name`, or if that is taken in any letter case, the first free one of name_2, name_3..."""
    lowered = {other.lower() for other in (*taken, *OWN)}
    candidate, number = name, 1
    while candidate.lower() in lowered:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


def snake_names(columns: Mapping[str, int], taken: Collection[str]) -> dict[str, str]:
    """A distinct snake_case name for each of `columns`, which maps names to their positions."""
    plain = {name: snake_case(name) or f"column_{place}" for name, place in columns.items()}
    chosen: dict[str, str] = {}
    # A name that needs no change chooses first, so of `_id` and `id` the latter stays `id`.
    for name in sorted(columns, key=lambda name: (name.lower() != plain[name], name[0] == "_")):
        chosen[name] = unused(plain[name], [*taken, *chosen.values()])
    return {name: chosen[name] for name in columns}


def usable(header: Sequence[str], file: str, *, number_repeats: bool = False) -> list[str]:
    """A header's names, made fit for SQL: tidy, not empty, and not the reader's own."""
    require_within_limit(len(header), file)
    given = [" ".join(cell.replace("\0", "").split()) for cell in header]
    found: dict[str, str] = {}
    for number, name in enumerate(given, 1):
        if not name:
            name = f"column_{number}"
        elif name.lower() in OWN:
            name = f"{name}_2"
        if name.lower() in found:
            if not number_repeats:
                raise EtlError(
                    f"{file} has two columns named {name!r}. Rename one, or state "
                    f"etl.Spelling(number_repeated_names=True) to read the second as {name}_2."
                )
            name = unused(name, [*given, *found])
        found[name.lower()] = name
    return list(found.values())


def require_within_limit(count: int, file: str) -> None:
    if count > MAX_COLUMNS:
        raise EtlError(f"{file} has more than {MAX_COLUMNS:,} columns, which is the limit.")
