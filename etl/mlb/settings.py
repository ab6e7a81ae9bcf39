"""The `[mlb]` section of the settings."""

from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field

import etl

# Normalized, so that "Mets" and "METS" share their downloads.
_Club = Annotated[str, AfterValidator(lambda text: " ".join(text.casefold().split()))]


class MlbSettings(etl.PipelineSettings):
    section: ClassVar[str] = "mlb"

    url: etl.Url = "https://statsapi.mlb.com/api/v1"
    team: _Club = Field("toronto blue jays", min_length=1, max_length=100)
    season: int = Field(2021, ge=1876, le=2200)
    games: int = Field(10, ge=1)
    max_age_hours: float = Field(6, ge=0, le=24 * 366)
