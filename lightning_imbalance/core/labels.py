"""Reads the labels of a user's data set, loading as few items as possible."""

import hashlib
from collections.abc import Sequence
from itertools import batched
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from tqdm.auto import tqdm

from lightning_imbalance.core.fields import LABEL_NAMES, Path, as_labels, field_at, fields_of, is_named_label
from lightning_imbalance.core.protocols import TaggedSentences
from lightning_imbalance.core.seeding import generators_restored, seed_globals
from lightning_imbalance.core.targets import MAX_CLASSES, Targets
from lightning_imbalance.errors import DataError
from lightning_imbalance.functional.label_sets import label_pairs

Labels = Sequence[int] | np.ndarray | Tensor
_Read = tuple[Tensor, int]  # as from `as_labels`
_PROBES, _ITEMS_AT_ONCE = 8, 4096
_UNEQUAL = (
    "The examples have different numbers of targets. For multi-label data give each a row of zeros and ones; for "
    "sequence labelling use TaggingDataModule."
)


def read_targets(dataset: Any, rows: Tensor, labels: Labels | None = None, field: Path | None = None) -> Targets:
    """Pair ``rows`` of a data set with their labels: the given ones, those in ``field``, or those in the likeliest.

    ``labels`` has one for every row of the data set.
    """
    if not len(rows):
        raise DataError("The training set is empty.")
    source, source_rows = _unwrap_subsets(dataset, rows)
    if isinstance(source, TaggedSentences) and isinstance(source.tags, Tensor):
        sentences = Targets(torch.arange(len(source.lengths)), source.tags, source.lengths, source.tag_names)
        chosen = sentences.select(source_rows)
        return Targets(rows, chosen.labels, chosen.lengths, chosen.names, tokens=chosen.lengths)
    if labels is None:
        with generators_restored():
            found = _read_labels(source, source_rows, field)
    elif len(labels) != len(dataset):
        raise DataError(f"`labels=` has {len(labels)} entries, but the loader's data set has {len(dataset)} rows.")
    else:
        found = _in_range(as_labels(labels, rows))
    # A transform may have renumbered the classes that the names belong to.
    names = () if getattr(source, "target_transform", None) else getattr(source, "classes", ())
    names = [str(name) for name in names] if isinstance(names, Sequence) else []
    tokens = getattr(source, "token_counts", None)
    tokens = tokens[source_rows] if isinstance(tokens, Tensor) else None
    values, width = found if getattr(source, "multi_label", False) else _one_hot_as_classes(*found)
    return Targets(rows, values, None, names, tokens, num_labels=width)


def label_candidates(dataset: Any, rows: Tensor) -> list[Path]:
    """List the fields of the items that could be the label, the likeliest first."""
    with generators_restored():
        items = {row: dataset[row] for row in _spread(rows).tolist()}
    paths = [path for path, _ in fields_of(next(iter(items.values()))) if path]
    named = sorted(filter(is_named_label, paths), key=lambda path: LABEL_NAMES.index(path[-1]))
    numbers = {path: [_whole_number(item, path) for item in items.values()] for path in paths}
    whole = [path for path, values in numbers.items() if None not in values and values != list(items)]
    whole.sort(key=lambda path: isinstance(numbers[path][0], float))  # a weight of 1.0 is the least likely
    found = list(dict.fromkeys([*(named or [(1,)] * (paths == [(0,), (1,)])), *whole]))
    return found or [path for path in reversed(paths) if all(_is_set(item, path) for item in items.values())][:1]


def labels_digest(dataset: Any, examples: Targets) -> str:
    """Digest the labels, and the rows that they belong to beneath any ``Subset``."""
    _, rows = _unwrap_subsets(dataset, examples.rows)
    digest = hashlib.sha256()
    for values in (examples.rows, rows, examples.labels):
        digest.update(values.contiguous().numpy().data)
    return digest.hexdigest()


def content_digest(dataset: Any, rows: Tensor) -> str | None:
    """Digest a few items, to tell apart data sets that have the same labels. ``None`` if the items are random."""
    digests = set()
    with generators_restored():
        for seed in (0, 1):
            seed_globals(seed)
            digest = hashlib.sha256()
            for row in _spread(rows).tolist():
                for _, value in fields_of(dataset[row]):
                    digest.update(_content_bytes(value))
            digests.add(digest.hexdigest())
    return digests.pop() if len(digests) == 1 else None


def _content_bytes(value: Any) -> bytes:
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return value.detach().cpu().double().numpy().tobytes()
    if isinstance(value, Image.Image) or (isinstance(value, np.ndarray | np.number) and value.dtype != object):
        return value.tobytes()
    return repr(value).encode() if isinstance(value, int | float | list) else b""


def _spread(rows: Tensor) -> Tensor:
    return rows[torch.linspace(0, len(rows) - 1, _PROBES, dtype=torch.float64).long().unique()]


def _unwrap_subsets(dataset: Any, rows: Tensor) -> tuple[Any, Tensor]:
    while _is_plain(dataset, Subset):
        dataset, rows = dataset.dataset, torch.as_tensor(np.asarray(dataset.indices)).long()[rows]
    return dataset, rows


def _is_plain(dataset: Any, kind: Any) -> bool:
    return isinstance(dataset, kind) and getattr(type(dataset), "__getitem__", None) is kind.__getitem__


