"""Looks at the first rows of an ``IterableDataset``, and loses none of them."""

import copy
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_imbalance.core.seeding import generators_restored
from lightning_imbalance.errors import ConfigurationError

_FIRST_ROWS = 512


def is_stream(loader: Any) -> bool:
    """Tell whether a loader's rows cannot be asked for by number."""
    return isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset)


def look_ahead(loader: DataLoader) -> tuple[DataLoader, DataLoader]:
    """Give a loader of the stream's first rows, and one to train on."""
    if loader.batch_size is None:
        raise ConfigurationError("The stream must give single rows, and its loader a `batch_size`.")
    with generators_restored():
        rows = iter(loader.dataset)
        first: Any = list(islice(rows, _FIRST_ROWS))
    sample = DataLoader(first, loader.batch_size, collate_fn=loader.collate_fn)
    if not any(isinstance(own, Iterator) for own in (loader.dataset, *vars(loader.dataset).values())):
        return sample, loader
    replayed = copy.copy(loader)  # the stream runs only once
    vars(replayed)["dataset"] = _Replayed(loader.dataset, chain(first, rows))
    return sample, replayed


class _Replayed(IterableDataset):
    def __init__(self, dataset: Any, first_pass: Iterator[Any]) -> None:
        self._dataset, self._passes = dataset, [first_pass]

    def __iter__(self) -> Iterator[Any]:
        return self._passes.pop() if self._passes else iter(self._dataset)
