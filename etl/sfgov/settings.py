"""The `[sfgov]` section, and the datasets that are built in."""

import re
from datetime import date, timedelta
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    SecretStr,
    field_validator,
    model_validator,
)

import etl
from etl.sources.tables import Spelling
from etl.stage import CheckSetting

Kind = Literal[
    "text", "integer", "number", "decimal", "boolean", "timestamp", "url", "point", "location"
]
_FieldName = Annotated[str, Field(pattern=r"^[a-z_][a-z0-9_]*$")]


BUILT_IN: dict[str, dict[str, Any]] = {
    "cases": {
        "id": "vw6y-z8j6",
        "key": ["service_request_id"],
        "updated": "updated_datetime",
        "window": "requested_datetime",
        "checks": [
            {
                "accepted": "status_description",
                "values": ["Open", "Closed"],
                "action": "quarantine",
            },
            {"satisfies": "closed_date >= requested_datetime", "action": "warn"},
        ],
        # With these, a file can be imported before the portal has ever been asked.
        "types": {
            "service_request_id": "integer",
            "requested_datetime": "timestamp",
            "closed_date": "timestamp",
            "updated_datetime": "timestamp",
            "status_description": "text",
            "lat": "number",
            "long": "number",
            "point": "location",
            "media_url": "url",
        },
        "labels": {
            "service_request_id": "CaseID",
            "requested_datetime": "Opened",
            "closed_date": "Closed",
            "updated_datetime": "Updated",
            "status_description": "Status",
            "agency_responsible": "Responsible Agency",
            "service_name": "Category",
            "service_subtype": "Request Type",
            "service_details": "Request Details",
            "neighborhoods_sffind_boundaries": "Neighborhood",
            "lat": "Latitude",
            "long": "Longitude",
        },
    },
    # It has no key, since docusignid is not known to be unique.
    "contracts": {"id": "pv99-gzft", "key": []},
}


def _not_in_future(day: date) -> date:
    # East of Greenwich it may be tomorrow already.
    if day > etl.started().date() + timedelta(days=1):
        raise ValueError(f"{day} is in the future, so nothing would be fetched")
    return day


_Since = Annotated[date, AfterValidator(_not_in_future)]


class Dataset(etl.Options):
    """One `[sfgov.datasets.NAME]` table. docs/sfgov.md explains each key."""

    id: str = Field(pattern=r"^[a-z0-9]{4}-[a-z0-9]{4}$")
    enabled: bool = True
    url: etl.Url | None = None
    token: SecretStr | None = None
    # None takes the key that the portal declares. With no key, the table is replaced whole.
    key: etl.Many[_FieldName] | None = None
    cursor: str = Field(":updated_at", pattern=r"^(:updated_at|[a-z_][a-z0-9_]*|)$")
    updated: _FieldName | None = None
    window: _FieldName | None = None
    since: _Since | None = None
    checks: list[CheckSetting] = Field(default_factory=list)
    max_quarantined: float = Field(0.05, ge=0, le=1)
    max_shrink: float = Field(0.2, ge=0, le=1)
    types: dict[_FieldName, Kind] = Field(default_factory=dict)
    labels: dict[_FieldName, str] = Field(default_factory=dict)
    spelling: Spelling = Field(default_factory=lambda: Spelling(first_year=None))

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.since and not self.window:
            raise ValueError("`since` needs `window`, the name of the date column that it limits")
        for check in (setting.check() for setting in self.checks):
            if check.name.startswith(("shrinks", "quarantined")):
                raise ValueError(f"in place of {check.name}, set max_shrink or max_quarantined")
            if not check.broken and self.key != ():
                raise ValueError(f"{check.name} needs all the rows at once, and so `key = []`")
        return self


class SfgovSettings(etl.PipelineSettings):
    section: ClassVar[str] = "sfgov"

    url: etl.Url = "https://data.sf.gov"
    token: SecretStr | None = None
    since: _Since | None = None
    # The older endpoints serve no more than this.
    page_rows: int = Field(50_000, ge=1, le=50_000)
    pause_seconds: float = Field(1, ge=0, le=20)
    overlap_minutes: float = Field(15, ge=0, le=60 * 24 * 366)
    # Under a day, so that a daily run that starts a little early still compares.
    compare_hours: float = Field(20, ge=0, le=24 * 366)
    datasets: dict[str, Dataset] = Field(default_factory=dict, validate_default=True)

    @field_validator("datasets", mode="before")
    @classmethod
    def _add_built_in(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        datasets: dict[str, Any] = dict(BUILT_IN)
        for name, values in given.items():
            if not re.fullmatch(r"[a-z][a-z0-9_]{0,36}", name) or name.endswith("_raw"):
                raise ValueError(
                    f"{name!r} cannot name a dataset. Use up to 37 lower-case letters, digits "
                    "and _, not ending in _raw"
                )
            datasets[name] = _with_defaults(BUILT_IN.get(name, {}), values)
        return datasets

    def dataset(self, name: str) -> Dataset:
        if name not in self.datasets:
            raise etl.EtlError(
                f"There is no dataset {name!r}. There are {', '.join(self.datasets)}; add another "
                'to the settings as [sfgov.datasets.NAME] with id = "abcd-1234".'
            )
        return self.datasets[name]

    def enabled(self) -> list[str]:
        return [name for name, dataset in self.datasets.items() if dataset.enabled]

    def portal_of(self, name: str) -> tuple[str, SecretStr | None]:
        """Return a dataset's portal and token. `sfgov.token` goes only to `sfgov.url`."""
        dataset = self.dataset(name)
        url = dataset.url or self.url
        return url, dataset.token or (self.token if url == self.url else None)


def _with_defaults(defaults: dict[str, Any], values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    tables = {
        key: defaults.get(key, {}) | values[key]
        for key in ("types", "labels")
        if isinstance(values.get(key), dict)
    }
    return defaults | values | tables
