"""The `[dashboard]` section."""

import os
from typing import ClassVar

from pydantic import Field

from etl.core.settings import Section


class DashboardSettings(Section):
    section: ClassVar[str] = "dashboard"

    name: str = Field(default_factory=lambda: os.environ.get("USER", "there"), max_length=100)
