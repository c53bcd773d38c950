"""Sampling by how much the model's confidence has varied."""

from typing import override

from torch import Tensor

from lightning_imbalance.callbacks.run import Run
from lightning_imbalance.callbacks.sampling.history import PredictionHistory
from lightning_imbalance.callbacks.sampling.sampler import Sampler
from lightning_imbalance.callbacks.sampling.warmup import AdaptiveWarmup
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.functional.sampling import active_bias_probabilities, confidence_spread


class VarianceSampling(Sampler):
    """After warm-up, draws in proportion to ``sqrt(v + v^2 / (n - 1)) + smoothing``, which is Active Bias's rule.

    v is the variance of the true class's probability over the example's n draws.

    Args:
        smoothing: By default the mean of the root over the training set.
    """

    def __init__(self, smoothing: float | None = None) -> None:
        if smoothing is not None and not smoothing >= 0:
            raise ConfigurationError(f"`smoothing` must not be negative, but is {smoothing}.")
        self.smoothing = smoothing

    @override
    def connect(self, run: Run) -> None:
        super().connect(run)
        self._history = run.need(PredictionHistory, self)
        self._warmup = run.need(AdaptiveWarmup, self)
        run.needs.add("confidence")

    @override
    def probabilities(self, run: Run) -> Tensor | None:
        if self._warmup.length is None or self._history.moments is None:
            return None
        draws, _, variance = self._history.moments
        spread = run.plan.examples.mean_per_example(confidence_spread(variance, draws))
        return active_bias_probabilities(spread, self.smoothing)
