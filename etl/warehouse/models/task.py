"""A table that is one SELECT, which the warehouse runs."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import luigi
from luigi.task import flatten

from etl.core import duck, observation, run
from etl.core.digests import digest
from etl.core.errors import EtlError
from etl.core.receipt import Receipt, Recipe
from etl.engine.definition import label, named_digests, query_text, read_query
from etl.sources.rows import Rows, of_chunks
from etl.sources.tables import snake_case
from etl.stage.checks import Check, not_null, unique
from etl.stage.query_file import query_file
from etl.stage.staging import stage
from etl.storage.target import Target
from etl.warehouse import producers
from etl.warehouse.database import Database
from etl.warehouse.loads import reading
from etl.warehouse.models import draft_table, inputs, query, views_and_functions
from etl.warehouse.models.checking import DraftChecker
from etl.warehouse.prepared_load import Load
from etl.warehouse.publishing import publisher
from etl.warehouse.sql_tokens import TableName, value_names
from etl.warehouse.table import Table
from etl.warehouse.table_task import TableTask


@dataclass(frozen=True)
class _Plan:
    """What a model reads, as it was found when the run first asked."""

    file: Path
    sql: str
    inputs: inputs.Inputs
    reads_clock: bool


class Model(TableTask):
    """A table that is the result of the query beside its class: daily_sales.sql for DailySales.

    It requires the tasks that build the tables which the query names. Its parameters and its
    `settings` are bound as `$name`. With a date parameter it builds one partition.
    """

    # Types to cast these columns to. Others keep the type that the query gives them.
    columns: ClassVar[Mapping[str, str]] = {}
    # Tables that the query reads where no parser can see it, as within a function.
    also_reads: ClassVar[Sequence[str] | None] = None
    # A cheap query whose result changes whenever the model's external tables do.
    changed_when: ClassVar[str | None] = None
    # Tables whose task has been removed on purpose, and which the query reads as they are.
    retired_tables: ClassVar[Sequence[str]] = ()

    # While this is set, `super().requires()` gives nothing, so an override shows its own tasks.
    _is_asking_own_requires = False

    # What a pipeline may override

    def output(self) -> Table:
        periods = {n: v for n in self.identity if isinstance(v := getattr(self, n), date)}
        return self.table(self.table_name).partition(**periods)

    @property
    def table_name(self) -> str:
        """The name of its table. By default that of its class, as daily_sales for DailySales."""
        return snake_case(self.task_family)

    def requires(self) -> Any:
        """For each table, the task that builds it, or a list of those of its partitions.

        An override need only name the tasks that it chooses itself. The rest are still found.
        """
        if self._is_asking_own_requires:
            return {}
        return {
            name: found.tasks if found.are_listed or len(found.tasks) != 1 else found.tasks[0]
            for name, found in self._producers().items()
        }

    def parameters(self) -> Mapping[str, object]:
        """The values that the query may name, besides its settings."""
        return {name: getattr(self, name) for name in self.identity}

    def build(self) -> None:
        table, plan = self._only_table(), self._plan()
        if read_query(query_file(type(self), Model)) != plan.sql:
            raise EtlError(f"{plan.file.name} was edited during this run. Run again.")
        for each in [*plan.inputs.built, *plan.inputs.loaded]:
            table.warehouse.note_read(TableName.of(each.name))
        for parent in self._parents():
            table.warehouse.note_read(TableName.of(parent))
        with observation.untracked():
            with _naming(plan.file.name):
                statement = table.warehouse.dialect.read_only(plan.sql, self._values(plan.sql))
            self._record_functions(statement)
            last = table.last_receipt()
            before = last.stored["rows"] if last else None
            if isinstance(table.warehouse, Database):
                self._build_in_warehouse(table, statement, before)
            else:
                self._build_and_upload(table, statement, before)

    # Building

    def _build_in_warehouse(self, table: Table, statement: str, before: int | None) -> None:
        warehouse, file = table.warehouse, self._plan().file
        for name in filter(warehouse.environment_columns, self._plan().inputs.behind_views):
            raise EtlError(
                f"{self.task_family} reads {name} through a view, which shows production's rows "
                "and not this environment's. Make that view a model, or read the table itself."
            )
        statement = warehouse.redirect_tables(statement)
        parents = {name: warehouse.relation(name) for name in self._parents()}
        # The warehouse's errors become ours only as they leave the draft's session.
        with _naming(file.name) as subject, draft_table.opened(table, self.scratch) as draft:
            draft.fill(statement, self.columns)
            subject.name = "Its checks"
            checks = self._all_checks(list(draft.schema))
            self.record(**DraftChecker(self, table.name, draft, checks, parents).run(before))
            rows = draft.rows()
        self._loads[table.key] = Load(
            "replace", table.name, rows, self.scratch, table.values, self._primary_key()
        )

    def _build_and_upload(self, table: Table, statement: str, before: int | None) -> None:
        """Hive's server may be unable to write where its tables are, so the result is uploaded."""
        with _naming(self._plan().file.name):
            result = of_chunks(table.warehouse.select(statement), self.scratch)
        casts = [f"{duck.name(c)}::{kind} AS {duck.name(c)}" for c, kind in self.columns.items()]
        replacing = f"REPLACE ({', '.join(casts)})" if casts else ""
        rows = Rows(f"SELECT * {replacing} FROM {result.subquery}")
        [read] = reading.of_rows(rows, {}, None, self.scratch).parts
        good = stage(self, read, self._all_checks(list(read.columns)), before=before)
        self._loads[table.key] = Load("replace", table.name, good, self.scratch, table.values)

    def _record_functions(self, statement: str) -> None:
        """Note the users' functions that it calls, so that a change to one rebuilds it."""
        called = views_and_functions.functions_called(self._only_table().warehouse, statement)
        readers = [
            name for name, text in called.items() if views_and_functions.may_read_tables(text)
        ]
        if readers and self.also_reads is None:
            raise self._hidden_reads_error(
                self._plan().file, f"{readers[0]}(), a function of your own"
            )
        if called:
            self.record(functions={name: _version_of(text) for name, text in called.items()})

    def _all_checks(self, columns: Sequence[str]) -> list[Check]:
        """Its own checks, then those of its key, and that no row is of another partition."""
        key, table = self._primary_key(), self._only_table()
        given = {column.lower(): column for column in columns}
        checks = [not_null(*key), unique(*key)] if key else []
        for name, value in table.values.items():
            if column := given.get(name):
                other = (
                    f"{duck.name(column)} IS NULL OR {duck.name(column)} <> {duck.literal(value)}"
                )
                checks.append(Check(f"{name} = {value}", columns=(column,), broken=other))
        # Rows that its own checks set aside need not pass these.
        return [*self.checks, *checks]

    def _values(self, sql: str) -> dict[str, object]:
        """The parameter or the setting for each `$name` in the SQL."""
        names, given = value_names(sql), self._parameter_values()
        settings = self.settings.model_fields if self.settings else {}
        if unknown := [name for name in names if name not in given and name not in settings]:
            known = ", ".join(f"${name}" for name in dict.fromkeys([*given, *settings])) or "none"
            raise EtlError(f"It uses ${unknown[0]}, and its parameters and settings are: {known}.")
        chosen = self.settings.load() if self.settings else None
        return {name: given[name] if name in given else getattr(chosen, name) for name in names}

    def _parameter_values(self) -> Mapping[str, object]:
        # The query gets the very values that its receipt records, even if they follow the clock.
        return run.current().once((self, "parameters"), self.parameters)

    # What it reads

    def _plan(self) -> _Plan:
        def make() -> _Plan:
            self._require_no_load_options()
            warehouse, file = self._only_table().warehouse, query_file(type(self), Model)
            sql, family = query_text(file), warehouse.dialect.family
            with _naming(file.name):
                query.require_no_jinja(sql)
                warehouse.dialect.read_only(sql, self._values(sql))
            parsed = query.parse_cached(sql, family, f"{self.pipeline}/{self.task_family}")
            if parsed.unseen and self.also_reads is None:
                raise self._hidden_reads_error(file, parsed.unseen[0])
            tables = [*parsed.tables, *map(query.declared, _as_list(self.also_reads or ()))]
            required, retired = self._required_tables(), _as_list(self.retired_tables)
            found = inputs.classify(self, warehouse, tables, required, retired)
            return _Plan(file, sql, found, parsed.reads_clock)

        # What an override of `requires()` gives may depend on any parameter.
        alike = repr(self.param_kwargs) if self._has_own_requires else producers.naming_values(self)
        with observation.untracked():
            return run.current().once((_Plan, type(self), alike), make)

    def _hidden_reads_error(self, file: Path, part: str) -> EtlError:
        return EtlError(
            f"{file.name} has {part}, so etl cannot tell which tables it reads. If the query is "
            f"right, name those tables in {self.task_family}, as "
            'also_reads = ["orders"], or [] if there are none.'
        )

    @property
    def _has_own_requires(self) -> bool:
        return type(self).requires is not Model.requires

    def _required_tables(self) -> set[str]:
        """The tables of the tasks that an override of `requires()` names itself."""
        self._is_asking_own_requires = True
        try:
            tasks = flatten(self.requires())
        finally:
            self._is_asking_own_requires = False
        outputs = []
        for task in tasks:
            if own := flatten(task.output()):
                outputs += own
            else:
                # A task with no output stands for those that it requires.
                tasks += flatten(task.requires())
        return {output.name for output in outputs if isinstance(output, Table)}

    def _require_no_load_options(self) -> None:
        family = self.task_family
        for name in ("keep_history", "newest_by", "children"):
            if getattr(type(self), name, None) and name not in self.param_kwargs:
                raise EtlError(f"{family} is a model, and {name} is for loads. Put it on one.")
        if odd := [name for name, kind in self.columns.items() if not isinstance(kind, str)]:
            raise EtlError(f"In the columns of {family}, give {odd[0]} just a type, as 'BIGINT'.")

    def _input_versions(self) -> dict[str, str]:
        """For each input that has no receipt, a value that changes when it may have."""

        def find() -> dict[str, str]:
            plan = self._plan()
            clock = {"clock": run.started().isoformat()} if plan.reads_clock else {}
            return clock | self._external_versions(plan.inputs.external)

        with observation.untracked():
            return run.current().once((self, "versions"), find)

    def _external_versions(self, external: Sequence[query.NamedTable]) -> dict[str, str]:
        if self.changed_when is None:
            return {f"external table {table.name}": run.started().isoformat() for table in external}
        with _naming("Its changed_when"):
            values = self._values(self.changed_when)
            answer = self._only_table().warehouse.query(self.changed_when, values)
        return {"changed_when": digest(sorted(map(str, answer.to_pylist())))}

    def _producers(self) -> dict[str, producers.Producers]:
        return {table.name: self._producers_of(table.name) for table in self._plan().inputs.built}

    # The engine's side

    def _only_table(self) -> Table:
        return run.current().once((self, Table), super()._only_table)

    def _tables(self) -> list[Table]:
        return [self._only_table()]

    def _implied(self) -> list[luigi.Task]:
        # Found before any worker is forked, so that they all have the same versions.
        self._input_versions()
        found = self._producers().values() if self._has_own_requires else ()
        return [*(task for each in found for task in each.tasks), *super()._implied()]

    def _period(self) -> date | None:
        """None if the query may read more of a partitioned table than the model requires."""
        for table in self._plan().inputs.built:
            required = self._producers_of(table.name)
            if not inputs.reads_only_required_partitions(table, required, self._parameter_values()):
                return None
        return super()._period()

    def _unfinished(self, receipt: Receipt) -> str | None:
        for name, version in receipt.facts.get("functions", {}).items():
            now = views_and_functions.functions_called(self._only_table().warehouse, f"{name}()")
            if _version_of(now.get(name, "")) != version:
                return f"function {name} changed"
        return None

    def _recipe(self, inputs: dict[str, str]) -> Recipe:
        recipe, plan, found = super()._recipe(inputs), self._plan(), self._producers().values()
        listed = {label(task) for each in found if each.are_listed for task in each.tasks}
        # Listed partitions count as their whole table, which includes those that come later.
        if listed and self._period():
            listed = set()
        kept = {name: value for name, value in recipe.inputs.items() if name not in listed}
        with observation.untracked():
            values = self._values(plan.sql)
        named = {name: v for name, v in values.items() if name not in self.identity}
        settings = recipe.settings | named_digests("query parameter", named)
        return replace(recipe, settings=settings, inputs=kept | self._input_versions())

    def _checks_rows(self) -> bool:
        is_in_warehouse = isinstance(self._only_table().warehouse, Database)
        return not is_in_warehouse or any(check.action == "quarantine" for check in self.checks)

    def _approved(self, receipt: Receipt) -> list[publisher.Approved]:
        """If the rows came out the same, only the table's receipt is renewed."""
        [approved] = super()._approved(receipt)
        held = approved.table.receipt() if approved.table.is_own and not self.is_forced else None
        if not (held and held.digest == approved.prepared.receipt.digest):
            return [approved]
        load = replace(approved.prepared.load, follows=held, is_unchanged=True)
        return [replace(approved, prepared=replace(approved.prepared, load=load))]

    def _publish(self, targets: list[Target], receipt: Receipt) -> None:
        try:
            super()._publish(targets, receipt)
        except EtlError:
            draft_table.discard(self._only_table(), self.scratch)
            raise


def _as_list(names: Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _version_of(function: str) -> str:
    return run.started().isoformat() if query.reads_clock(function) else digest(function)


@contextlib.contextmanager
def _naming(name: str) -> Iterator[SimpleNamespace]:
    """Start an error's message with what it is about. The block may change that `name`."""
    subject = SimpleNamespace(name=name)
    try:
        yield subject
    except EtlError as error:
        if type(error) is not EtlError:
            raise
        raise EtlError(f"{subject.name}: {error}") from None
