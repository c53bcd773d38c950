"""From logits to calibrated probabilities, and separately to a decision."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_imbalance.core.score_table import ScoreTable
from lightning_imbalance.core.statistics import HoldsStatistics
from lightning_imbalance.errors import ConfigurationError, DataError
from lightning_imbalance.functional.decisions import Target, fit_threshold, helpful_calibration
from lightning_imbalance.functional.offsets import Objective, expected_offset, objective_scores, tune_offset
from lightning_imbalance.functional.priors import log_prior


class DecisionRule(HoldsStatistics):
    """Holds what turns a model's raw logits into probabilities and decisions.

    Attributes:
        offset: The decision is ``argmax(logits + offset)``. A binary threshold is an offset too.
        prior: The classes' natural shares, to which the probabilities refer.
        correction: Undoes the difference between that prior and the one that training taught.
        scale: The probabilities are ``softmax(scale * logits + correction + bias)``.
        bias: Fitted with ``scale`` on validation data.
        objective: What ``offset`` is tuned for, while a fit is tuning it.
    """

    offset: Tensor
    prior: Tensor
    correction: Tensor
    scale: Tensor
    bias: Tensor
    objective: Objective | None = None

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        for name in ("offset", "correction", "bias"):
            self.register_statistic(name, torch.zeros(num_classes))
        self.register_statistic("prior", torch.full((num_classes,), 1 / num_classes))
        self.register_statistic("scale", torch.ones(()))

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
        self.offset.copy_(-tau * (self._log_prior(counts) - self.correction))

    def expect(self, counts: Tensor) -> None:
        """Set the offset that theory expects to serve the objective, for as long as there is no validation data."""
        assert self.objective is not None
        self.offset.copy_(expected_offset(self.correction.cpu(), self._log_prior(counts.cpu()), self.objective))

    def tune(self, table: ScoreTable, counts: Tensor) -> float:
        """Tune the offset on validation data, keep it if it helps on held-out rows, and give the score on those."""
        offset, decisions = self._tuned(table.logits, table.labels, counts)
        plain, tuned = (self.score(own, table.labels) for own in (self.plain_decisions(table.logits), decisions))
        is_kept = tuned > plain or len(table.labels.unique()) < 2  # one class alone can show nothing
        self.offset.copy_(offset * is_kept)
        return tuned if is_kept else plain

    def held_out_decisions(self, logits: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
        """Decide the validation rows that the offset was tuned on, each as if it had been tuned without them."""
        if self.objective is None or not self.offset.any():
            return self.decide(logits)
        return self._tuned(logits, labels, counts)[1]

    def plain_decisions(self, logits: Tensor) -> Tensor:
        """Decide without the offset."""
        return logits.argmax(1)

    def score(self, decisions: Tensor, labels: Tensor) -> float:
        """Score decisions by the objective, or without one by macro F1."""
        return float(objective_scores(decisions[None], labels, len(self.offset), self.objective or "macro_f1"))

    def calibrate(self, logits: Tensor, labels: Tensor) -> None:
        """Fit the probabilities to validation data, if that helps on held-out rows."""
        if logits.isfinite().all():
            centred = self.prior.log() - self.prior.log().mean()
            scale, bias = helpful_calibration(logits, labels, self.correction, centred)
            self.scale.fill_(scale)
            self.bias.copy_(bias)

    def set_operating_point(self, logits: Tensor, labels: Tensor, positive: int, target: Target, value: float) -> None:
        """Fit a binary decision's threshold to validation data."""
        is_positive = (labels == positive).cpu()
        if is_positive.all() or not is_positive.any():
            raise DataError("An operating point needs both positives and negatives in the validation data.")
        margins = (logits[:, positive] - logits[:, 1 - positive]).float().nan_to_num().cpu()
        self.objective = None
        self.offset.zero_()
        self.offset[positive] = -fit_threshold(margins, is_positive, target, value)

    def threshold(self, positive: int) -> float:
        """Give the calibrated probability of the positive class above which a binary decision picks it."""
        return float(self.log_probabilities(-self.offset[None]).exp()[0, positive])

    def _log_prior(self, counts: Tensor) -> Tensor:
        return log_prior(counts)

    def _tuned(self, logits: Tensor, labels: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        assert self.objective is not None
        return tune_offset(logits, labels, self.correction, log_prior(counts), self.objective)


def check_target(target: str, value: float, num_classes: int) -> None:
    """Refuse a target that no threshold could be fitted to."""
    if target not in ("sensitivity", "specificity", "precision") or not 0 < value <= 1:
        raise ConfigurationError(
            f"A target is a sensitivity, specificity or precision in (0, 1], not {target} {value}."
        )
    if num_classes != 2:
        raise ConfigurationError(f"A target {target} needs two classes, but there are {num_classes}.")
