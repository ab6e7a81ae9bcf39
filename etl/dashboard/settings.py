"""The `[dashboard]` section."""

import getpass
from typing import ClassVar

from pydantic import Field

from etl.core.settings import Section


class DashboardSettings(Section):
    section: ClassVar[str] = "dashboard"

    name: str = Field(default_factory=getpass.getuser, max_length=100)
