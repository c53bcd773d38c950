"""Rebalance's sampler."""

from typing import override

from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_imbalance.callbacks.run import Run
from lightning_imbalance.callbacks.sampling.weighted_sampling import WeightedSampling
from lightning_imbalance.core.stream_plan import StreamPlan


class TemperedSampling(WeightedSampling):
    """Does what the loss's class weights leave of the rebalancing, where :class:`WeightedSampling` refuses.

    A stream cannot be sampled, so there it only sets the power by which :class:`Rebalance` shifts the loss's prior.
    """

    takes_streams = True

    @override
    def start(self, run: Run) -> None:
        if isinstance(run.plan, StreamPlan):
            run.plan.power = self._power_left(run) if run.adapter.last_layer is not None else 0.0
            rank_zero_info(f"Rebalance: the loss makes up for the stream's class sizes ** {run.plan.power:.2g}.")
        elif not run.progress.round:
            how = (
                f"in proportion to their class's size ** -{power:.2g}"
                if (power := self._power_left(run))
                else "plainly"
            )
            allowing = ", which allows for the loss's class weights" if power != self.power else ""
            rank_zero_info(f"Rebalance: examples are drawn {how}{allowing}.")

    @override
    def probabilities(self, run: Run) -> Tensor | None:
        return run.plan.examples.prior_probabilities(power) if (power := self._power_left(run)) else None

    @override
    def close_epoch(self, run: Run) -> dict[str, float]:
        return {} if isinstance(run.plan, StreamPlan) else super().close_epoch(run)

    def _power_left(self, run: Run) -> float:
        counts, weights = run.plan.examples.class_counts, run.adapter.loss_weights
        if weights is None or run.adapter.weight_ratio == 1:
            return self.power
        sizes, weights = counts[counts > 0].log(), weights[: len(counts)][counts > 0].log()
        sizes -= sizes.mean()
        power_of_the_loss = float(-(sizes @ weights) / sizes.square().sum().clamp(min=1e-6))
        return min(max(self.power - power_of_the_loss, 0.0), self.power)
