"""Sampling by how much the model's confidence has varied."""

from typing import override

from torch import Tensor

from lightning_imbalance.callbacks.coordinator import Coordinator
from lightning_imbalance.callbacks.history import PredictionHistory
from lightning_imbalance.callbacks.sampler import Sampler
from lightning_imbalance.callbacks.warmup import AdaptiveWarmup
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.functional.sampling import active_bias_probabilities, confidence_spread


class VarianceSampling(Sampler):
    """After warm-up, draws in proportion to ``sqrt(v + v^2 / (n - 1)) + smoothing``, which is Active Bias's rule.

    v is the variance of the true class's probability over the example's n sightings.

    Args:
        smoothing: By default the mean of the root over the training set.
    """

    def __init__(self, smoothing: float | None = None) -> None:
        if smoothing is not None and not smoothing >= 0:
            raise ConfigurationError(f"`smoothing` must not be negative, but is {smoothing}.")
        self.smoothing = smoothing

    @override
    def connect(self, run: Coordinator) -> None:
        self._history = run.need(PredictionHistory, self)
        self._warmup = run.need(AdaptiveWarmup, self)
        run.tracks_confidence = True

    @override
    def probabilities(self, run: Coordinator) -> Tensor | None:
        if self._warmup.length is None or self._history.moments is None:
            return None
        sightings, _, variance = self._history.moments
        spread = run.plan.examples.mean_per_example(confidence_spread(variance, sightings))
        return active_bias_probabilities(spread, self.smoothing)
