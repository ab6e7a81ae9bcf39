"""The rows of a target's files, as an Arrow table or a pandas DataFrame."""

import abc
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etl.core import frames

if TYPE_CHECKING:
    import pandas
    import pyarrow


class Tabular(abc.ABC):
    @abc.abstractmethod
    def files(self) -> list[Path]:
        """The files that hold its data."""

    def to_arrow(
        self, columns: Mapping[str, Any] | None = None, spelling: Any = None
    ) -> "pyarrow.Table":
        """All its rows. Those of CSV and JSON are text, unless `columns` declares their types."""
        from etl.sources import tables

        return tables.to_arrow(self.files(), columns, spelling)

    def to_pandas(
        self, columns: Mapping[str, Any] | None = None, spelling: Any = None
    ) -> "pandas.DataFrame":
        """As `to_arrow()`. The columns keep their Arrow types, so no value is altered."""
        return frames.to_pandas(self.to_arrow(columns, spelling))
