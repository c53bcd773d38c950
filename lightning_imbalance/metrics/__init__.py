"""What torchmetrics lacks: scores that match scikit-learn's and seqeval's on imbalanced data."""

from lightning_imbalance.metrics.classification import ClassificationScores
from lightning_imbalance.metrics.label_sets import LabelSetScores
from lightning_imbalance.metrics.scores import Scores
from lightning_imbalance.metrics.spans import SpanScores

__all__ = ["ClassificationScores", "LabelSetScores", "Scores", "SpanScores"]
