"""Scores of probabilities and of binary decisions."""

import torch
from torch import Tensor
from torch.nn import functional as F

BINS = 15


def reliability(confidence: Tensor, is_right: Tensor) -> Tensor:
    """Give the count, the summed confidence and the summed hits of each of 15 equal bins, as three rows."""
    values = torch.stack([torch.ones_like(confidence), confidence, is_right.to(confidence)])
    return values.new_zeros(3, BINS).index_add_(1, (confidence.nan_to_num() * BINS).long().clamp(0, BINS - 1), values)


def calibration_error(bins: Tensor) -> Tensor:
    """Give the expected calibration error of a :func:`reliability` table."""
    return (bins[1] - bins[2]).abs().sum() / bins[0].sum()


def probability_scores(log_probabilities: Tensor, labels: Tensor) -> dict[str, float]:
    """Give the log loss, and the calibration error of the likeliest class."""
    confidence, likeliest = log_probabilities.max(1)
    return {
        "log_loss": float(F.nll_loss(log_probabilities, labels)),
        "calibration_error": float(calibration_error(reliability(confidence.exp(), likeliest == labels))),
    }


def binary_scores(called: Tensor, is_positive: Tensor, weights: Tensor | None = None) -> dict[str, float]:
    """Give the confusion counts and the four rates of a binary decision. An undefined rate is NaN."""
    tn, fp, fn, tp = torch.bincount(2 * is_positive.long() + called.long(), weights, minlength=4).double()
    scores = {
        "sensitivity": tp / (tp + fn),
        "specificity": tn / (tn + fp),
        "ppv": tp / (tp + fp),
        "npv": tn / (tn + fn),
    }
    scores |= {"true_positives": tp, "false_positives": fp, "false_negatives": fn, "true_negatives": tn}
    return {name: float(value) for name, value in scores.items()}
