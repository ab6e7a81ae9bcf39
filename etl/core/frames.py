"""Between Arrow tables and pandas DataFrames, with no value altered. Both are imported on use."""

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
    """A DataFrame or an Arrow table as the latter. A named index becomes columns."""
    import pyarrow

    if isinstance(rows, pyarrow.Table):
        return rows
    import pandas

    if not isinstance(rows, pandas.DataFrame):
        raise EtlError(
            f"Give rows as etl.Rows, a DataFrame or an Arrow table, not as {type(rows).__name__}."
        )
    if named := [name for name in rows.index.names if name is not None and name not in rows]:
        rows = rows.reset_index(named)
    try:
        table = pyarrow.Table.from_pandas(rows, preserve_index=False)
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
    return table.cast(pyarrow.schema(fields))
