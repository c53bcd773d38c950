"""The result of an evaluation, and the counting that all tasks share."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric


@dataclass
class Scores:
    """Scores as fractions. One that the data leaves undefined is NaN.

    Attributes:
        overall: One value for each name.
        per_class: One column for each name, starting with ``class``.
    """

    overall: dict[str, float]
    per_class: dict[str, list[Any]]


class CountingMetric(Metric):
    """Counts, for each class, its true occurrences, its predictions and its hits."""

    full_state_update = False
    support: Tensor
    predicted: Tensor
    hits: Tensor

    def __init__(self, size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for name in ("support", "predicted", "hits"):
            self.add_state(name, torch.zeros(size, dtype=torch.long), dist_reduce_fx="sum")

    def count(self, truth: Tensor, predicted: Tensor, is_hit: Tensor) -> None:
        """Add occurrences. Unlike ``bincount``, this does not wait for the device."""
        ones = torch.ones_like(truth)
        self.support.index_add_(0, truth, ones)
        self.predicted.index_add_(0, predicted, ones)
        self.hits.index_add_(0, truth, is_hit.long())

    def totals(self) -> Tensor:
        """Give support, predictions and hits as three rows, on the host."""
        return torch.stack([self.support, self.predicted, self.hits]).cpu().double()


def precision_recall_f1(totals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Score the rows of :meth:`CountingMetric.totals`. Dividing by zero gives NaN."""
    support, predicted, hits = totals
    return hits / predicted, hits / support, 2 * hits / (support + predicted)
