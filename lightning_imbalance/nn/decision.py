"""From logits to calibrated probabilities, and separately to a decision."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_imbalance.errors import ConfigurationError, DataError
from lightning_imbalance.functional.decisions import Target, fit_calibration, fit_threshold
from lightning_imbalance.functional.logits import two_columns
from lightning_imbalance.functional.offsets import Objective, tune_offset
from lightning_imbalance.functional.priors import log_prior
from lightning_imbalance.nn.modes import evaluating


class DecisionRule(nn.Module):
    """Holds what turns a model's raw logits into probabilities and decisions. It has buffers only.

    Attributes:
        offset: The decision is ``argmax(logits + offset)``. A binary threshold is an offset too.
        prior: The classes' natural shares, to which the probabilities refer.
        correction: Undoes the difference between that prior and the one that training taught.
        scale: The probabilities are ``softmax(scale * logits + correction + bias)``.
        bias: Fitted with ``scale`` on validation data.
    """

    offset: Tensor
    prior: Tensor
    correction: Tensor
    scale: Tensor
    bias: Tensor

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        for name in ("offset", "correction", "bias"):
            self.register_buffer(name, torch.zeros(num_classes))
        self.register_buffer("prior", torch.full((num_classes,), 1 / num_classes))
        self.register_buffer("scale", torch.ones(()))

    def decide(self, logits: Tensor) -> Tensor:
        """Give each example's class."""
        return (logits.float() + self.offset).argmax(1)

    def log_probabilities(self, logits: Tensor, prior: Sequence[float] | Tensor | None = None) -> Tensor:
        """Give calibrated log-probabilities, for the natural prior or for other shares of the classes."""
        calibrated = self.scale * logits.float() + self.correction + self.bias
        if prior is not None:
            shares = torch.as_tensor(prior).to(calibrated)
            if shares.shape != self.prior.shape or not ((shares >= 0).all() and 0 < shares.sum() < torch.inf):
                raise ConfigurationError(f"A prior needs {len(self.prior)} shares, none negative and not all zero.")
            calibrated = calibrated + shares.log() - self.prior.log()
        return calibrated.log_softmax(1)

    def set_priors(self, counts: Tensor, learnt: Tensor) -> None:
        """Take the training set's class sizes, and the shares (up to a factor) that training presented."""
        self.prior.copy_(counts.clamp(min=0.5) / counts.clamp(min=0.5).sum())
        self.correction.copy_((log_prior(counts) - log_prior(learnt)) * (counts > 0))

    def adjust_logits(self, tau: float, counts: Tensor) -> None:
        """Decide as if ``tau`` times the log of the prior that training taught were taken off the logits."""
        self.offset.copy_(-tau * (log_prior(counts) - self.correction))

    def tune(self, logits: Tensor, labels: Tensor, counts: Tensor, objective: Objective) -> Tensor:
        """Tune the decision on validation data, and give that data's cross-fitted decisions."""
        offset, decisions = tune_offset(logits, labels, self.correction, log_prior(counts), objective)
        self.offset.copy_(offset)
        return decisions

    def calibrate(self, logits: Tensor, labels: Tensor) -> None:
        """Fit the probabilities to validation data. Logits that are not finite leave them as they were."""
        if logits.isfinite().all():
            centred = self.prior.log() - self.prior.log().mean()
            scale, bias = fit_calibration(logits, labels, self.correction, centred)
            self.scale.fill_(scale)
            self.bias.copy_(bias)

    def set_operating_point(self, logits: Tensor, labels: Tensor, positive: int, target: Target, value: float) -> None:
        """Fit a binary decision's threshold to validation data."""
        is_positive = (labels == positive).cpu()
        if is_positive.all() or not is_positive.any():
            raise DataError("An operating point needs both positives and negatives in the validation data.")
        margins = (logits[:, positive] - logits[:, 1 - positive]).float().nan_to_num().cpu()
        self.offset.zero_()
        self.offset[positive] = -fit_threshold(margins, is_positive, target, value)

    def threshold(self, positive: int) -> float:
        """Give the calibrated probability of the positive class above which a binary decision picks it."""
        return float(self.log_probabilities(-self.offset[None]).exp()[0, positive])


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
        logits = self._logits(inputs)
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
            pairs = [(self._logits(batch[0].to(device)), batch[1].flatten().long()) for batch in validation]
        logits, labels = map(torch.cat, zip(*pairs, strict=True))
        self.rule.set_priors(counts, learnt=counts)  # calibration finds how far training moved the prior
        self.rule.calibrate(logits, labels)
        if target is not None:
            self.rule.set_operating_point(logits, labels, positive, *target)
        return self

    def _logits(self, inputs: Tensor) -> Tensor:
        return two_columns(self.model(inputs))


def check_target(target: str, value: float, num_classes: int) -> None:
    """Refuse a target that no threshold could be fitted to."""
    if target not in ("sensitivity", "specificity", "precision") or not 0 < value <= 1:
        raise ConfigurationError(
            f"A target is a sensitivity, specificity or precision in (0, 1], not {target} {value}."
        )
    if num_classes != 2:
        raise ConfigurationError(f"A target {target} needs two classes, but there are {num_classes}.")
