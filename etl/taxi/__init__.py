"""New York's yellow and green taxi trips, month by month, from the TLC's trip records."""

from etl.taxi.fetches import FetchNewestMonth, FetchTrips, FetchZones
from etl.taxi.tasks import CatchUpTrips, LoadTrips, LoadZones, SummarizeTrips, TaxiReport
from etl.taxi.tlc import probes

# The task that `etl schedule` runs. It finds the newest month by itself.
UNATTENDED_TASK = CatchUpTrips

__all__ = [
    "CatchUpTrips",
    "FetchNewestMonth",
    "FetchTrips",
    "FetchZones",
    "LoadTrips",
    "LoadZones",
    "SummarizeTrips",
    "TaxiReport",
    "probes",
]
