"""Scores for single-label classification."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from lightning_imbalance.functional.priors import frequency_groups
from lightning_imbalance.metrics.scores import CountingMetric, Scores, precision_recall_f1


class ClassificationScores(CountingMetric):
    """Accuracy, balanced accuracy, macro F1, AUROC and average precision, overall and for each class.

    As in scikit-learn, balanced accuracy averages over the classes that occur, and macro F1 over those that occur or
    are predicted. AUROC and average precision are one against the rest, averaged over the classes that occur.

    Example:
        >>> metric = ClassificationScores(["common", "rare"])
        >>> metric.update(torch.tensor([[2.0, 0], [2, 0], [1, 0]]), torch.tensor([0, 0, 1]))
        >>> scores = metric.scores().overall
        >>> scores["balanced_accuracy"], scores["macro_f1"], scores["macro_auroc"]
        (0.5, 0.4, 1.0)
    """

    probabilities: list[Tensor]
    labels: list[Tensor]

    def __init__(self, class_names: list[str], **kwargs: Any) -> None:
        super().__init__(len(class_names), **kwargs)
        self.class_names = class_names
        self.add_state("probabilities", [], dist_reduce_fx="cat")
        self.add_state("labels", [], dist_reduce_fx="cat")

    def update(self, logits: Tensor, labels: Tensor, predicted: Tensor | None = None) -> None:
        """Add a batch. Give ``predicted`` if the decision is not the largest logit."""
        predicted = logits.argmax(1) if predicted is None else predicted
        self.count(labels, predicted, predicted == labels)
        self.probabilities.append(logits.float().softmax(1))
        self.labels.append(labels.clone())

    def compute(self) -> dict[str, Tensor]:
        """Give each class's scores."""
        totals = self.totals()
        support, predicted, hits = totals
        precision, recall, f1 = precision_recall_f1(totals)
        size, members = self._membership()
        auroc, average_precision = _ranking_scores(dim_zero_cat(self.probabilities), members)
        return {
            "support": support.long(),
            "sensitivity": recall,
            "specificity": 1 - (predicted - hits) / (size - support),
            "precision": precision,
            "f1": f1,
            "auroc": auroc,
            "average_precision": average_precision,
        }

    def scores(self, train_counts: Tensor | None = None) -> Scores:
        """Give all scores. With the training set's class sizes, they include the F1 of head, body and tail."""
        columns = {name: values.reshape(-1) for name, values in self.compute().items()}
        overall = self._overall(columns)
        if train_counts is not None and train_counts.any():
            groups = frequency_groups(train_counts.cpu())
            overall |= {f"{name}_f1": columns["f1"][group].nanmean() for name, group in groups.items() if len(group)}
        return Scores(
            {name: float(value) for name, value in overall.items()},
            {"class": self.class_names, **{name: values.tolist() for name, values in columns.items()}},
        )

    def _membership(self) -> tuple[int, Iterable[np.ndarray]]:
        """Count the examples, and mark those of each class."""
        labels = dim_zero_cat(self.labels).cpu().numpy()
        return len(labels), (labels == label for label in range(len(self.class_names)))

    def _overall(self, columns: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            "accuracy": (columns["sensitivity"] * columns["support"]).nansum() / columns["support"].sum(),
            "balanced_accuracy": columns["sensitivity"].nanmean(),
            "macro_f1": columns["f1"].nanmean(),
            "macro_auroc": columns["auroc"].nanmean(),
            "macro_average_precision": columns["average_precision"].nanmean(),
        }


def _ranking_scores(probabilities: Tensor, members: Iterable[np.ndarray]) -> Tensor:
    """Give each class's AUROC and average precision from one sort, by looking up only its own examples in it."""
    columns = probabilities.cpu().numpy()
    results = np.full((2, columns.shape[1]), np.nan)
    for label, is_member in enumerate(members):
        if not is_member.any():
            continue
        column = np.ascontiguousarray(columns[:, label])
        everyone, own = np.sort(column), np.sort(column[is_member])
        below, up_to = everyone.searchsorted(own, "left"), everyone.searchsorted(own, "right")
        if others := len(everyone) - len(own):
            results[0, label] = ((below + up_to).mean() - len(own)) / (2 * others)  # Mann-Whitney, ties count half
        results[1, label] = np.mean((len(own) - own.searchsorted(own, "left")) / (len(everyone) - below))
    return torch.from_numpy(results)
