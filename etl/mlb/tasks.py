"""The tasks of the MLB pipeline.

FetchSeason ─┬─ FetchRoster ────┬─ WriteReport
             └─ FetchHomeGames ─┘
"""

import json
from datetime import timedelta
from typing import Any

import luigi

import etl
from etl.mlb import api, report
from etl.mlb.settings import MlbSettings
from etl.sources.http import without_secrets


class _SeasonFetch(etl.Fetch):
    """Repeats after `max_age()`, until the season is over and `fetch()` records `final=True`."""

    settings = MlbSettings

    def max_age(self) -> timedelta:
        return timedelta(hours=MlbSettings.load().max_age_hours)


class FetchSeason(_SeasonFetch):
    """Fetches the list of a season's clubs, and its dates."""

    season = luigi.IntParameter()

    def output(self) -> dict[str, etl.Raw]:
        return {"teams": self.raw("teams.json"), "dates": self.raw("dates.json")}

    def request(self) -> tuple[str, str]:
        return api.teams_url(self.season), api.season_url(self.season)

    def fetch(self) -> None:
        teams_url, dates_url = self.request()
        teams = api.get(teams_url, api.read_teams)
        dates = api.get(dates_url, api.read_season)
        self.output()["teams"].write_bytes(teams)
        self.output()["dates"].write_bytes(dates)
        self.record(final=api.read_season(json.loads(dates)).is_over(etl.started()))

    def club(self, wanted: str) -> api.Team:
        return api.find_team(api.read_teams(self.output()["teams"].read_json()), wanted)

    def dates(self) -> api.Season:
        return api.read_season(self.output()["dates"].read_json())


class _ClubFetch(_SeasonFetch):
    team = luigi.Parameter()
    season = luigi.IntParameter()

    def requires(self) -> FetchSeason:
        return FetchSeason(self.season)

    def club(self) -> api.Team:
        return self.requires().club(self.team)


class FetchRoster(_ClubFetch):
    def output(self) -> etl.Raw:
        return self.raw("roster.json")

    def request(self) -> str:
        day = self.requires().dates().roster_day(etl.started())
        return api.roster_url(self.club(), self.season, day)

    def fetch(self) -> None:
        dates, now = self.requires().dates(), etl.started()
        self.output().write_bytes(api.get(self.request(), api.read_roster))
        self.record(day=dates.roster_day(now).isoformat(), final=dates.is_over(now))


class FetchHomeGames(_ClubFetch):
    def output(self) -> etl.Raw:
        return self.raw("schedule.json")

    def request(self) -> str:
        return api.schedule_url(self.club(), self.season)

    def fetch(self) -> None:
        body = api.get(self.request(), lambda reply: api.read_home_games(reply, self.club()))
        self.output().write_bytes(body)
        self.record(final=self.requires().dates().is_over(etl.started()))


class WriteReport(etl.Report):
    """Lists a club's left-handed batters and its first home games."""

    file_name = "report"
    settings = MlbSettings
    team = luigi.Parameter(description="A club's full name, nickname, abbreviation or id.")
    season = luigi.IntParameter(description="The year.")
    games = luigi.IntParameter(description="How many home games to list.")

    def requires(self) -> tuple[FetchRoster, FetchHomeGames]:
        return FetchRoster(self.team, self.season), FetchHomeGames(self.team, self.season)

    def compose(self) -> dict[str, Any]:
        roster, schedule = self.requires()
        club = roster.club()
        players = api.read_roster(roster.output().read_json())
        games = api.read_home_games(schedule.output().read_json(), club)[: self.games]
        return report.compose(
            club,
            self.season,
            players,
            games,
            roster_date=roster.output().facts.get("day"),
            source=f"MLB Stats API, {without_secrets(MlbSettings.load().url)}",
        )

    as_text = staticmethod(report.as_text)
