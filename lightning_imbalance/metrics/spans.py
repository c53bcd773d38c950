"""Scores for sequence labelling."""

from typing import Any

import torch
from torch import Tensor

from lightning_imbalance.functional.tags import span_bounds, span_types
from lightning_imbalance.metrics.scores import CountingMetric, Scores, precision_recall_f1


class SpanScores(CountingMetric):
    """Precision, recall and F1 of whole spans, as seqeval counts them by default: micro, macro and for each type.

    Example:
        >>> metric = SpanScores(["O", "B-PER", "I-PER"])
        >>> metric.update(torch.tensor([[1, 2, 0, 1]]), torch.tensor([[1, 2, 0, 0]]))
        >>> scores = metric.scores().overall
        >>> scores["span_precision"], scores["span_recall"]
        (0.5, 1.0)
    """

    def __init__(self, tag_names: list[str], **kwargs: Any) -> None:
        self.tag_names = tag_names
        self.types = span_types(tag_names)
        super().__init__(1 + len(self.types), **kwargs)  # class 0 counts the words that open no span

    def update(self, predicted: Tensor, tags: Tensor) -> None:
        """Add a batch of ``(batch, words)`` tags. Words whose true tag is negative are left out."""
        true_types, true_ends = span_bounds(tags, self.tag_names)
        types, ends = span_bounds(predicted.masked_fill(tags < 0, -1), self.tag_names)
        self.count(true_types.flatten(), types.flatten(), ((types == true_types) & (ends == true_ends)).flatten())

    def compute(self) -> Tensor:
        """Give the true, predicted and matching spans of each type, as three rows."""
        return self.totals()[:, 1:]

    def scores(self) -> Scores:
        """Give all scores."""
        totals = self.compute().reshape(3, -1)
        names = ("precision", "recall", "f1")
        per_type = dict(zip(names, precision_recall_f1(totals), strict=True))
        micro = torch.stack(precision_recall_f1(totals.sum(1))).nan_to_num()
        occurs = totals[:2].sum(0) > 0
        overall = {f"span_{name}": float(value) for name, value in zip(names, micro, strict=True)}
        for name, values in per_type.items():
            overall[f"macro_span_{name}"] = float(values[occurs].nan_to_num().mean().nan_to_num())
        columns = {name: values.tolist() for name, values in per_type.items()}
        return Scores(overall, {"class": self.types, "support": totals[0].long().tolist(), **columns})
