"""The decision rule of a multi-label model."""

from collections.abc import Sequence
from typing import override

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_imbalance.core.decision import DecisionRule
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.functional.label_sets import log_odds
from lightning_imbalance.functional.thresholds import helpful_set_calibration, set_score, tune_thresholds


class LabelSetRule(DecisionRule):
    """Decides each label by itself, as ``logits + offset > 0``, and gives probabilities through a sigmoid.

    Counts have two rows here: the examples without each label, and those with it.
    """

    @override
    def decide(self, logits: Tensor) -> Tensor:
        return logits.float() + self.offset > 0

    @override
    def log_probabilities(self, logits: Tensor, prior: Sequence[float] | Tensor | None = None) -> Tensor:
        return F.logsigmoid(self.calibrated(logits, prior))

    def calibrated(self, logits: Tensor, prior: Sequence[float] | Tensor | None = None) -> Tensor:
        """Give calibrated log-odds, for the natural share of each label or for other shares."""
        calibrated = self.scale * logits.float() + self.correction + self.bias
        if prior is None:
            return calibrated
        shares = torch.as_tensor(prior).to(calibrated)
        if shares.shape != self.prior.shape or not ((shares >= 0) & (shares <= 1)).all():
            raise ConfigurationError(f"A prior needs {len(self.prior)} shares, each from 0 to 1.")
        return calibrated + shares.logit() - self.prior.logit()

    @override
    def set_priors(self, counts: Tensor, learnt: Tensor) -> None:
        self.prior.copy_(log_odds(counts).sigmoid())
        self.correction.copy_(log_odds(counts) - log_odds(learnt))

    @override
    def calibrate(self, logits: Tensor, labels: Tensor) -> None:
        if logits.isfinite().all():
            scale, bias = helpful_set_calibration(logits, labels, self.correction)
            self.scale.fill_(scale)
            self.bias.copy_(bias)

    @override
    def score(self, decisions: Tensor, labels: Tensor) -> float:
        return set_score(decisions, labels, self.objective or "macro_f1")

    @override
    def plain_decisions(self, logits: Tensor) -> Tensor:
        return logits > 0

    @override
    def _log_prior(self, counts: Tensor) -> Tensor:
        return log_odds(counts)

    @override
    def _tuned(self, logits: Tensor, labels: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        assert self.objective is not None
        return tune_thresholds(logits, labels, self.correction, log_odds(counts), self.objective)
