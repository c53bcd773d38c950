"""Sampling by class size alone."""

import math
from typing import override

from torch import Tensor

from lightning_imbalance.callbacks.run import Run
from lightning_imbalance.callbacks.sampling.sampler import Sampler
from lightning_imbalance.core.labels import Labels
from lightning_imbalance.errors import ConfigurationError


class WeightedSampling(Sampler):
    """Draws each example in proportion to ``n_c ** -power``, where n_c is the size of its class or rarest label.

    It needs no warm-up, no validation and no logits.

    Args:
        power: 1 gives every class the same share (oversampling), 0.5 is WSFSA's sampler, and 0 is plain shuffling.
        labels: The class id of every row of the loader's data set, if they cannot be found or are slow to read.
        allow_weighted_loss: Go on even if the module's loss has class weights.
        loader: Of several training loaders, the key or the place of the one to rebalance.
    """

    def __init__(
        self,
        power: float = 0.5,
        labels: Labels | None = None,
        allow_weighted_loss: bool = False,
        loader: str | int | None = None,
    ) -> None:
        if not 0 <= power < math.inf:
            raise ConfigurationError(f"`power` must be 0 or more, not {power}.")
        self.power = power
        self.labels, self.loader = labels, loader
        self.rebalances = power > 0
        self.allow_weighted_loss = allow_weighted_loss

    @override
    def probabilities(self, run: Run) -> Tensor | None:
        return run.plan.examples.prior_probabilities(self.power)
