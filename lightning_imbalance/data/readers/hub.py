"""Hugging Face data sets, by name or from a folder."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd
from lightning.pytorch.utilities import rank_zero_info

from lightning_imbalance.data.columns import Columns
from lightning_imbalance.data.files import split_named_by
from lightning_imbalance.data.tables import Table
from lightning_imbalance.errors import DataError, some_of
from lightning_imbalance.extras import require


def hub_splits(name: str, config: str | None, splits: dict[str, str] | None, extra: str) -> Iterator[tuple[str, Any]]:
    """Load a data set and give each of our splits with its part. ``splits`` maps ours to the data set's own."""
    datasets = require("datasets", extra)
    try:
        parts = datasets.load_dataset(name, config)
    except (OSError, ValueError, RuntimeError) as error:
        raise DataError(f"Could not load the Hugging Face data set {name!r}: {error}") from error
    named = [(ours, theirs) for theirs in parts if (ours := split_named_by(theirs))]
    is_ambiguous, splits = not splits and len(dict(named)) < len(named), splits or dict(named)
    if is_ambiguous or "train" not in splits or set(splits.values()) - set(parts):
        raise DataError(f"{name!r} has the splits {some_of(parts)}. Choose among them with --data.dataset_splits.")
    if left := [theirs for theirs in parts if theirs not in splits.values()]:
        rank_zero_info(f"{name}: leaves the split(s) {some_of(left)}.")
    for ours, theirs in splits.items():
        yield ours, parts[theirs]


def hub_table(part: Any, source: str) -> Table:
    """Turn a part into a table, with class names in place of their numbers."""
    cells = part.to_pandas().set_axis(pd.RangeIndex(len(part)))
    for column, feature in part.features.items():
        if hasattr(feature, "names"):  # a withheld label is -1, and becomes an empty cell
            cells[column] = cells[column].map(dict(enumerate(feature.names)))
        elif names := getattr(getattr(feature, "feature", None), "names", None):
            cells[column] = pd.Series([[names[label] for label in own] for own in cells[column]], dtype=object)
    return Table(source, cells)


def hub_images(part: Any, columns: Columns, source: str) -> tuple[pd.DataFrame, list[str]]:
    """Give a part's rows, each with its ``image`` still encoded, and the data set's own order of the classes."""
    pictures = [name for name, feature in part.features.items() if type(feature).__name__ == "Image"]
    if len(pictures) != 1 and columns.input not in pictures:
        raise DataError(f"{source} has {len(pictures)} image columns. Name one with --data.path_column.")
    table, picture = hub_table(part, source), str(columns.input or pictures[0])
    encoded = table.cells[picture].map(lambda cell: cell["bytes"] or cell["path"])
    table.cells[picture] = f"{source}:" + table.cells.index.astype(str)
    rows = replace(columns, input=picture).labelled_rows(table, header=True)
    features = (feature.names for feature in part.features.values() if hasattr(feature, "names"))
    return rows.assign(image=encoded), next((names for names in features if set(rows["label"]) <= set(names)), [])
