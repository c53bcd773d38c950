"""Multi-label losses. Their counts have two rows: the examples without each label, and those with it."""

from typing import override

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_imbalance.functional.label_sets import log_odds
from lightning_imbalance.nn.losses import PriorAwareLoss


class BinaryCrossEntropy(PriorAwareLoss):
    """The mean over examples and labels of the binary cross-entropy, and the base of the other multi-label losses.

    It takes no label smoothing, which would drown a rare label's few positives.
    """

    @override
    def _per_example(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits + self.shift, labels.float(), reduction="none")


class BalancedSigmoidLoss(BinaryCrossEntropy):
    """Binary cross-entropy of ``logits + log-odds``, which leaves the logits themselves free of the prior."""

    lacks_counts = True

    @override
    def _follow(self, counts: Tensor, drawn: Tensor) -> None:
        self.shift.copy_(log_odds(drawn))

    @override
    def learnt_prior(self, drawn: Tensor) -> Tensor:
        return torch.ones_like(drawn)


class AsymmetricLoss(BinaryCrossEntropy):
    """The asymmetric loss (https://arxiv.org/abs/2009.14119), which pays little heed to easy negatives.

    It is ``-(1 - p) ** gamma_positive * log p`` for a positive, and ``-q ** gamma_negative * log(1 - q)`` for a
    negative, where ``q = max(p - margin, 0)``.
    """

    def __init__(
        self,
        num_classes: int,
        label_smoothing: float = 0.0,
        gamma_negative: float = 4.0,
        gamma_positive: float = 0.0,
        margin: float = 0.05,
    ) -> None:
        super().__init__(num_classes)
        self.gamma_negative, self.gamma_positive, self.margin = gamma_negative, gamma_positive, margin

    @override
    def _per_example(self, logits: Tensor, labels: Tensor) -> Tensor:
        floor = 1e-12  # keeps the gradient finite when a gamma is below 1
        positive = (-logits).sigmoid().clamp(min=floor) ** self.gamma_positive * F.softplus(-logits)
        log_rest = F.logsigmoid(-logits).logaddexp(logits.new_full((), self.margin).log()).clamp(max=0)
        negative = (-log_rest.expm1()).clamp(min=floor) ** self.gamma_negative * -log_rest
        return positive.where(labels.bool(), negative)


class BinaryFocalLoss(AsymmetricLoss):
    """The focal loss for each label."""

    def __init__(self, num_classes: int, label_smoothing: float = 0.0, gamma: float = 2.0) -> None:
        super().__init__(num_classes, gamma_negative=gamma, gamma_positive=gamma, margin=0.0)


class DistributionBalancedLoss(BinaryCrossEntropy):
    """The distribution-balanced loss (https://arxiv.org/abs/2007.09654), for use with ``WeightedSampling(1)``.

    With ``r = (1 / n_c) / sum(1 / n_j)`` over an example's labels j, each term is weighted by
    ``alpha + sigmoid(beta * (r - mu))``. The logits are shifted by ``kappa`` times their label's log-odds, and those of
    negatives are multiplied by ``tolerance`` (lambda), by which their loss is then divided.
    """

    lacks_counts = True

    def __init__(
        self,
        num_classes: int,
        label_smoothing: float = 0.0,
        alpha: float = 0.1,
        beta: float = 10.0,
        mu: float = 0.2,
        kappa: float = 0.05,
        tolerance: float = 2.0,
    ) -> None:
        super().__init__(num_classes)
        self.alpha, self.beta, self.mu, self.kappa, self.tolerance = alpha, beta, mu, kappa, tolerance

    @override
    def _follow(self, counts: Tensor, drawn: Tensor) -> None:
        self.emphasis.copy_(counts[1].clamp(min=1).reciprocal())
        self.shift.copy_(self.kappa * log_odds(counts))

    @override
    def _per_example(self, logits: Tensor, labels: Tensor) -> Tensor:
        shares = self.emphasis / (labels * self.emphasis).sum(1, keepdim=True)  # infinite for a row with no label
        shifted = logits + self.shift
        losses = F.softplus(-shifted).where(labels.bool(), F.softplus(self.tolerance * shifted) / self.tolerance)
        return (self.alpha + (self.beta * (shares - self.mu)).sigmoid()) * losses


LABEL_SET_LOSSES: dict[str, type[PriorAwareLoss]] = {
    "cross-entropy": BinaryCrossEntropy,
    "focal": BinaryFocalLoss,
    "balanced-softmax": BalancedSigmoidLoss,
    "asymmetric": AsymmetricLoss,
    "distribution-balanced": DistributionBalancedLoss,
}
