"""Finds the label among the fields of an item or a batch."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_imbalance.errors import DataError
from lightning_imbalance.functional.label_sets import pack_sets

Path = tuple[Any, ...]
LABEL_NAMES = ("labels", "label", "targets", "target", "y")
_VALUES_AT_ONCE = 1 << 22


def fields_of(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Walk nested tuples, lists, dicts and dataclasses. A list of numbers is one field."""
    children: Any
    if isinstance(value, Mapping):
        children = value.items()
    elif dataclasses.is_dataclass(value):
        children = vars(value).items()
    elif isinstance(value, tuple | list) and not (path and all(isinstance(item, int | float) for item in value)):
        children = enumerate(value)
    else:
        yield path, value
        return
    for key, child in children:
        yield from fields_of(child, (*path, key))


def field_at(value: Any, path: Path) -> Any:
    """Follow a path that :func:`fields_of` gave."""
    for key in path:
        value = value[key] if hasattr(value, "__getitem__") else getattr(value, key)
    return value


def is_named_label(path: Path) -> bool:
    """Tell whether a field goes by one of the usual names for a label."""
    return bool(path) and path[-1] in LABEL_NAMES


def as_labels(values: Any, rows: Tensor | None = None) -> tuple[Tensor, int]:
    """Read a class id for each of ``rows``, and 0; or from rows of zeros and ones, packed sets and their width."""
    if not isinstance(values, Tensor):
        values = np.asarray(values)
        if values.dtype.kind not in "biuf":
            raise DataError(
                "The labels are not numbers. Pass `labels=` with the class id of every row of the data set."
            )
    table, rows = values.reshape(len(values), -1), torch.arange(len(values)) if rows is None else rows
    width, parts = table.shape[1], []
    for part in rows.split(max(_VALUES_AT_ONCE // max(width, 1), 1)):
        own = (
            table[part].detach().cpu() if isinstance(table, Tensor) else torch.tensor(table[part.numpy()].astype(float))
        )
        if width != 1 and not (width and ((own == 0) | (own == 1)).all()):
            raise DataError(
                f"Each example has {width} target values, not all 0 or 1, so the targets are soft or one for each "
                "token. Give each example a class id, or for multi-label data a row of zeros and ones."
            )
        if width == 1 and (own != own.long()).any():
            raise DataError("The labels are not whole numbers. Sampling by class needs one class id for each example.")
        parts.append(own[:, 0].long() if width == 1 else pack_sets(own))
    return torch.cat(parts), width * (width > 1)


def label_column(labels: Tensor) -> Tensor:
    """Flatten a batch's labels, which may be a column or one-hot rows."""
    return labels if labels.ndim == 1 else labels[:, 0] if labels.shape[1] == 1 else labels.argmax(1)


def find_label_field(batch: Any, labels: Tensor, likeliest: Path = ()) -> Path | None:
    """Locate these labels in a batch, or where convention has them. ``None`` if it holds nothing like labels."""
    tensors = {path: value for path, value in fields_of(batch) if isinstance(value, Tensor) and value.ndim in (1, 2)}
    paths = sorted(tensors, key=lambda path: (path != likeliest, not is_named_label(path), path != (1,)))
    read = label_column if labels.ndim == 1 else torch.clone
    same = [path for path in paths if torch.equal(read(tensors[path]).cpu().long(), labels.long())]
    usual = [path for path in paths if is_named_label(path) or path == (1,) or tensors[path][:1].numel() == 1]
    return next(iter(same or usual), None)
