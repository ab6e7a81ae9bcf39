"""San Francisco's open data, or any Socrata dataset, kept equal to the portal's in a table."""

from etl.sfgov.tasks import FetchDataset, LoadDataset, LoadRawDataset, SfgovReport, probes

__all__ = ["FetchDataset", "LoadDataset", "LoadRawDataset", "SfgovReport", "probes"]
