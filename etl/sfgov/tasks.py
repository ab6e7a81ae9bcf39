"""
FetchDataset ── LoadRawDataset ── LoadDataset ── SfgovReport
          (these three for each dataset)
"""

from dataclasses import asdict
from datetime import timedelta
from typing import Any

import luigi

import etl
from etl.sfgov import batches, columns, imports, load, report
from etl.sfgov.extract import extract
from etl.sfgov.settings import Dataset, SfgovSettings
from etl.sfgov.state import FORMAT, State
from etl.stage import write_csv


class _DatasetTask(etl.Task):
    dataset = luigi.Parameter(
        default="cases", description="cases, contracts, or one from the settings."
    )
    source = etl.SourceParameter(
        description="Import this API JSON, API CSV or portal export instead."
    )

    def options(self) -> Dataset:
        # All datasets are one setting. A change to one should not rebuild the others.
        with etl.untracked():
            return SfgovSettings.load().dataset(self.dataset)


class FetchDataset(_DatasetTask, etl.Fetch):
    """Adds a batch to the raw layer, if the portal or the file has anything new."""

    def output(self) -> etl.Batches:
        # A name that is no dataset is refused before anything runs.
        self.options()
        return self.batches("batches.csv.gz", FORMAT)

    def max_age(self) -> timedelta | None:
        return None if self.source else timedelta(0)

    def request(self) -> object:
        return etl.file_digest(path) if (path := self.source_file()) else self.options().id

    def fetch(self) -> None:
        if path := self.source_file():
            imports.add(self, self.dataset, path)
        else:
            extract(self, self.dataset, etl.data_dir() / "state/sfgov" / self.output_folder())


class LoadRawDataset(_DatasetTask, etl.LoadTask):
    """Every row as it was received, in text."""

    modes = ("replace", "append")

    def requires(self) -> FetchDataset:
        return FetchDataset(**self.param_kwargs)

    def output(self) -> etl.Table:
        return self.table(f"sfgov_{self.dataset}_raw")

    def build(self) -> None:
        (new,), continues = self.new_batches(self.input())
        rows = etl.Rows(batches.untouched(batches.read(new, self.scratch)))
        if continues:
            self.append(rows)
        else:
            self.replace(rows)


class LoadDataset(_DatasetTask, load.CheckedLoad):
    """The typed and checked table: the newest row of each key."""

    def requires(self) -> tuple[FetchDataset, LoadRawDataset]:
        return FetchDataset(**self.param_kwargs), LoadRawDataset(**self.param_kwargs)

    def output(self) -> etl.Table:
        return self.table(f"sfgov_{self.dataset}")

    def reads(self) -> etl.Batches:
        # The raw table only has to come first.
        return self.requires()[0].output()

    def plan(self) -> columns.Plan:
        shape = State.latest(self.reads(), self.options()).shape
        return columns.plan(self.dataset, self.options(), shape)

    def depends_on(self) -> dict[str, object]:
        options = self.options().model_dump(include={"checks", "spelling"})
        return {"columns": asdict(self.plan()), **options}

    def build(self) -> None:
        apply = load.merge_batches if self.plan().key else load.replace_with_last
        apply(self, self.reads(), self.plan(), self.options())


class SfgovReport(etl.Report):
    """Cases by day, category and neighbourhood, and the quality results of every dataset."""

    file_name = "report"
    credit = "Source: 311 Cases, by the City and County of San Francisco on DataSF. PDDL 1.0."
    source = etl.SourceParameter(description="Import this file of cases, and ask no portal.")

    def requires(self) -> dict[str, LoadDataset]:
        names = ["cases"] if self.source else SfgovSettings.load().enabled()
        return {name: self.clone(LoadDataset, dataset=name) for name in names}

    def output(self) -> dict[str, etl.File]:
        tables = {by: self.report(f"cases_by_{by}.csv") for by in report.GROUPINGS}
        return super().output() | tables

    def compose(self) -> dict[str, Any]:
        loads, query = self.requires(), self.sql("case_counts.sql")
        counts = report.case_counts(self.input().get("cases"), query, self.scratch)
        for grouping in report.GROUPINGS:
            write_csv(counts[grouping], self.output()[grouping].draft)
        quality = {
            name: report.quality(task.output(), task.quarantine, self.scratch)
            for name, task in loads.items()
        }
        return report.compose(counts, quality)

    as_text = staticmethod(report.as_text)
