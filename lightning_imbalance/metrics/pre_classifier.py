"""How well frequency-aware attention guesses the class weight that it was given in training (WSFSA's Table 4)."""

import torch
from torch import Tensor

from lightning_imbalance.metrics.decisions import calibration_error, reliability
from lightning_imbalance.metrics.scores import Scores


def add_pre_classifier_scores(scores: Scores, probabilities: Tensor, labels: Tensor, class_weights: Tensor) -> None:
    """Add the pre-classifier's accuracy, calibration error and recall, and the error of the expected weight.

    For each class, ``weight_error`` is the mean over its examples of the expected weight less the class's own.
    """

    def mean_by_class(values: Tensor) -> list[float]:
        size = len(class_weights)
        return (torch.bincount(labels, values.double(), size) / torch.bincount(labels, minlength=size)).tolist()

    confidence, predicted = probabilities.max(1)
    is_right = predicted == labels
    scores.overall["pre_classifier_accuracy"] = float(is_right.double().mean())
    scores.overall["pre_classifier_calibration_error"] = float(calibration_error(reliability(confidence, is_right)))
    scores.per_class["pre_classifier_recall"] = mean_by_class(is_right)
    scores.per_class["weight_error"] = mean_by_class((probabilities * class_weights).sum(1) - class_weights[labels])
