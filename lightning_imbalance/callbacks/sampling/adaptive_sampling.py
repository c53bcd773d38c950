"""Sampling by uncertainty, blended with a class prior."""

from typing import override

from torch import Tensor

from lightning_imbalance.callbacks.run import Run
from lightning_imbalance.callbacks.sampling.history import PredictionHistory
from lightning_imbalance.callbacks.sampling.pressure import SelectionPressure
from lightning_imbalance.callbacks.sampling.sampler import Sampler
from lightning_imbalance.callbacks.sampling.warmup import AdaptiveWarmup
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.functional.sampling import gini, sabi_probabilities


class AdaptiveSampling(Sampler):
    """After warm-up, draws each epoch from ``(1 - G) P_SAB + G P_imb`` (SABI's eq. 13).

    Needs :class:`PredictionHistory`, :class:`AdaptiveWarmup` and :class:`SelectionPressure`, in any order.

    Args:
        prior_share: The weight of the class prior (G). By default the Gini coefficient of the training classes.
            0 gives SAB.
        allow_weighted_loss: Go on even if the module's loss has class weights.
    """

    def __init__(self, prior_share: float | None = None, allow_weighted_loss: bool = False) -> None:
        if prior_share is not None and not 0 <= prior_share <= 1:
            raise ConfigurationError(f"`prior_share` must be between 0 and 1, not {prior_share}.")
        self.prior_share = prior_share
        self.rebalances = prior_share != 0
        self.allow_weighted_loss = allow_weighted_loss

    @override
    def connect(self, run: Run) -> None:
        super().connect(run)
        self._history = run.need(PredictionHistory, self)
        self._warmup = run.need(AdaptiveWarmup, self)
        self._pressure = run.need(SelectionPressure, self)

    @override
    def probabilities(self, run: Run) -> Tensor | None:
        if self._warmup.length is None:
            return None
        examples = run.plan.examples
        share = gini(examples.class_counts) if self.prior_share is None else self.prior_share
        pressure = self._pressure.value(run, run.epochs_done)
        return sabi_probabilities(self._history.uncertainty(run), examples.prior_probabilities(), pressure, share)
