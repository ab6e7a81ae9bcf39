"""The state that each batch keeps as its cursor. These field names are stored, so keep them."""

from datetime import date, datetime
from typing import Any, Literal, NamedTuple, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

import etl
from etl.sfgov.settings import Dataset, Kind

FORMAT = 1


class _Stored(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Digits(NamedTuple):
    """The number of digits before and after the decimal mark."""

    whole: int
    places: int


class FieldInfo(_Stored):
    """What is known of one of the dataset's fields."""

    # The type in the portal's metadata, and the first type if the portal has changed it.
    declared: Kind | None = None
    declared_before: Kind | None = None
    label: str = ""
    # The type that an import's values suggest. It is used if the portal declares none.
    guessed: Kind | None = None
    # The narrowest type for the numbers that have come so far.
    numbers: Literal["integer", "long integer", "number"] = "integer"
    # The most digits so far, once there are fractions. Batches of release 0.1.0 have no count.
    digits: Digits | None = None


class Shape(_Stored):
    """What all the batches so far show about the dataset's fields."""

    fields: dict[str, FieldInfo] = Field(default_factory=dict)
    declared_key: list[str] = Field(default_factory=list)
    # Each distinct set of fields that an import has had.
    layouts: list[list[str]] = Field(default_factory=list)

    @classmethod
    def latest(cls, batches: etl.Batches) -> "Shape":
        return State.of(last).shape if (last := batches.last()) else cls()

    def key(self, dataset: Dataset) -> list[str]:
        return self.declared_key if dataset.key is None else list(dataset.key)

    def served(self) -> list[str]:
        """Return the fields that the portal has, or once had."""
        return [name for name, known in self.fields.items() if known.declared]


class Position(_Stored):
    """How far the downloads have got."""

    # Digests of the URL, and of the whole request. If `scope` changes, the window is read again.
    portal: str = ""
    scope: str = ""
    since: date | None = None
    cursor: datetime | None = None
    version: list[int | None] = Field(default_factory=list)
    # Whether that version was old enough, when read, for no write to be still under way.
    settled: bool = False
    # Whether the overlap behind the cursor holds a bulk upload.
    has_bulk_upload: bool = Field(
        default=False, validation_alias=AliasChoices("has_bulk_upload", "crowded")
    )
    compared_at: datetime | None = None


class State(_Stored):
    shape: Shape = Field(default_factory=Shape)
    position: Position = Field(default_factory=Position)
    imported_digests: list[str] = Field(default_factory=list)

    # The other fields describe this batch alone.
    fields: list[str] = Field(default_factory=list)
    # An imported file's name, and how it spells its values.
    imported: str | None = None
    from_json: bool = False
    has_native_numbers: bool = False
    us_dates: bool = False
    rows: int = 0
    deletions: int = 0
    # A digest of the rows, if the batch is the whole table.
    whole: str | None = None

    @classmethod
    def of(cls, batch: etl.Batch) -> Self:
        return cls.model_validate(batch.cursor)

    @classmethod
    def latest(cls, batches: etl.Batches) -> Self:
        state = cls.of(last) if (last := batches.last()) else cls()
        # A download that found nothing new adds no batch, so the receipt has the latest position.
        if position := batches.facts.get("position"):
            state.position = Position.model_validate(position)
        return state

    def for_next_batch(self) -> Self:
        """Return the part of this state that the next batch carries on."""
        carried = {"shape", "position", "imported_digests"}
        return self.model_validate(self.model_dump(include=carried))

    def as_cursor(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)
