"""Scores for multi-label classification."""

from typing import override

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics.utilities import dim_zero_cat

from lightning_imbalance.metrics.classification import ClassificationScores
from lightning_imbalance.metrics.decisions import calibration_error, reliability
from lightning_imbalance.metrics.scores import precision_recall_f1


class LabelSetScores(ClassificationScores):
    """Macro and micro F1, average precision and AUROC of sets of labels, overall and for each label.

    As in scikit-learn, ``accuracy`` is the share of the examples whose whole set is right, and a label that never
    occurs counts as 0 in the macro F1 and average precision. ``balanced_accuracy`` is the mean of each label's own.

    Example:
        >>> metric = LabelSetScores(["common", "rare"])
        >>> metric.update(torch.tensor([[2.0, -1], [2, -2], [-1, -2]]), torch.tensor([[1, 1], [1, 0], [0, 0]]))
        >>> scores = metric.scores().overall
        >>> scores["macro_f1"], scores["micro_f1"], scores["macro_average_precision"]
        (0.5, 0.8, 1.0)
    """

    exact: Tensor

    def __init__(self, class_names: list[str], **kwargs: object) -> None:
        super().__init__(class_names, **kwargs)
        self.add_state("exact", torch.zeros(2, dtype=torch.long), dist_reduce_fx="sum")  # wrong and right examples

    @override
    def update(self, logits: Tensor, labels: Tensor, predicted: Tensor | None = None) -> None:
        """Add a batch. Give ``predicted`` if the decision is not ``logits > 0``."""
        predicted, labels = logits > 0 if predicted is None else predicted, labels.to(torch.bool, copy=True)
        self.support += labels.sum(0)
        self.predicted += predicted.sum(0)
        self.hits += (predicted & labels).sum(0)
        is_right = (predicted == labels).all(1)
        self.exact += torch.stack([~is_right, is_right]).sum(1)
        self.probabilities.append(logits.detach().float().clone())  # a sigmoid would tie the surest
        self.labels.append(labels)

    @override
    def _membership(self) -> tuple[int, np.ndarray]:
        labels = dim_zero_cat(self.labels).cpu().numpy()
        return len(labels), labels.T

    @override
    def _overall(self, columns: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            "accuracy": self.exact[1].cpu().double() / int(self.exact.sum()),
            "balanced_accuracy": ((columns["sensitivity"] + columns["specificity"]) / 2).nanmean(),
            "macro_f1": columns["f1"].nan_to_num().mean(),
            "micro_f1": precision_recall_f1(self.totals().sum(1))[2].nan_to_num(),
            "macro_auroc": columns["auroc"].nanmean(),
            "macro_average_precision": columns["average_precision"].nan_to_num().mean(),
        }


def set_probability_scores(log_odds: Tensor, labels: Tensor) -> dict[str, float]:
    """Give the log loss and the calibration error, over all pairs of an example and a label."""
    return {
        "log_loss": float(F.binary_cross_entropy_with_logits(log_odds, labels.float())),
        "calibration_error": float(calibration_error(reliability(log_odds.sigmoid().flatten(), labels.flatten()))),
    }
