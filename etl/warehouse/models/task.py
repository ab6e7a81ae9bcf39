"""A table that is one SELECT, which the warehouse runs."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any, ClassVar

import luigi
from luigi.task import flatten

from etl.core import duck, observation, run
from etl.core.digests import digest
from etl.core.errors import EtlError
from etl.core.receipt import Receipt, Recipe
from etl.engine.definition import label, named_digests, query_text, read_query
from etl.sources.rows import Rows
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

    _is_asking_own_requires = False

    # What a pipeline may override

    def output(self) -> Table:
        periods = {n: v for n in self.identity if isinstance(v := getattr(self, n), date)}
        return self.table(self.table_name).partition(**periods)

    @property
    def table_name(self) -> str:
        """By default its class's, as daily_sales. A class may set another."""
        return snake_case(self.task_family)

    def requires(self) -> Any:
        """For each table, the task that builds it, or a list of those of its partitions.

        An override needs to give only the tasks that should be others. The rest are still found.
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
                self._build_aside(table, statement, before)
            else:
                self._build_from_result(table, statement, before)

    # Building

    def _build_aside(self, table: Table, statement: str, before: int | None) -> None:
        doing, warehouse = [self._plan().file.name], table.warehouse
        for name in filter(warehouse.environment_columns, self._plan().inputs.behind_views):
            raise EtlError(
                f"{self.task_family} reads {name} through a view, which shows production's rows "
                "and not this environment's. Make that view a model, or read the table itself."
            )
        statement = warehouse.redirect_tables(statement)
        parents = {name: warehouse.relation(name) for name in self._parents()}
        with _naming(doing), draft_table.opened(table, self.scratch) as new:
            new.fill(statement, self.columns)
            doing[0] = "Its checks"
            checks = self._all_checks(list(new.schema))
            self.record(**DraftChecker(self, table.name, new, checks, parents).run(before))
            rows = new.rows()
        self._loads[table.key] = Load(
            "replace", table.name, rows, self.scratch, table.values, self._primary_key()
        )

    def _build_from_result(self, table: Table, statement: str, before: int | None) -> None:
        """Hive's server may be unable to write where its tables are, so the result is uploaded."""
        with _naming(self._plan().file.name):
            chunks = [Rows.arrow(c, self.scratch) for c in table.warehouse.select(statement)]
        casts = [f"{duck.name(c)}::{kind} AS {duck.name(c)}" for c, kind in self.columns.items()]
        result = " UNION ALL ".join(chunk.subquery for chunk in chunks)
        replacing = f"REPLACE ({', '.join(casts)})" if casts else ""
        rows = Rows(f"SELECT * {replacing} FROM ({result})")
        [read] = reading.of_rows(rows, {}, None, self.scratch).parts
        good = stage(self, read, self._all_checks(list(read.columns)), before=before)
        self._loads[table.key] = Load("replace", table.name, good, self.scratch, table.values)

    def _record_functions(self, statement: str) -> None:
        called = views_and_functions.functions_called(self._only_table().warehouse, statement)
        reading = [
            name for name, text in called.items() if views_and_functions.may_read_tables(text)
        ]
        if reading and self.also_reads is None:
            raise self._unseen(self._plan().file, f"{reading[0]}(), a function of your own")
        if called:
            self.record(functions={name: _version_of(text) for name, text in called.items()})

    def _all_checks(self, columns: Sequence[str]) -> list[Check]:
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
        names, given = value_names(sql), self._given()
        settings = self.settings.model_fields if self.settings else {}
        if unknown := [name for name in names if name not in given and name not in settings]:
            known = ", ".join(f"${name}" for name in dict.fromkeys([*given, *settings])) or "none"
            raise EtlError(f"It uses ${unknown[0]}, and its parameters and settings are: {known}.")
        chosen = self.settings.load() if self.settings else None
        return {name: given[name] if name in given else getattr(chosen, name) for name in names}

    def _given(self) -> Mapping[str, object]:
        # The query gets the very values that its receipt records, even if they follow the clock.
        return run.current().once((self, "parameters"), self.parameters)

    # What it reads

    def _plan(self) -> _Plan:
        def make() -> _Plan:
            self._require_no_option_of_loads()
            warehouse, file = self._only_table().warehouse, query_file(type(self), Model)
            sql, family = query_text(file), warehouse.dialect.family
            with _naming(file.name):
                query.require_no_jinja(sql)
                warehouse.dialect.read_only(sql, self._values(sql))
            reading = query.reading(sql, family, f"{self.pipeline}/{self.task_family}")
            if reading.unseen and self.also_reads is None:
                raise self._unseen(file, reading.unseen[0])
            tables = [*reading.tables, *map(query.declared, _listed(self.also_reads or ()))]
            required, retired = self._required_tables(), _listed(self.retired_tables)
            found = inputs.sort(self, warehouse, tables, required, retired)
            return _Plan(file, sql, found, reading.reads_clock)

        # What an own `requires()` gives may depend on any parameter.
        alike = repr(self.param_kwargs) if self._has_own_requires else producers.naming_values(self)
        with observation.untracked():
            return run.current().once((_Plan, type(self), alike), make)

    def _unseen(self, file: Path, part: str) -> EtlError:
        return EtlError(
            f"{file.name} has {part}, so etl cannot tell which tables it reads. If the query is "
            f"right, name those tables in {self.task_family}, as "
            'also_reads = ["orders"], or [] if there are none.'
        )

    @property
    def _has_own_requires(self) -> bool:
        return type(self).requires is not Model.requires

    def _required_tables(self) -> set[str]:
        """Those of the tasks that its own `requires()` names, which may also call the inherited."""
        self._is_asking_own_requires = True
        try:
            tasks = flatten(self.requires())
        finally:
            self._is_asking_own_requires = False
        outputs = []
        for task in tasks:
            outputs += (own := flatten(task.output()))
            tasks += [] if own else flatten(task.requires())
        return {output.name for output in outputs if isinstance(output, Table)}

    def _require_no_option_of_loads(self) -> None:
        family = self.task_family
        for name in ("keep_history", "newest_by", "children"):
            if getattr(type(self), name, None) and name not in self.param_kwargs:
                raise EtlError(f"{family} is a model, and {name} is for loads. Put it on one.")
        if odd := [name for name, kind in self.columns.items() if not isinstance(kind, str)]:
            raise EtlError(f"In the columns of {family}, give {odd[0]} just a type, as 'BIGINT'.")

    def _versions(self) -> dict[str, str]:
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
        # Asked now, the answers are the same in all the run's workers.
        self._versions()
        found = self._producers().values() if self._has_own_requires else ()
        return [*(task for each in found for task in each.tasks), *super()._implied()]

    def _period(self) -> date | None:
        """None if the query may read more of a partitioned table than the model requires."""
        for table in self._plan().inputs.built:
            required = self._producers_of(table.name)
            if not inputs.reads_only_required_partitions(table, required, self._given()):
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
        # These count through their table as a whole, and so do those that come later.
        listed = set() if listed and self._period() else listed
        kept = {name: value for name, value in recipe.inputs.items() if name not in listed}
        with observation.untracked():
            values = self._values(plan.sql)
        named = {name: v for name, v in values.items() if name not in self.identity}
        settings = recipe.settings | named_digests("query parameter", named)
        return replace(recipe, settings=settings, inputs=kept | self._versions())

    def _checks_rows(self) -> bool:
        is_aside = isinstance(self._only_table().warehouse, Database)
        return not is_aside or any(check.action == "quarantine" for check in self.checks)

    def _cleared(self, receipt: Receipt) -> list[publisher.Cleared]:
        [cleared] = super()._cleared(receipt)
        held = cleared.table.receipt() if cleared.table.is_own and not self.is_forced else None
        if not (held and held.digest == cleared.prepared.receipt.digest):
            return [cleared]
        load = replace(cleared.prepared.load, follows=held, is_unchanged=True)
        return [replace(cleared, prepared=replace(cleared.prepared, load=load))]

    def _publish(self, targets: list[Target], receipt: Receipt) -> None:
        try:
            super()._publish(targets, receipt)
        except EtlError:
            draft_table.discard(self._only_table(), self.scratch)
            raise


def _listed(names: Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _version_of(function: str) -> str:
    return run.started().isoformat() if query.reads_clock(function) else digest(function)


@contextlib.contextmanager
def _naming(subject: str | list[str]) -> Iterator[None]:
    """Says what an error is about. A list's first item may be changed within the block."""
    try:
        yield
    except EtlError as error:
        if type(error) is not EtlError:
            raise
        name = subject if isinstance(subject, str) else subject[0]
        raise EtlError(f"{name}: {error}") from None
