"""A table as it was read, whatever its format."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from lightning.pytorch.utilities import rank_zero_info

from lightning_imbalance.errors import DataError, some_of


@dataclass
class Table:
    """Cells by column name, indexed by line. The columns of a file without a header are named "0", "1" and so on."""

    source: str
    cells: pd.DataFrame
    header_line: int | None = 0  # 0 in a format whose columns always have names
    delimiter: str | None = None

    @property
    def has_header(self) -> bool:
        """Whether the columns have names."""
        return self.header_line is not None

    def say_what_is_read(self, roles: dict[str, list[str]]) -> None:
        """Name the columns that serve as each role, and those that are left."""
        read = "; ".join(f"{some_of(columns, 4)} as the {role}" for role, columns in roles.items() if columns)
        left = [name for name in self.cells.columns if not any(name in columns for columns in roles.values())]
        rank_zero_info(f"{self.source}: reads {read}." + (f" It leaves {some_of(left)}." if left else ""))

    def find(self, name: str) -> str | None:
        """Find a column, whatever its case."""
        if name in self.cells.columns:
            return name
        return next((column for column in self.cells.columns if name_key(column) == name_key(name)), None)

    def require(self, name: str) -> str:
        """Find a column, or list those there are."""
        if (column := self.find(name)) is None:
            raise DataError(f"{self.source} has no column {name!r}. Its columns are {some_of(self.cells.columns, 20)}.")
        return column

    def id_column(self, given: str | None = None) -> str | None:
        """Find the column of ids."""
        return self.require(given) if given else self.find("id")

    def ids(self, given: str | None = None) -> pd.Series:
        """Give each row's id: that of its column, or else the file's name and the line."""
        if (column := self.id_column(given)) is not None:
            return self.text(column)
        return f"{Path(self.source).name}:" + self.lines

    @cached_property
    def lines(self) -> pd.Series:
        """Each row's line, as text."""
        return pd.Series(self.cells.index, self.cells.index, "int64[pyarrow]").astype("string[pyarrow]")

    def text(self, column: str) -> pd.Series:
        """Give a column as text, with "" for an empty cell."""
        values = self.cells[column]
        if not isinstance(values.dtype, pd.StringDtype):
            values = values.astype(object).map(lambda value: self._as_text(value, column)).astype("string")
        return values.fillna("")

    def _as_text(self, value: Any, column: str) -> str:
        if isinstance(value, str):
            return value
        if pd.api.types.is_list_like(value):
            raise DataError(
                f"{self.source}: column {column!r} holds lists or objects, where each row needs a single value."
            )
        return cell_text(value)


def name_key(name: str) -> str:
    """Reduce a column's name to what matters when looking for it."""
    return name.strip().casefold().replace(" ", "_")


def cell_text(value: Any) -> str:
    """Write a typed cell as a person would: 1.0 as "1", and a missing value as ""."""
    if pd.isna(value):
        return ""
    return str(int(value)) if isinstance(value, float) and math.isfinite(value) and value.is_integer() else str(value)


def is_blank(cells: pd.Series) -> pd.Series:
    """Mark the texts that hold nothing but spaces."""
    return (cells == "") | cells.str.isspace()
