"""A binary classifier's positive class and target."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_imbalance.core.decision import DecisionRule, check_target
from lightning_imbalance.errors import ConfigurationError, DataError, check_choice
from lightning_imbalance.functional.decisions import examples_to_support
from lightning_imbalance.metrics import Scores
from lightning_imbalance.metrics.decisions import binary_scores


@dataclass(frozen=True)
class OperatingPoint:
    """Fits a rule's threshold, if there is a target, and reports on the positive class."""

    name: str
    positive: int
    target: Any = None
    value: float = 0.0

    @classmethod
    def of(
        cls, names: list[str], positive: str | int | None, target: dict[str, float] | None
    ) -> "OperatingPoint | None":
        """Check a module's arguments."""
        if positive is None and not target:
            return None
        if positive is None or len(target or {}) > 1 or len(names) != 2:
            raise ConfigurationError(
                f"An operating point needs two classes (there are {len(names)}), a `positive_class`, and at most one "
                "`target`, such as {'sensitivity': 0.95}."
            )
        check_choice("positive_class", str(positive), names)
        for item in (target or {}).items():
            check_target(*item, num_classes=len(names))
            return cls(str(positive), names.index(str(positive)), *item)
        return cls(str(positive), names.index(str(positive)))

    def check_split(self, split: str, present: set[str]) -> None:
        """Refuse a split that lacks one of the two classes."""
        if self.target is not None and len(present) < 2:
            lacking = "negatives" if self.name in present else f"positives ({self.name!r})"
            raise DataError(
                f"The {split} split has no {lacking}, so the target {self.target} cannot be measured on it."
            )

    def fit(self, rule: DecisionRule, logits: Tensor, labels: Tensor) -> None:
        """Set the threshold from validation data."""
        if self.target is not None:
            rule.set_operating_point(logits, labels, self.positive, self.target, self.value)

    def add_to(self, scores: Scores, rule: DecisionRule, predicted: Tensor, labels: Tensor) -> None:
        """Put the positive class's scores among the others."""
        scores.overall |= binary_scores(predicted == self.positive, labels == self.positive)
        scores.overall["auprc"] = scores.per_class["average_precision"][self.positive]
        scores.overall["threshold"] = rule.threshold(self.positive)

    def notes(self, validated: dict[str, float]) -> list[str]:
        """Say if the validation data, whose scores these are, misses the target or is too small to support it."""
        if self.target is None or "threshold" not in validated:
            return []
        rate, counted, what = {
            "sensitivity": ("sensitivity", ("true_positives", "false_negatives"), "positives"),
            "specificity": ("specificity", ("true_negatives", "false_positives"), "negatives"),
            "precision": ("ppv", ("true_positives", "false_positives"), "examples called positive"),
        }[self.target]
        notes = []
        if not validated[rate] >= self.value - 1e-9:
            notes.append(
                f"No threshold reaches {self.target} {self.value} on validation: the best is {validated[rate]:.3f}."
            )
        if (count := sum(validated[name] for name in counted)) < (needed := examples_to_support(self.value)):
            notes.append(
                f"Validation has too few {what} ({count:.0f}) to support {self.target} {self.value}: "
                f"that takes {needed} at the least. New data may well fall short of the target."
            )
        return notes
