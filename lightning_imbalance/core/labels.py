"""Reads the labels of a user's data set, loading as few items as possible."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from tqdm.auto import tqdm

from lightning_imbalance.core.fields import LABEL_NAMES, Path, as_class_ids, field_at, fields_of, is_named_label
from lightning_imbalance.core.protocols import TaggedSentences
from lightning_imbalance.core.seeding import generators_restored, seed_globals
from lightning_imbalance.core.targets import MAX_CLASSES, Targets
from lightning_imbalance.errors import DataError

Labels = Sequence[int] | np.ndarray | Tensor
_PROBES = 8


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
        found = _in_range(as_class_ids(labels)[rows])
    # A transform may have renumbered the classes that the names belong to.
    names = () if getattr(source, "target_transform", None) else getattr(source, "classes", ())
    names = [str(name) for name in names] if isinstance(names, Sequence) else []
    tokens = getattr(source, "token_counts", None)
    return Targets(rows, found, None, names, tokens[source_rows] if isinstance(tokens, Tensor) else None)


def label_candidates(dataset: Any, rows: Tensor) -> list[Path]:
    """List the fields of the items that could be the label, the likeliest first."""
    with generators_restored():
        items = {row: dataset[row] for row in _spread(rows).tolist()}
    paths = [path for path, _ in fields_of(next(iter(items.values()))) if path]
    named = sorted(filter(is_named_label, paths), key=lambda path: LABEL_NAMES.index(path[-1]))
    numbers = {path: [_whole_number(item, path) for item in items.values()] for path in paths}
    whole = [path for path, values in numbers.items() if None not in values and values != list(items)]
    whole.sort(key=lambda path: isinstance(numbers[path][0], float))  # a weight of 1.0 is the least likely
    return list(dict.fromkeys([*(named or [(1,)] * (paths == [(0,), (1,)])), *whole]))


def labels_digest(dataset: Any, examples: Targets) -> str:
    """Digest the labels, and the rows that they belong to beneath any ``Subset``."""
    _, rows = _unwrap_subsets(dataset, examples.rows)
    return hashlib.sha256(torch.cat([examples.rows, rows, examples.labels]).numpy().data).hexdigest()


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


def _read_labels(dataset: Any, rows: Tensor, field: Path | None) -> Tensor:
    dataset, rows = _unwrap_subsets(dataset, rows)
    if _is_plain(dataset, ConcatDataset):
        labels = torch.empty_like(rows)
        for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
            start = end - len(part)
            if (inside := (rows >= start) & (rows < end)).any():
                labels[inside] = _read_labels(part, rows[inside] - start, field)
        return labels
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
            "with the class id of every row. Multi-label targets are not supported."
        )
    )


def _read_field(dataset: Any, rows: Tensor, path: Path) -> Tensor:
    if _is_plain(dataset, TensorDataset):
        return as_class_ids(dataset.tensors[path[0]].cpu()[rows])
    stored = _stored_labels(dataset, path)
    if stored is not None and (translated := _translate(dataset, rows, path, stored[rows.numpy()])) is not None:
        return translated
    return _load_labels(dataset, rows, path)


def _in_range(labels: Tensor) -> Tensor:
    if labels.min() < 0 or labels.max() >= MAX_CLASSES:
        raise DataError(
            f"The labels run from {int(labels.min())} to {int(labels.max())}, but class ids must run from 0 to below "
            f"{MAX_CLASSES:,}. Number the classes from 0, and leave unlabelled rows out of the loader."
        )
    return labels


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
    return array.reshape(-1) if array.size == len(dataset) and array.dtype.kind in "biufU" else None


def _translate(dataset: Any, rows: Tensor, path: Path, stored: np.ndarray) -> Tensor | None:
    """Learn what each stored value is served as, from one item of each, and check that on others."""
    _, first, inverse = np.unique(stored, return_index=True, return_inverse=True)
    labels = _load_labels(dataset, rows[torch.from_numpy(first)], path)[torch.from_numpy(inverse)]
    checked = _spread(torch.arange(len(rows)))
    return labels if torch.equal(labels[checked], _load_labels(dataset, rows[checked], path)) else None


def _load_labels(dataset: Any, rows: Tensor, path: Path) -> Tensor:
    progress = tqdm(rows.tolist(), "Reading labels (pass `labels=` to skip this)", delay=5, leave=False)
    values = [field_at(dataset[row], path) for row in progress]
    arrays = [np.asarray(value.cpu() if isinstance(value, Tensor) else value) for value in values]
    if len({array.size for array in arrays}) > 1:
        raise DataError(
            "The examples have different numbers of targets. Multi-label and per-token targets are not supported; "
            "for sequence labelling use TaggingDataModule."
        )
    return as_class_ids(np.stack([array.reshape(-1) for array in arrays]))
