"""A club's left-handed batters and first home games, from MLB's Stats API."""

from etl.mlb.api import probes
from etl.mlb.tasks import FetchHomeGames, FetchRoster, FetchSeason, WriteReport

__all__ = ["FetchHomeGames", "FetchRoster", "FetchSeason", "WriteReport", "probes"]
