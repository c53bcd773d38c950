"""A decision rule around a model that is already trained."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_imbalance.core.decision import DecisionRule, check_target
from lightning_imbalance.core.logits import looks_like_probabilities
from lightning_imbalance.core.modes import evaluating
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.functional.decisions import Target
from lightning_imbalance.functional.logits import two_columns


class Decision(NamedTuple):
    """``probabilities`` are calibrated, and ``classes`` are what the decision rule picks: not always the likeliest."""

    probabilities: Tensor
    classes: Tensor


class WithDecisionRule(nn.Module):
    """Wraps a classifier of your own, so that its ``state_dict`` carries a :class:`DecisionRule`.

    Args:
        model: Gives ``(batch, classes)`` logits, or a single logit for two classes.
        num_classes: The number of classes.
    """

    def __init__(self, model: nn.Module, num_classes: int) -> None:
        super().__init__()
        self.model = model
        self.rule = DecisionRule(num_classes)

    def forward(self, inputs: Tensor, prior: Sequence[float] | Tensor | None = None) -> Decision:
        """Give probabilities, for the natural prior or another, and decisions."""
        logits = two_columns(self.model(inputs))
        return Decision(self.rule.log_probabilities(logits, prior).exp(), self.rule.decide(logits))

    def fit(
        self,
        validation: Iterable[Sequence[Tensor]],
        class_counts: Sequence[int] | Tensor,
        target: tuple[Target, float] | None = None,
        positive: int = 1,
    ) -> "WithDecisionRule":
        """Calibrate on validation batches of inputs and labels, and with a ``target`` set the threshold.

        Args:
            validation: The batches.
            class_counts: The size of each class in the training set, before any rebalancing.
            target: Such as ``("sensitivity", 0.95)``, for two classes.
            positive: The class that the target is about.
        """
        if target is not None:
            check_target(*target, num_classes=len(self.rule.prior))
        device = next(self.model.parameters(), self.rule.prior).device
        counts = torch.as_tensor(class_counts, device=device).float()
        with evaluating(self.to(device)):
            pairs = [(self.model(batch[0].to(device)), batch[1].flatten().long()) for batch in validation]
        outputs, labels = map(torch.cat, zip(*pairs, strict=True))
        if looks_like_probabilities(outputs):
            raise ConfigurationError(
                "The model gives probabilities, where logits are needed. Wrap it without its last sigmoid or softmax."
            )
        logits = two_columns(outputs)
        self.rule.set_priors(counts, learnt=counts)  # calibration finds how far training moved the prior
        self.rule.calibrate(logits, labels)
        if target is not None:
            self.rule.set_operating_point(logits, labels, positive, *target)
        return self
