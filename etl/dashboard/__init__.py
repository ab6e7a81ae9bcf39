"""A Streamlit app over the warehouse, the reports and the run history.

A pipeline gets a page by having a module `page`, made of the names here: see `pages.py`.
"""

from etl.dashboard import charts, choices, layout, starting
from etl.dashboard.reading import Frames, Reader, Tables
from etl.dashboard.settings import DashboardSettings
from etl.operate.status import ago

__all__ = [
    "DashboardSettings",
    "Frames",
    "Reader",
    "Tables",
    "ago",
    "charts",
    "choices",
    "layout",
    "starting",
]
