"""
FetchDataset ── LoadRawDataset ── LoadDataset ── SfgovReport
          (these three for each dataset)
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import luigi

import etl
from etl.sfgov import batches, checks, columns, imports, inference, partial_rows, report
from etl.sfgov.extract import extract
from etl.sfgov.portal import PortalFetch
from etl.sfgov.settings import Dataset, SfgovSettings
from etl.sfgov.state import FORMAT, Shape, State
from etl.sources import tables
from etl.stage import Check, shrinks_at_most, write_csv

# The keys of `spelling` that decide how text is typed. The others matter only to an import.
_VALUE_FORMATS = {"dates", "decimal", "first_year", "nulls", "local_times"}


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


class FetchDataset(_DatasetTask, PortalFetch):
    """Adds a batch to the raw layer, if the portal or the file has anything new."""

    def output(self) -> etl.Batches:
        # Refuse an unknown dataset before anything runs.
        self.options()
        return self.batches("batches.csv.gz", FORMAT)

    def max_age(self) -> timedelta | None:
        return None if self.source else timedelta(0)

    def request(self) -> object:
        path = self.source_file()
        return etl.file_digest(path) if path else self.options().id

    def source_id(self) -> str:
        # The id stays when the portal moves to another host.
        return self.options().id

    def fetch(self) -> None:
        if path := self.source_file():
            facts = imports.import_file(self, self.dataset, path)
        else:
            facts = extract(self)
        # The fetch has applied `max_shrink`. Saying so lets the loads shrink their tables as much.
        shrinkage = shrinks_at_most(self.options().max_shrink).name
        passed = {"check": shrinkage, "action": "fail", "failed": 0, "passed": True}
        self.record(**facts, checks=[passed])


class LoadRawDataset(_DatasetTask, etl.LoadTask):
    """Loads every row as it was received, as text."""

    modes = ("replace", "append")

    def requires(self) -> FetchDataset:
        return FetchDataset(**self.param_kwargs)

    def output(self) -> etl.Table:
        return self.table(f"sfgov_{self.dataset}_raw")

    def build(self) -> None:
        (new,), continues = self.new_batches(self.input())
        rows = batches.as_received(batches.read(new, self.scratch))
        if continues:
            self.append(rows)
        else:
            self.replace(rows)


class LoadDataset(_DatasetTask, etl.LoadTask):
    """Loads the typed table: the newest good row of each key, or with no key the last batch."""

    modes = ("replace", "merge")

    @property
    def checks(self) -> list[Check]:  # type: ignore[override]
        return checks.on_load(self.options())

    @property
    def primary_key(self) -> list[str]:  # type: ignore[override]
        return self.schema().key

    @property
    def newest_by(self) -> str | None:  # type: ignore[override]
        return self.schema().updated if self.primary_key else None

    def requires(self) -> tuple[FetchDataset, LoadRawDataset]:
        return FetchDataset(**self.param_kwargs), LoadRawDataset(**self.param_kwargs)

    def output(self) -> etl.Table:
        return self.table(f"sfgov_{self.dataset}")

    def reads(self) -> etl.Batches:
        # The typed table is made from the batches. The raw table only has to be loaded first.
        return self.requires()[0].output()

    def schema(self) -> columns.Schema:
        return columns.schema_of(self.dataset, self.options(), Shape.latest(self.reads()))

    def depends_on(self) -> dict[str, object]:
        # `options()` is not observed, and only these of its values shape the table.
        dataset = self.options()
        spelling = dataset.spelling.model_dump(include=_VALUE_FORMATS)
        return {"columns": asdict(self.schema()), "checks": dataset.checks, "spelling": spelling}

    def read_batches(self, new: Sequence[etl.Batch]) -> list[tables.FileRows]:
        raw, dataset = self.reads(), self.options()
        shape = inference.with_digits(Shape.latest(raw), raw, self.scratch)
        schema = columns.schema_of(self.dataset, dataset, shape)
        if not (schema.key or State.of(new[-1]).whole):
            raise etl.EtlError(
                f"The last batch in {raw} holds changes by key. Restore the key setting."
            )
        texts = batches.read(new if schema.key else new[-1:], self.scratch)
        return [text.for_load(schema, dataset) for text in texts]

    def combine_versions(self, versions: etl.Rows, batches: Sequence[etl.Batch]) -> etl.Rows | None:
        schema = self.schema()
        if not schema.optional_groups:
            return None
        states = {tables.label(batch.path): State.of(batch) for batch in batches}
        return etl.Rows(partial_rows.combined(versions.sql, schema, states))


class SfgovReport(etl.Report):
    """Reports the cases by day, category and neighbourhood, and the quality of every dataset."""

    file_name = "report"
    credit = "Source: 311 Cases, by the City and County of San Francisco on DataSF. PDDL 1.0."
    source = etl.SourceParameter(description="Import this file of cases, and ask no portal.")

    def requires(self) -> dict[str, LoadDataset]:
        names = ["cases"] if self.source else SfgovSettings.load().enabled()
        return {name: self.clone(LoadDataset, dataset=name) for name in names}

    def output(self) -> dict[str, etl.File]:
        counts = {by: self.report(f"cases_by_{by}.csv") for by in report.GROUPINGS}
        return super().output() | counts

    def reads(self) -> list[tuple[etl.Table, etl.File]]:
        # The reasons in a quarantine can change while its table stays the same.
        return [(load.output(), load.quarantine) for load in self.requires().values()]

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


def probes() -> dict[str, Callable[[], str]]:
    """Return a check for `etl doctor` that asks for each dataset's metadata."""
    names = SfgovSettings.load().enabled()
    return {f"Socrata ({name})": FetchDataset(dataset=name).probe for name in names}
