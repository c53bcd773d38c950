"""How well frequency-aware attention guesses the class weight that it was given in training (WSFSA's Table 4)."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_imbalance.metrics.scores import Scores

_BINS = 15


class PreClassifierScores(Metric):
    """The pre-classifier's accuracy and expected calibration error, and the error of the expected weight.

    For each class, ``weight_error`` is the mean over its examples of the expected weight less the class's own.
    """

    full_state_update = False
    by_class: Tensor
    overconfidence: Tensor

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("by_class", torch.zeros(num_classes, 3), dist_reduce_fx="sum")
        self.add_state("overconfidence", torch.zeros(_BINS), dist_reduce_fx="sum")

    def update(self, probabilities: Tensor, labels: Tensor, class_weights: Tensor) -> None:
        """Add a batch of the pre-classifier's probabilities."""
        confidence, predicted = probabilities.max(1)
        hits = (predicted == labels).to(confidence)
        error = (probabilities * class_weights).sum(1) - class_weights[labels]
        self.by_class.index_add_(0, labels, torch.stack([torch.ones_like(hits), hits, error], 1).to(self.by_class))
        bins = (confidence * _BINS).long().clamp(0, _BINS - 1)
        self.overconfidence.index_add_(0, bins, (confidence - hits).to(self.overconfidence))

    def compute(self) -> dict[str, Tensor]:
        """Give the overall scores, and each class's."""
        support, hits, error = self.by_class.T
        return {
            "accuracy": hits.sum() / support.sum(),
            "calibration_error": self.overconfidence.abs().sum() / support.sum(),
            "recall": hits / support,
            "weight_error": error / support,
        }

    def add_to(self, scores: Scores) -> None:
        """Put the results among a classifier's own."""
        results = self.compute()
        scores.overall |= {f"pre_classifier_{name}": float(results[name]) for name in ("accuracy", "calibration_error")}
        scores.per_class["pre_classifier_recall"] = results["recall"].tolist()
        scores.per_class["weight_error"] = results["weight_error"].tolist()
