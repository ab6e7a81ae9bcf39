"""Tables as observed inputs: which of them count, and whether they have changed since."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Self

import luigi

from etl.core import observation, run
from etl.core.errors import EtlError
from etl.core.observation import BuildScope, Observation, Reader
from etl.engine.walk import cached_lookup
from etl.warehouse import partitions
from etl.warehouse.base import Warehouse
from etl.warehouse.sql_tokens import TableName
from etl.warehouse.table import Table

_MISSING = "missing"


@dataclass(frozen=True)
class TableRead(Observation):
    """A table that a build has queried. It counts as a whole, with all its partitions."""

    kind = "table"
    # None for a warehouse that no setting names, which cannot be asked again.
    pipeline: str | None
    # Its name in SQL, if it has no receipts: a view, or a table that someone else fills.
    spelled: str = ""

    @classmethod
    def at(cls, warehouse: Warehouse, table: TableName) -> Self | None:
        scope, name, pipeline = observation.current_scope(), table.name, warehouse.pipeline
        if scope and _is_covered(warehouse, name, scope):
            return None
        if pipeline is None:
            return cls(name, run.started().isoformat(), None)
        if scope and scope.reader.label not in cls(name, "", pipeline).upstream_readers():
            partitions.refresh(scope.reader.label, pipeline, name)
        if found := partitions.receipts_digest(warehouse, name):
            return cls(name, found, pipeline)
        if table.may_not_exist and name not in map(str.lower, warehouse.tables()):
            return cls(name, _MISSING, pipeline)
        return cls(name, _checksum(warehouse, table.spelled), pipeline, table.spelled)

    def has_changed(self, reader: Reader) -> bool:
        if self.pipeline is None:
            return self.digest != run.started().isoformat()
        warehouse = Warehouse.of(self.pipeline)
        if reader.label in self.upstream_readers():
            return False
        if found := partitions.receipts_digest(warehouse, self.name):
            return found != self.digest or bool(
                partitions.stale_for(reader.label, self.pipeline, self.name)
            )
        if not self.spelled:
            tables = cached_lookup((warehouse, "tables"), warehouse.tables)
            return self.digest != _MISSING or self.name in tables
        # The checksum reads the whole table, so it is kept until this process commits a load.
        return run.current().once(
            (self, os.getpid(), warehouse.loads_committed),
            lambda: _checksum(warehouse, self.spelled) != self.digest,
        )

    def as_input_of(self, build: BuildScope) -> Self | None:
        if self.pipeline is not None and _is_covered(Warehouse.of(self.pipeline), self.name, build):
            return None
        return self

    def upstream_readers(self) -> set[str]:
        if self.pipeline is None:
            return set()
        receipts = partitions.receipts_of(Warehouse.of(self.pipeline), self.name).values()
        return {label for receipt in receipts for label in receipt.upstream_readers}


def _is_covered(warehouse: Warehouse, name: str, build: BuildScope) -> bool:
    """Whether the table is the task's own, or counts through the tasks that it requires."""

    def partitions(targets: Sequence[luigi.Target]) -> list[Mapping[str, object]]:
        tables = (target for target in targets if isinstance(target, Table))
        return [
            table.values for table in tables if (table.warehouse, table.name) == (warehouse, name)
        ]

    # A task for one day that requires that day's partition is taken to read no other.
    return bool(partitions(build.outputs)) or any(
        not values or (build.period and is_for(build.period, values))
        for values in partitions(build.required)
    )


def is_for(period: date, partition: Mapping[str, object]) -> bool:
    """Whether one of the partition's values is this day, hour or month."""
    month = [f"{period:%Y-%m}"] if period.day == 1 else []
    return not {str(period), period.isoformat(), *month}.isdisjoint(map(str, partition.values()))


def _checksum(warehouse: Warehouse, spelled: str) -> str:
    try:
        return warehouse.checksum(spelled)
    # The task's own query meets the same error, and reports it.
    except EtlError:
        return _MISSING
