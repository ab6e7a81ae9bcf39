"""Columns: how they are declared, and how their names are matched."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from etl.core.errors import EtlError

MAX_COLUMNS = 2000
# What the reader adds to each row. `_text` is the text of a row that could not be split.
OWN = ("_file", "_row", "_fault", "_text")
# In a batch, this column is true for a key that its source has deleted.
DELETED = "_deleted"


@dataclass(frozen=True)
class Column:
    """A column to take from a file. In SQL given here, `value` stands for its value."""

    type: str
    # Other names that it may have in the file.
    aliases: Sequence[str] = ()
    # If not, it is NULL where the file lacks it.
    required: bool = True
    # A predicate that most typed values meet, which tells 1 February from 2 January.
    usually: str | None = None
    # An expression to type in place of the value itself, such as a member of nested JSON.
    sql: str | None = None
    # Round a number or a time that has more decimals than the type. If not, it is quarantined.
    round: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.aliases, str):
            object.__setattr__(self, "aliases", (self.aliases,))


Declaration = Mapping[str, str | Column]


def declared(columns: Declaration) -> dict[str, Column]:
    return {name: Column(c) if isinstance(c, str) else c for name, c in columns.items()}


def names(columns: Declaration) -> list[str]:
    """Every name that the declared columns may have in a file."""
    return [alias for name, c in declared(columns).items() for alias in (name, *c.aliases)]


def key(name: str) -> str:
    """A name without its case, spacing and punctuation."""
    if name == DELETED:
        return name
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()) or name


def snake_case(name: str) -> str:
    """`Status Notes` and `StatusNotes` are both status_notes."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", "_", name)
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", words)).strip("_").lower()


def unused(name: str, taken: Iterable[str]) -> str:
    """`name`, numbered if need be. Names in SQL are alike whatever their case."""
    lowered = {other.lower() for other in (*taken, *OWN)}
    numbered = (f"{name}_{number}" for number in range(2, len(lowered) + 3))
    return next(n for n in (name, *numbered) if n.lower() not in lowered)


def snake_names(columns: Mapping[str, int], taken: Collection[str]) -> dict[str, str]:
    """The snake_case names of columns at these places. Of `_id` and `id`, the latter stays `id`."""
    plain = {name: snake_case(name) or f"column_{place}" for name, place in columns.items()}
    chosen: dict[str, str] = {}
    for name in sorted(columns, key=lambda name: (name.lower() != plain[name], name[0] == "_")):
        chosen[name] = unused(plain[name], [*taken, *chosen.values()])
    return {name: chosen[name] for name in columns}


def usable(header: Sequence[str], file: str, *, number_repeats: bool = False) -> list[str]:
    """A header's names, fit for SQL."""
    if len(header) > MAX_COLUMNS:
        raise EtlError(f"{file} has more than {MAX_COLUMNS:,} columns, which is the limit.")
    given = [" ".join(cell.replace("\0", "").split()) for cell in header]
    found: dict[str, str] = {}
    for number, name in enumerate(given, 1):
        name = f"{name}_2" if name.lower() in OWN else name or f"column_{number}"
        if name.lower() in found:
            if not number_repeats:
                raise EtlError(
                    f"{file} has two columns named {name!r}. Rename one, or state "
                    f"etl.Spelling(number_repeated_names=True) to read the second as {name}_2."
                )
            name = unused(name, [*given, *found])
        found[name.lower()] = name
    return list(found.values())
