"""Converts between Arrow tables and pandas DataFrames without altering any value."""

from decimal import Decimal
from typing import TYPE_CHECKING, Any

from etl.core.errors import EtlError

if TYPE_CHECKING:
    import pandas
    import pyarrow


def to_pandas(table: "pyarrow.Table") -> "pandas.DataFrame":
    import pandas

    # NumPy's types would make floats of whole numbers beside NULLs, and times of dates.
    frame: pandas.DataFrame = table.to_pandas(types_mapper=pandas.ArrowDtype, ignore_metadata=True)
    return frame


def to_arrow(rows: Any) -> "pyarrow.Table":
    """Return a DataFrame or an Arrow table as an Arrow table. A named index becomes columns."""
    import pyarrow

    if isinstance(rows, pyarrow.Table):
        return _with_narrow_decimals(rows)
    import pandas

    if not isinstance(rows, pandas.DataFrame):
        raise EtlError(
            f"Give rows as etl.Rows, a DataFrame or an Arrow table, not as {type(rows).__name__}."
        )
    if named := [name for name in rows.index.names if name is not None and name not in rows]:
        rows = rows.reset_index(named)
    try:
        table = pyarrow.Table.from_pandas(
            _with_long_integers_as_decimals(rows), preserve_index=False
        )
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        cause = ". ".join(map(str, error.args))
        raise EtlError(f"The DataFrame cannot be loaded: {cause}.") from None
    fields = []
    for field, dtype in zip(table.schema, rows.dtypes, strict=True):
        # Python's decimals have no declared size, and the next load's may be larger.
        if pyarrow.types.is_decimal128(field.type) and pandas.api.types.is_object_dtype(dtype):
            field = field.with_type(pyarrow.decimal128(38, field.type.scale))
        elif pyarrow.types.is_null(field.type):
            field = field.with_type(pyarrow.string())
        fields.append(field)
    return _with_narrow_decimals(table.cast(pyarrow.schema(fields)))


def _with_long_integers_as_decimals(frame: "pandas.DataFrame") -> "pandas.DataFrame":
    """Convert integers of over 64 bits to decimals, since Arrow does not take them."""
    import pandas

    frame = frame.copy(deep=False)
    for name, column in frame.items():
        is_whole = column.dtype == object and pandas.api.types.infer_dtype(column) == "integer"
        if is_whole and not column.dropna().between(-(2**63), 2**63 - 1).all():
            frame[name] = column.map(lambda n: Decimal(int(n)), na_action="ignore")
    return frame


def _with_narrow_decimals(table: "pyarrow.Table") -> "pyarrow.Table":
    """Cast decimals to at most 38 digits, since DuckDB would read wider ones as floats."""
    import pyarrow

    for place, field in enumerate(table.schema):
        if not has_wide_decimals(field.type):
            continue
        try:
            narrow = table[place].cast(pyarrow.decimal128(38, min(field.type.scale, 38)))
        except (pyarrow.ArrowException, AttributeError):
            raise EtlError(
                f"The column {field.name} is {field.type}, and a decimal may have at most 38 "
                "digits. Cast it to a smaller decimal, or to text."
            ) from None
        table = table.set_column(place, field.name, narrow)
    return table


def has_wide_decimals(kind: "pyarrow.DataType") -> bool:
    """Whether a type is, or contains, a decimal of more than 38 digits."""
    members = (kind.field(place).type for place in range(kind.num_fields))
    return getattr(kind, "precision", 0) > 38 or any(map(has_wide_decimals, members))
