"""San Francisco's open data, or any Socrata dataset, kept equal to the portal's in a table."""

from etl.sfgov.portal import probes
from etl.sfgov.tasks import FetchDataset, LoadDataset, LoadRawDataset, SfgovReport

__all__ = ["FetchDataset", "LoadDataset", "LoadRawDataset", "SfgovReport", "probes"]
