"""Finds the label among the fields of an item or a batch."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_imbalance.errors import DataError

Path = tuple[Any, ...]
LABEL_NAMES = ("labels", "label", "targets", "target", "y")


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


def as_class_ids(values: Any) -> Tensor:
    """Read one class id a row from numbers, a column of numbers or one-hot rows."""
    array = values.detach().cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise DataError("The labels are not numbers. Pass `labels=` with the class id of every row of the data set.")
    table = torch.tensor(array.reshape(len(array), -1).astype(np.float64))
    if table.shape[1] > 1:
        if not (((table == 0) | (table == 1)).all() and (table.sum(1) == 1).all()):
            raise DataError(
                f"Each example has {table.shape[1]} target values, so the targets are multi-label, soft or one for "
                "each token. Sampling by class needs a single class for each example: use single-label targets."
            )
        return table.argmax(1)
    if (table != table.round()).any():
        raise DataError("The labels are not whole numbers. Sampling by class needs one class id for each example.")
    return table[:, 0].long()


def label_column(labels: Tensor) -> Tensor:
    """Flatten a batch's labels, which may be a column or one-hot rows."""
    return labels if labels.ndim == 1 else labels[:, 0] if labels.shape[1] == 1 else labels.argmax(1)


def find_label_field(batch: Any, labels: Tensor, likeliest: Path = ()) -> Path | None:
    """Locate these labels in a batch, or where convention has them. ``None`` if it holds nothing like labels."""
    tensors = {path: value for path, value in fields_of(batch) if isinstance(value, Tensor) and value.ndim in (1, 2)}
    paths = sorted(tensors, key=lambda path: (path != likeliest, not is_named_label(path), path != (1,)))
    same = [path for path in paths if torch.equal(label_column(tensors[path]).cpu().long(), labels)]
    usual = [path for path in paths if is_named_label(path) or path == (1,) or tensors[path][:1].numel() == 1]
    return next(iter(same or usual), None)
