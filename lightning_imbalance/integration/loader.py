"""Makes the user's DataLoader follow a plan, without changing it."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_imbalance.core.grouping import groups_rows
from lightning_imbalance.core.labels import read_targets
from lightning_imbalance.core.plan import SamplingPlan
from lightning_imbalance.core.protocols import UNLABELLED
from lightning_imbalance.core.sampler import RebalancedSampler
from lightning_imbalance.core.seeding import SeededRows, derive_seed, generators_restored, seed_globals
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.functional.ragged import length_mask


def single_loader(loaders: Any) -> DataLoader:
    """Check that the training data is one DataLoader whose batches we can choose."""
    if not isinstance(loaders, DataLoader):
        raise ConfigurationError(f"The training data is a {type(loaders).__name__}. Wrap a data set in a DataLoader.")
    if isinstance(loaders.dataset, IterableDataset):
        raise ConfigurationError(
            "This method needs row ids, which an IterableDataset lacks. Use `Rebalance()` by itself, or a map-style "
            "data set, with __getitem__ and __len__."
        )
    if loaders.batch_sampler is None:
        raise ConfigurationError(
            "The training loader has batch_size=None, so the rows of a batch cannot be chosen. Give `batch_size=` or "
            "`batch_sampler=`."
        )
    return loaders


def sampler_of(loader: DataLoader) -> Any:
    """Give the sampler of rows, which ``loader.sampler`` is not when a batch sampler was passed."""
    return loader.batch_sampler.sampler  # type: ignore[union-attr]


def rows_and_draws(sampler: Any) -> tuple[Tensor, int]:
    """Find the rows that a sampler may serve, and how many it serves in an epoch over all ranks."""
    kind = type(sampler)
    if kind is DistributedSampler:
        return torch.arange(len(sampler.dataset)), len(sampler.dataset)
    if kind in (RandomSampler, SequentialSampler):
        return torch.arange(len(sampler.data_source)), len(sampler)
    if kind is SubsetRandomSampler or isinstance(sampler, list | tuple | range | np.ndarray | Tensor):
        indices = sampler.indices if kind is SubsetRandomSampler else sampler
        return torch.tensor(np.asarray(indices)).long().sort().values, len(indices)
    cause = (
        "sets sampling weights too"
        if isinstance(sampler, WeightedRandomSampler | RebalancedSampler)
        else "would be ignored"
    )
    raise ConfigurationError(
        f"The training loader's {kind.__name__} {cause}, because the callback chooses the rows. Remove `sampler=`; "
        "to train on part of the data set, use a Subset or a SubsetRandomSampler."
    )


def class_counts_of(loaders: Any) -> tuple[Tensor, Tensor] | None:
    """Count the examples of each class in a loader that follows no plan, and the draws that each can expect.

    Gives ``None`` for a loader whose rows cannot be known.
    """
    try:
        loader = single_loader(loaders)
        if groups_rows(loader.batch_sampler):
            return None
        sampler = sampler_of(loader)
        sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)  # under DDP, Lightning wraps it
        weighted = isinstance(sampler, WeightedRandomSampler | RebalancedSampler)
        rows = torch.arange(len(sampler.weights)) if weighted else rows_and_draws(sampler)[0]
    except ConfigurationError:
        return None
    examples = read_targets(loader.dataset, rows)
    weights = sampler.weights if weighted else torch.ones(len(rows), dtype=torch.float64)
    drawn = examples.count_classes(weights * len(rows) / weights.sum())
    return examples.prior_counts(examples.class_counts, len(rows)), examples.prior_counts(drawn, len(rows))


class SeededBatches:
    """A batch sampler that seeds whichever process loads each batch.

    Args:
        source: Gives each batch's rows and seed. It is called anew for every pass.
        in_workers: Whether the loader has workers.
    """

    def __init__(self, source: Callable[[], Iterable[tuple[list[int], int]]], in_workers: bool) -> None:
        self._source = source
        self._in_workers = in_workers

    def __iter__(self) -> Iterator[list[int]]:
        for rows, seed in self._source():
            if not self._in_workers:
                seed_globals(seed)
            yield SeededRows(rows, seed) if self._in_workers else rows


def with_batches(loader: DataLoader, source: Callable[[], Iterable[tuple[list[int], int]]]) -> DataLoader:
    """Copy a loader so that it loads the rows that ``source`` gives, in order and with their seeds."""
    clone = copy.copy(loader)
    batches = SeededBatches(source, in_workers=loader.num_workers > 0)
    # DataLoader refuses a new batch sampler through setattr.
    vars(clone).update(batch_sampler=batches, _iterator=None, in_order=True, generator=None)
    return clone


class PlannedLoader:
    """Stands in for the user's loader during ``fit``. Public attributes, such as ``dataset``, are the original's."""

    def __init__(self, loader: DataLoader, plan: SamplingPlan, first_batch: Callable[[], int]) -> None:
        self.original = loader
        self._plan = plan
        self._first_batch = first_batch
        self._loader = with_batches(loader, self._remaining_batches)
        self._first = 0
        self._scoring: DataLoader | None = None
        self._to_score: list[tuple[list[int], int]] = []

    def __len__(self) -> int:
        return self._plan.num_batches

    def __iter__(self) -> Iterator[Any]:
        # Lightning asks for an iterator before the hooks that settle the plan. A generator waits for the first batch.
        self._first = self._first_batch()
        if self._first >= len(self):
            return
        examples = self._plan.examples
        partly_labelled = examples.are_tags and bool((examples.labels == UNLABELLED).any())
        for index, batch in enumerate(self._loader, self._first):
            yield self._with_planned_tags(batch, index) if partly_labelled or examples.is_model_labelled else batch

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("original", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.original, name)

    @property
    def is_model_labelled(self) -> bool:
        """Whether some of the batches' labels are a model's."""
        return self._plan.examples.is_model_labelled

    def load(self, batches: list[Tensor], seeds: list[int], validation: Any) -> Iterable[Any]:
        """Load batches of rows outside training, with workers of their own that last for the fit."""
        self._to_score = list(zip((rows.tolist() for rows in batches), seeds, strict=True))
        if self._scoring is None:
            self._scoring = with_batches(self.original, lambda: self._to_score)
            vars(self._scoring)["persistent_workers"] = self.original.num_workers > 0
            if isinstance(validation, DataLoader):
                self._scoring.collate_fn = validation.collate_fn  # the training one may mix examples
        return self._scoring

    def load_here(self, rows: Tensor) -> Any:
        """Load one training batch in this process."""
        with generators_restored():
            seed_globals(0)
            return next(iter(DataLoader(self.dataset, batch_sampler=[rows.tolist()], collate_fn=self.collate_fn)))

    def stop_workers(self) -> None:
        """End persistent workers."""
        for loader in (self._loader, self._scoring):
            if loader is not None and loader._iterator is not None:
                loader._iterator._shutdown_workers()  # type: ignore[attr-defined]
                loader._iterator = None

    def _remaining_batches(self) -> Iterator[tuple[list[int], int]]:
        plan, sharding = self._plan, self._plan.layout
        rows = plan.examples.rows_of(plan.order).numpy()
        for index in range(self._first, len(self)):
            yield rows[sharding.batch(index)].tolist(), derive_seed(plan.seed, "load", plan.epoch, index, sharding.rank)

    def _with_planned_tags(self, batch: dict[str, Tensor], index: int) -> dict[str, Tensor]:
        """Give the plan's tags in place of the data set's, which include some that nobody has been asked about."""
        drawn = self._plan.batch(index)
        assert drawn.lengths is not None
        words = length_mask(drawn.lengths, batch["labels"].shape[1])
        return {**batch, "labels": batch["labels"].masked_scatter(words, drawn.labels)}
