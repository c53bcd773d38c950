"""The base of every callback that sets sampling weights."""

from typing import override

from torch import Tensor

from lightning_imbalance.callbacks.part import Part
from lightning_imbalance.callbacks.run import Run
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.functional.sampling import gini


class Sampler(Part):
    """Writes the plan's probabilities. A new sampling rule subclasses this and implements :meth:`probabilities`.

    Logs ``sampling/gini``, and each class's draws as ``draws/<class>``.

    Attributes:
        rebalances: Whether the rule favours rare classes, and so must not meet a loss that does too.
        allow_weighted_loss: Whether the user has asked for both.
    """

    role = "sampler"
    rebalances = False
    allow_weighted_loss = False

    def probabilities(self, run: Run) -> Tensor | None:
        """Give the next epoch's probability for each of ``run.plan.examples``, or ``None`` to shuffle."""
        raise NotImplementedError

    @override
    def connect(self, run: Run) -> None:
        run.needs.add("labels")

    @override
    def start(self, run: Run) -> None:
        if self.rebalances and not self.allow_weighted_loss and (ratio := run.adapter.weight_ratio) > 1:
            raise ConfigurationError(
                f"The loss has class weights, by a factor of up to {ratio:.3g}, and sampling would favour rare classes "
                "a second time, which can ruin accuracy. Remove the weights, or pass `allow_weighted_loss=True` to "
                "have both."
            )

    @override
    def close_epoch(self, run: Run) -> dict[str, float]:
        draws = run.plan.draws_per_class(run.progress.batches).tolist()
        logged = {f"draws/{name}": count for name, count in zip(run.class_names, draws, strict=False)}
        return {"sampling/gini": gini(run.plan.examples.class_counts), **logged}
