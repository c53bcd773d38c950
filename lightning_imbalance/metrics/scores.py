"""The result of an evaluation, and the counting that all tasks share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_imbalance.errors import some_of


@dataclass
class Scores:
    """Scores as fractions. One that the data leaves undefined is NaN.

    Attributes:
        overall: One value for each name.
        per_class: One column for each name, starting with ``class``.
        per_example: What the module gave for each example, with its ``position`` in the loader.
    """

    overall: dict[str, float]
    per_class: dict[str, list[Any]]
    per_example: dict[str, Tensor] = field(default_factory=dict)

    @property
    def absent_classes(self) -> list[str]:
        """The classes of which the split has no example, so that these scores say nothing about finding them."""
        return [
            name for name, count in zip(self.per_class["class"], self.per_class["support"], strict=True) if not count
        ]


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


def lower_is_better(name: str) -> bool:
    """Tell a loss or an error from a score."""
    return any(word in name for word in ("loss", "error", "false_"))


def validation_loss(logged: Mapping[str, float]) -> float:
    """Give the loss that breaks a tie between two checkpoints, or infinity if none was logged."""
    return logged.get("val/loss", logged.get("val_loss", math.inf))


def absence_notes(absent: Mapping[str, list[str]]) -> list[str]:
    """Say which classes the scores of each split know nothing about."""
    return [
        f"The {split} scores say nothing about {some_of(names)}: that split has no example of them."
        for split, names in absent.items()
        if names
    ]
