"""A month's small tables, from the two groupings that the warehouse returns."""

from decimal import Decimal
from typing import TYPE_CHECKING, Any

import etl

if TYPE_CHECKING:
    import pyarrow

FLAGS = {
    "is_outside_month": "picked up outside the file's month",
    "is_negative_fare": "negative fare",
    "ends_before_start": "ends before it starts",
}

# Each warehouse has its own types for counts, sums, hours and truth values, so all are cast.
_MEASURES = "sum(trips)::BIGINT AS trips, sum(total_amount::DECIMAL(18,2))::DECIMAL(18,2)"
_IS_FLAGGED = " OR ".join(f"{flag}::BOOLEAN" for flag in FLAGS)


def daily(by_time: etl.Rows) -> etl.Rows:
    return _totals(by_time, "pickup_day::DATE AS day")


def hourly(by_time: etl.Rows) -> etl.Rows:
    return _totals(by_time, "pickup_hour::INTEGER AS hour")


def zoned(by_zone: etl.Rows) -> etl.Rows:
    return _totals(by_zone, "pickup_location_id::INTEGER AS location_id", f"NOT ({_IS_FLAGGED})")


def _totals(rows: etl.Rows, key: str, where: str = "true") -> etl.Rows:
    return etl.Rows(
        f"SELECT {key}, {_MEASURES} AS total_amount FROM ({rows.sql}) "
        f"WHERE {where} GROUP BY 1 ORDER BY 1"
    )


def left_out(by_zone: "pyarrow.Table") -> dict[str, tuple[int, str]]:
    """The trips and amount under each flag, and under `any`, which counts a trip once."""
    groups = by_zone.to_pylist()

    def total(*flags: str) -> tuple[int, str]:
        flagged: list[Any] = [group for group in groups if any(group[flag] for flag in flags)]
        amount = sum((Decimal(group["total_amount"]) for group in flagged), Decimal(0))
        return sum(int(group["trips"]) for group in flagged), f"{amount:.2f}"

    return {"any": total(*FLAGS), **{flag: total(flag) for flag in FLAGS}}
