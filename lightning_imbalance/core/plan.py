"""The plan of a run: which examples, with which probabilities, and the epoch drawn from them."""

import math
from dataclasses import dataclass, field, replace
from typing import override

import torch
from torch import Tensor

from lightning_imbalance.core.grouping import Grouping
from lightning_imbalance.core.seeding import seeded_generator
from lightning_imbalance.core.targets import Targets
from lightning_imbalance.functional.sampling import systematic_draw


@dataclass(frozen=True)
class Sharding:
    """How one list of examples, the same on all ranks, is cut into each rank's batches."""

    batch_size: int
    drop_last: bool = False
    rank: int = 0
    world_size: int = 1

    def pad(self, order: Tensor) -> Tensor:
        """Repeat the first examples until every rank has as many as the others."""
        missing = -len(order) % self.world_size
        return torch.cat([order, order[torch.arange(missing) % len(order)]]) if missing else order

    def num_batches(self, size: int) -> int:
        """Count one rank's batches."""
        own = -(-size // self.world_size)
        # A seed set smaller than a batch must still be trained on.
        return max(own // self.batch_size, 1) if self.drop_last else -(-own // self.batch_size)

    def batch(self, index: int) -> slice:
        """Locate this rank's batch in the padded list."""
        stride = self.batch_size * self.world_size
        return slice(index * stride + self.rank, (index + 1) * stride, self.world_size)

    def size_of(self, index: int, padded_size: int) -> int:
        """Count the examples in this rank's batch."""
        return len(range(padded_size)[self.batch(index)])

    def drawn_by(self, batches: int) -> int:
        """Count the examples in the first batches of all ranks."""
        return batches * self.batch_size * self.world_size


@dataclass(frozen=True)
class UnevenSharding(Sharding):
    """Deals batches of any size to the ranks in turn. ``edges`` has the start of each, and the end of the last."""

    edges: Tensor = field(default_factory=lambda: torch.zeros(1))

    @override
    def batch(self, index: int) -> slice:
        place = index * self.world_size + self.rank
        return slice(int(self.edges[place]), int(self.edges[place + 1]))

    @override
    def drawn_by(self, batches: int) -> int:
        return int(self.edges[min(batches * self.world_size, len(self.edges) - 1)])


class SamplingPlan:
    """What the training loader follows. Every rank holds an equal one.

    It has two slots. An active-learning loop writes ``examples``; a sampling callback writes ``probabilities``.
    The draw is a function of these, the seed and the epoch, so it is never stored.

    Attributes:
        available: Everything in the user's loader.
        examples: The part of it that training may use.
        probabilities: One for each of ``examples``, or ``None`` for plain shuffling.
        epoch: The number of epochs closed so far in this round.
        fewest_batches: An epoch repeats its examples until each rank has this many batches.
        grouping: The user's way of forming batches, if they have one.
    """

    def __init__(self, available: Targets, sharding: Sharding, draws_per_example: float, seed: int = 0) -> None:
        self.available = available
        self.sharding = sharding
        self.seed = seed
        self.examples = available
        self.probabilities: Tensor | None = None
        self.epoch = self.fewest_batches = 0
        self._draws_per_example = draws_per_example
        self.grouping: Grouping | None = None
        self._order: Tensor | None = None
        self._edges: Tensor | None = None

    @property
    def size(self) -> int:
        """The draws in an epoch, over all ranks."""
        fewest = self.fewest_batches * self.sharding.batch_size * self.sharding.world_size
        return max(1, fewest, round(len(self.examples) * self._draws_per_example))

    @property
    def num_batches(self) -> int:
        """The batches in an epoch, on each rank."""
        if self.grouping is not None:  # as many as without us, so that a schedule can count on it
            return math.ceil(self.grouping.num_batches * self.size / len(self.available) / self.sharding.world_size)
        return self.sharding.num_batches(self.size)

    @property
    def layout(self) -> Sharding:
        """How this epoch's :attr:`order` is cut into batches."""
        if self.grouping is None or not len(self.order) or self._edges is None:
            return self.sharding
        return UnevenSharding(**vars(self.sharding), edges=self._edges)

    @property
    def order(self) -> Tensor:
        """This epoch's examples as they are drawn, padded for the ranks."""
        if self._order is None:
            generator = seeded_generator(self.seed, "draw", self.epoch)
            if self.probabilities is None and self.size == len(self.examples):
                order = torch.randperm(self.size, generator=generator)
            elif self.probabilities is None:
                # Without the shuffle, evenly spaced rows would always be drawn together.
                shuffled = torch.randperm(len(self.examples), generator=generator)
                order = shuffled[systematic_draw(torch.ones(len(shuffled)), self.size, generator)]
            else:
                order = systematic_draw(self.probabilities, self.size, generator)
            self._order = self.sharding.pad(order) if self.grouping is None else self._grouped(order, generator)
        return self._order

    def _grouped(self, order: Tensor, generator: torch.Generator) -> Tensor:
        assert self.grouping is not None
        count = self.num_batches * self.sharding.world_size
        batches = self.grouping.group(self.examples.rows_of(order), count, generator)
        self._edges = torch.tensor([0, *map(len, batches)]).cumsum(0)
        rows, places = self.examples.rows.sort()
        return places[torch.searchsorted(rows, torch.cat(batches))]

    def begin_epoch(self, epoch: int, probabilities: Tensor | None) -> None:
        """Set what the next draw depends on."""
        self.epoch, self.probabilities, self._order = epoch, probabilities, None

    def relabel(self, available: Targets) -> None:
        """Give the same rows other classes."""
        places = torch.searchsorted(available.rows, self.examples.rows)
        self.available, self.examples = (
            available,
            replace(self.examples, labels=available.labels[places], names=available.names),
        )

    def batch(self, index: int) -> Targets:
        """Give the examples of this rank's batch in this epoch."""
        return self.examples.select(self.order[self.layout.batch(index)])

    def expected_draws(self) -> Tensor:
        """Count the draws that each class can expect in this epoch."""
        counts = self.examples.class_counts
        if self.probabilities is None:
            return counts.double() * self.size / len(self.examples)
        return self.examples.count_classes(self.probabilities) * self.size

    def priors(self) -> tuple[Tensor, Tensor]:
        """Give the examples in each class and their expected draws, as :meth:`Targets.prior_counts` has them."""
        examples = self.examples
        return (
            examples.prior_counts(examples.class_counts, len(examples)),
            examples.prior_counts(self.expected_draws(), self.size),
        )

    def draws_per_class(self, batches: int) -> Tensor:
        """Count the draws of each class in this epoch's first ``batches`` batches, over all ranks."""
        drawn = self.order[: self.layout.drawn_by(batches)]
        return self.examples.count_classes(torch.bincount(drawn, minlength=len(self.examples)).double()).long()