def _one_hot_as_classes(values: Tensor, width: int) -> _Read:
    if not width or not (values.count_nonzero(1) == 1).all() or (values & (values - 1)).any():
        return values, width
    return torch.cat([labels for _, labels in label_pairs(values)]), 0


def _joined(parts: list[_Read]) -> _Read:
    if len({width for _, width in parts}) > 1:
        parts = [_one_hot_as_classes(*part) for part in parts]
    if len({width for _, width in parts}) > 1:
        raise DataError(_UNEQUAL)
    return torch.cat([values for values, _ in parts]), parts[0][1]


def _read_labels(dataset: Any, rows: Tensor, field: Path | None) -> _Read:
    dataset, rows = _unwrap_subsets(dataset, rows)
    if _is_plain(dataset, ConcatDataset):
        places, parts = [], []
        for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
            start = end - len(part)
            if len(inside := ((rows >= start) & (rows < end)).nonzero()[:, 0]):
                places.append(inside)
                parts.append(_read_labels(part, rows[inside] - start, field))
        values, width = _joined(parts)
        return values[torch.cat(places).argsort()], width
    errors = []
    for path in [field] if field else label_candidates(dataset, rows):
        try:
            return _in_range(_read_field(dataset, rows, path))
        except DataError as error:
            errors.append(error)
    raise (
        errors[0]
        if errors
        else DataError(
            "No field of the data set's items holds a single whole number, so none is a class label. Pass `labels=` "
            "with the class id of every row, or for multi-label data with its row of zeros and ones."
        )
    )


def _read_field(dataset: Any, rows: Tensor, path: Path) -> _Read:
    if _is_plain(dataset, TensorDataset):
        return as_labels(dataset.tensors[path[0]], rows)
    stored = _stored_labels(dataset, path)
    if stored is not None and (translated := _translate(dataset, rows, path, stored)) is not None:
        return translated
    return _load_labels(dataset, rows, path)


def _in_range(found: _Read) -> _Read:
    labels, width = found
    if not width and (labels.min() < 0 or labels.max() >= MAX_CLASSES):
        raise DataError(
            f"The labels run from {int(labels.min())} to {int(labels.max())}, but class ids must run from 0 to below "
            f"{MAX_CLASSES:,}. Number the classes from 0, and leave unlabelled rows out of the loader."
        )
    return found


def _is_set(item: Any, path: Path) -> bool:
    try:
        return as_labels([np.asarray(field_at(item, path))])[1] > 0
    except (LookupError, TypeError, ValueError) as _:
        return False


def _whole_number(item: Any, path: Path) -> float | None:
    try:
        value = field_at(item, path)
    except LookupError:  # items of different lengths
        return None
    if isinstance(value, Tensor | np.ndarray | np.generic) and np.prod(value.shape) == 1:
        value = value.item()
    return value if isinstance(value, int | float) and float(value).is_integer() else None


def _stored_labels(dataset: Any, path: Path) -> np.ndarray | None:
    """Get the labels as the data set keeps them, which need not be as it serves them."""
    if path[0] in (getattr(dataset, "column_names", None) or ()):  # a Hugging Face data set
        stored = dataset.with_format("numpy", columns=[path[0]])[:][path[0]]
    else:
        stored = next((getattr(dataset, name) for name in LABEL_NAMES if hasattr(dataset, name)), None)
    if not hasattr(stored, "__len__") or len(stored) != len(dataset):
        return None
    try:
        array = stored.cpu().numpy() if isinstance(stored, Tensor) else np.asarray(stored)
    except ValueError:  # rows of different lengths
        return None
    return array.reshape(len(array), -1) if array.dtype.kind in "biufU" else None


def _translate(dataset: Any, rows: Tensor, path: Path, stored: np.ndarray) -> _Read | None:
    """Learn what each stored value is served as, from one item of each, and check that on others."""
    if stored.shape[1] == 1:
        _, first, inverse = np.unique(stored[rows.numpy(), 0], return_index=True, return_inverse=True)
        values, width = _load_labels(dataset, rows[torch.from_numpy(first)], path)
        values, checked = values[torch.from_numpy(inverse)], _spread(torch.arange(len(rows)))
    else:
        try:
            values, width = as_labels(stored, rows)
        except DataError:
            return None
        firsts = torch.full((width,), len(rows) - 1)
        for owners, labels in label_pairs(values):
            firsts.scatter_reduce_(0, labels, owners, "amin")
        checked = torch.cat([firsts, _spread(torch.arange(len(rows)))]).unique()
    served, served_width = _load_labels(dataset, rows[checked], path)
    return (values, width) if served_width == width and torch.equal(values[checked], served) else None


def _load_labels(dataset: Any, rows: Tensor, path: Path) -> _Read:
    progress, parts = tqdm(rows.tolist(), "Reading labels (pass `labels=` to skip this)", delay=5, leave=False), []
    for values in batched((field_at(dataset[row], path) for row in progress), _ITEMS_AT_ONCE):  # noqa: B911
        arrays = [np.asarray(value.cpu() if isinstance(value, Tensor) else value) for value in values]
        if len({array.size for array in arrays}) > 1:
            raise DataError(_UNEQUAL)
        parts.append(as_labels(np.stack([array.reshape(-1) for array in arrays])))
    return _joined(parts)
