"""For each dataset a new batch, the raw table and the typed table. Then the report."""

from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

import luigi

import etl
from etl.core.receipt import file_digest
from etl.core.settings import data_dir
from etl.core.targets import Target
from etl.sfgov import batches, columns, imports, load, report
from etl.sfgov.extract import extract
from etl.sfgov.settings import Dataset, SfgovSettings
from etl.sfgov.state import State
from etl.stage import quarantine_of, write_csv


class _DatasetTask(etl.Task):
    dataset = luigi.Parameter(
        default="cases", description="cases, contracts, or one from the settings."
    )
    source = etl.SourceParameter(
        description="Import this API JSON, API CSV or portal export instead."
    )

    def options(self) -> Dataset:
        return SfgovSettings.load().dataset(self.dataset)


class FetchDataset(_DatasetTask, etl.Fetch):
    """Adds a batch to the raw layer, if the portal or the file has anything new."""

    def output(self) -> etl.Batches:
        self.options()
        return self.batches("batches.csv.gz")

    def max_age(self) -> timedelta | None:
        return None if self.source else timedelta(0)

    def request(self) -> object:
        return file_digest(imports.find(self.source)) if self.source else self.options().id

    def fetch(self) -> None:
        if self.source:
            imports.add(self, self.dataset, imports.find(self.source))
        else:
            extract(self, self.dataset, Path(data_dir(), self.folder("state", "")))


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


class LoadDataset(_DatasetTask, etl.LoadTask):
    """The typed and checked table: the newest row of each key."""

    modes = ("replace", "merge")

    def requires(self) -> tuple[FetchDataset, LoadRawDataset]:
        return FetchDataset(**self.param_kwargs), LoadRawDataset(**self.param_kwargs)

    def output(self) -> etl.Table:
        return self.table(f"sfgov_{self.dataset}")

    def byproducts(self) -> list[Target]:
        return [quarantine_of(self)]

    def plan(self) -> columns.Plan:
        shape = State.latest(self.input()[0], self.options()).shape
        return columns.plan(self.dataset, self.options(), shape)

    def depends_on(self) -> dict[str, object]:
        options = self.options().model_dump(include={"checks", "spelling"})
        return {"columns": asdict(self.plan()), **options}

    def build(self) -> None:
        apply = load.merge_batches if self.plan().key else load.replace_with_last
        apply(self, self.input()[0], self.plan(), self.options())


class SfgovReport(etl.Task):
    """Cases by day, category and neighbourhood, and the quality results of every dataset."""

    source = etl.SourceParameter(description="Import this file of cases, and ask no portal.")

    def requires(self) -> dict[str, LoadDataset]:
        names = ["cases"] if self.source else SfgovSettings.load().enabled()
        return {name: self.clone(LoadDataset, dataset=name) for name in names}

    def output(self) -> dict[str, etl.File]:
        tables = {by: self.report(f"cases_by_{by}.csv") for by in report.GROUPINGS}
        return {"text": self.report("report.txt"), "json": self.report("report.json"), **tables}

    def depends_on(self) -> dict[str, object]:
        return {"invented": etl.Settings.load().invented}

    def build(self) -> None:
        loads, query = self.requires(), self.sql("case_counts.sql")
        counts = report.case_counts(self.input().get("cases"), query, self.scratch)
        quality = {name: report.quality(task, self.scratch) for name, task in loads.items()}
        content = report.compose(counts, quality, invented=etl.Settings.load().invented)
        for grouping in report.GROUPINGS:
            write_csv(counts[grouping], self.output()[grouping].draft)
        self.output()["json"].write_json(content)
        self.output()["text"].write_text(report.as_text(content))
