"""Parquet files."""

from pathlib import Path

import pandas as pd

from lightning_imbalance.data.tables import Table
from lightning_imbalance.errors import DataError


def read_parquet(path: Path) -> Table:
    """Read a file, with its rows counted from 1."""
    try:
        cells = pd.read_parquet(path, dtype_backend="numpy_nullable").rename(columns=str)
    except (OSError, ValueError, KeyError) as error:
        raise DataError(f"{path} is not a readable parquet file: {error}") from None
    return Table(str(path), cells.set_axis(range(1, len(cells) + 1)))
