"""Rebalanced sampling for any training loop."""

import math
from collections.abc import Iterator
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, distributed
from torch.utils.data import Dataset, DistributedSampler

from lightning_imbalance.core.labels import read_targets
from lightning_imbalance.core.plan import SamplingPlan, Sharding
from lightning_imbalance.errors import ConfigurationError


class RebalancedSampler(DistributedSampler):
    """Draws each example in proportion to ``n_c ** -power``, anew in each epoch. Under DDP it shards itself.

    Args:
        labels: Each row's class, as a number or a name, or its row of zeros and ones; or the data set itself.
        power: 1 gives every class the same share, and 0 is plain shuffling.
        seed: The same on every rank.
        num_replicas: By default the size of the process group. Give 1 where something else shards the batches, as
            the Hugging Face Trainer does.
        rank: By default this process's.

    Example:
        >>> sorted(RebalancedSampler(["a", "a", "a", "a", "a", "b"], power=1))[3:]
        [5, 5, 5]
    """

    def __init__(
        self, labels: Any, power: float = 0.5, seed: int = 0, num_replicas: int | None = None, rank: int | None = None
    ) -> None:
        if not 0 <= power < math.inf:
            raise ConfigurationError(f"`power` must be 0 or more, not {power}.")
        rows = torch.arange(len(labels))
        if isinstance(labels, Dataset) or hasattr(labels, "column_names"):
            self.targets = read_targets(labels, rows)
        else:
            values = labels if isinstance(labels, Tensor) else np.asarray(labels)
            if values.ndim == 1 and not isinstance(values, Tensor) and values.dtype.kind in "OSU":
                values = np.unique(values.astype(str), return_inverse=True)[1]
            self.targets = read_targets(rows, rows, values)
        self.weights = self.targets.prior_probabilities(power)
        self.seed, self.epoch, self._ranks = seed, 0, (num_replicas, rank)

    @override
    def __iter__(self) -> Iterator[int]:
        sharding, plan = self._sharding(), SamplingPlan(self.targets, self._sharding(), 1.0, self.seed)
        plan.begin_epoch(self.epoch, self.weights)
        self.epoch += 1  # so that a loop without `set_epoch` still gets new draws
        return iter(plan.order[sharding.rank :: sharding.world_size].tolist())

    @override
    def __len__(self) -> int:
        return self._sharding().num_batches(len(self.targets))

    def _sharding(self) -> Sharding:
        is_distributed, (size, rank) = distributed.is_available() and distributed.is_initialized(), self._ranks
        size = size or (distributed.get_world_size() if is_distributed else 1)
        if rank is None:
            rank = distributed.get_rank() if is_distributed and size > 1 else 0
        return Sharding(1, False, rank, size)
