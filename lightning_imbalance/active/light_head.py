"""A linear head that is fitted to a pool's features in a moment."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_imbalance.functional.decisions import stratified_folds
from lightning_imbalance.functional.offsets import objective_scores
from lightning_imbalance.functional.thresholds import set_score

PENALTIES = (0.02, 0.1, 0.004)  # the usual one first
_NEVER = -30.0  # the logit of a class without examples
_FOLDS = 3


@dataclass
class LightHead:
    """Logistic regression in which every class weighs the same. ``labels`` are class ids, or rows of booleans."""

    weight: Tensor
    bias: Tensor
    multi_label: bool

    @classmethod
    @torch.inference_mode(False)
    @torch.enable_grad()
    def fit(cls, features: Tensor, labels: Tensor, width: int, penalty: float = PENALTIES[0]) -> "LightHead":
        """Fit it to centred features whose length is about 1."""
        multi_label = labels.ndim == 2
        counts = (labels.sum(0) if multi_label else torch.bincount(labels, minlength=width)).float()
        weight, bias = torch.zeros(width, features.shape[1]), torch.zeros(width)
        optimizer = torch.optim.LBFGS(
            [weight.requires_grad_(), *[bias.requires_grad_(multi_label)] * multi_label],
            max_iter=25,
            history_size=5,
            line_search_fn="strong_wolfe",
        )

        def loss() -> Tensor:
            optimizer.zero_grad()
            logits = F.linear(features, weight, bias + _NEVER * (counts == 0))
            if multi_label:
                lift = ((len(labels) - counts).clamp(min=1) / counts.clamp(min=1)).sqrt()
                fit = F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="sum", pos_weight=lift)
            else:
                fit = F.cross_entropy(logits, labels, counts[counts > 0].mean() / counts.clamp(min=1), reduction="sum")
            total = (fit + penalty / 2 * weight.square().sum()) / len(labels)
            total.backward()
            return total

        optimizer.step(loss)
        return cls(weight.detach(), bias.detach() + _NEVER * (counts == 0), multi_label)

    def logits(self, features: Tensor) -> Tensor:
        """Give the logits."""
        return F.linear(features, self.weight, self.bias)

    def probabilities(self, features: Tensor) -> Tensor:
        """Give each class's or label's probability."""
        return self.logits(features).sigmoid() if self.multi_label else self.logits(features).softmax(1)

    def decide(self, features: Tensor) -> Tensor:
        """Give each example's class or labels."""
        return self.logits(features) > 0 if self.multi_label else self.logits(features).argmax(1)


def macro_f1(decisions: Tensor, labels: Tensor, width: int) -> float:
    """Score decisions of either kind."""
    if labels.ndim == 2:
        return set_score(decisions, labels, "macro_f1")
    return float(objective_scores(decisions[None], labels, width, "macro_f1"))


def cross_validated(features: Tensor, labels: Tensor, width: int, penalty: float = PENALTIES[0]) -> float:
    """Give the macro F1 of decisions that were each made without the example's fold."""
    if len(labels) < _FOLDS:
        return math.nan
    folds = torch.arange(len(labels)) % _FOLDS if labels.ndim == 2 else stratified_folds(labels, _FOLDS)
    decisions = torch.empty_like(labels)
    for own in (folds == fold for fold in range(_FOLDS)):
        decisions[own] = LightHead.fit(features[~own], labels[~own], width, penalty).decide(features[own])
    return macro_f1(decisions, labels, width)
