"""Has a user's batch sampler group the rows that a plan draws."""

import copy
import random
from collections.abc import Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_imbalance.core.seeding import generators_restored, seed_globals
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.functional.sampling import systematic_draw

_PLAIN = (RandomSampler, SequentialSampler, SubsetRandomSampler, DistributedSampler)
_LEAST_COVERED = 0.8  # a sampler may drop the last batch of each bucket


def groups_rows(batch_sampler: Any) -> bool:
    """Tell whether a loader's batch sampler does more than cut shuffled rows into equal batches."""
    return type(batch_sampler) is not BatchSampler or hasattr(batch_sampler.sampler, "lengths")


class Grouping:
    """Feeds the drawn rows to a copy of the sampler: through its inner ``sampler``, or as its ``lengths`` or data set.

    A sampler that cannot be fed, because it has made its buckets in advance, keeps its batches. They are then drawn by
    their weight, and each is filled from its own rows.

    Attributes:
        rows: The data set's rows that it serves.
        num_batches: The batches of its own epoch, over all ranks.
        batch_size: Their median size.
    """

    def __init__(self, batch_sampler: Any, dataset: Any) -> None:
        self._sampler, self._dataset = batch_sampler, dataset
        batches = self._batches(None, seed=0)
        if not batches:
            raise ConfigurationError(f"The {type(batch_sampler).__name__} gives no batches.")
        served, inner = torch.cat(batches), getattr(batch_sampler, "sampler", None)
        self.rows = torch.arange(len(dataset))
        if isinstance(inner, SubsetRandomSampler):
            self.rows = torch.tensor(np.asarray(inner.indices)).long().unique()
        if (distinct := len(served.unique())) < len(served) or distinct < _LEAST_COVERED * len(self.rows):
            raise ConfigurationError(
                f"The training loader's {type(batch_sampler).__name__} repeats rows or leaves many out, so it may "
                "balance the classes already. Remove it, or have it serve each row once; to train on part of the data "
                "set, use a Subset."
            )
        self.num_batches, self.batch_size = len(batches), int(np.median(list(map(len, batches))))
        probe = self.rows[torch.arange(len(self.rows)) // 2 * 2]
        try:
            fed = torch.cat(self._batches(probe, seed=0))
            self._can_be_fed = bool(torch.isin(fed, probe).all()) and self._follows_its_input(batches)
        except Exception:  # the user's code, on attributes that it never expected to change
            self._can_be_fed = False

    def group(self, rows: Tensor, count: int, generator: torch.Generator) -> list[Tensor]:
        """Give ``count`` batches of the drawn rows. To reach that number, a few are left out or repeated."""
        seed = int(torch.randint(2**31, (), generator=generator))
        if self._can_be_fed and (batches := self._batches(rows, seed)):
            turns = systematic_draw(torch.ones(len(batches)), count, generator).sort().values
            return [batches[turn] for turn in turns]
        weights = torch.bincount(rows, minlength=len(self._dataset)).double()
        batches = self._batches(None, seed)
        turns = systematic_draw(torch.stack([weights[own].mean() for own in batches]), count, generator)
        return [own[systematic_draw(weights[own], len(own), generator)] for own in (batches[turn] for turn in turns)]

    def _follows_its_input(self, plain: list[Tensor]) -> bool:
        """Batches that were made in advance come out the same, as positions, whatever is fed."""
        if type(getattr(self._sampler, "sampler", None)) in _PLAIN:
            return True
        turned = self.rows.roll(len(self.rows) // 3)
        places = torch.empty(len(self._dataset), dtype=torch.long).index_put_((turned,), self.rows)
        found = [places[own].tolist() for own in self._batches(turned, seed=0)]
        return found != [own.tolist() for own in plain]

    def _batches(self, rows: Tensor | None, seed: int) -> list[Tensor]:
        with generators_restored():
            seed_globals(seed)
            sampler, gives_places = self._copy(self._sampler, rows, seed)
            batches = [torch.as_tensor(np.asarray(batch)).long() for batch in sampler]
        return [rows[own] if gives_places and rows is not None else own for own in batches if len(own)]

    def _copy(self, sampler: Any, rows: Tensor | None, seed: int) -> tuple[Any, bool]:
        """Give a seeded copy for one rank, and whether it yields places among ``rows`` and not rows."""
        if isinstance(sampler, WeightedRandomSampler):
            raise ConfigurationError("The batch sampler's WeightedRandomSampler sets sampling weights too. Remove it.")
        if type(sampler) in _PLAIN and (rows is not None or isinstance(sampler, DistributedSampler)):
            return (torch.randperm(len(self._dataset)) if rows is None else rows).tolist(), False
        if not hasattr(sampler, "__dict__"):
            return sampler, False
        own, gives_places = copy.copy(sampler), False
        for name, value in vars(sampler).items():
            if name in ("num_replicas", "world_size", "rank", "epoch"):
                vars(own)[name] = {"rank": 0, "epoch": seed % 2**20}.get(name, 1)
            elif isinstance(value, torch.Generator):
                vars(own)[name] = torch.Generator().manual_seed(seed)
            elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
                vars(own)[name] = (
                    np.random.default_rng(seed) if isinstance(value, np.random.Generator) else type(value)(seed)
                )
        if hasattr(sampler, "sampler"):
            own.sampler, gives_places = self._copy(sampler.sampler, rows, seed)
        elif rows is not None:
            gives_places = True
            for name, value in vars(sampler).items():
                if value is self._dataset:
                    vars(own)[name] = Subset(value, rows.tolist())
                elif "len" in name and isinstance(value, Sized) and len(value) == len(self._dataset):
                    is_array = isinstance(value, Tensor | np.ndarray)
                    vars(own)[name] = value[rows.numpy()] if is_array else [value[row] for row in rows.tolist()]  # type: ignore[index]
        return own, gives_places
