"""What stands in for a plan when the training data is a stream, whose rows cannot be drawn."""

from typing import override

import torch
from torch import Tensor

from lightning_imbalance.core.plan import SamplingPlan, Sharding
from lightning_imbalance.core.targets import Targets


class StreamPlan(SamplingPlan):
    """Counts the labels as they pass. Its examples are the stream's first few, on which the module is inspected.

    Attributes:
        counts: Those that all ranks have agreed on, in the layout of :meth:`Targets.prior_counts`.
        uncounted: This rank's own since then, on its device.
        power: Training teaches the prior to the power ``1 - power``, because the loss makes up the rest.
    """

    def __init__(self, first: Targets, sharding: Sharding) -> None:
        super().__init__(first, sharding, 1.0)
        self.counts, self.uncounted, self.power = torch.zeros(0), torch.zeros(0), 0.0

    def begin(self, width: int, counts: Tensor | None, device: torch.device) -> None:
        """Start from these counts, or from none."""
        blank = torch.zeros(*[2] * self.examples.are_sets, width, dtype=torch.long)
        self.counts, self.uncounted = (blank if counts is None else counts).to(device), blank.to(device, copy=True)

    def count(self, labels: Tensor) -> None:
        """Add a batch's labels, without waiting for the device."""
        if self.examples.are_sets:
            self.uncounted += torch.stack([~labels, labels]).sum(1)
        else:
            known = (labels >= 0) & (labels < len(self.uncounted))
            self.uncounted.index_add_(0, labels * known, known.long())

    def settle(self, of_all_ranks: Tensor) -> None:
        """Take the sum of every rank's ``uncounted``."""
        self.counts = self.counts + of_all_ranks
        self.uncounted.zero_()

    @property
    def latest(self) -> Tensor:
        """This rank's best estimate of the counts. One is added to each, for the classes that are yet to come."""
        return self.counts + self.uncounted + 1

    @override
    def priors(self) -> tuple[Tensor, Tensor]:
        counts = (self.counts + 1).cpu().double() if len(self.counts) else super().priors()[0].double()
        taught = counts ** (1 - self.power)
        return counts, taught * counts.sum(0) / taught.sum(0)
