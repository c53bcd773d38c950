"""A decision rule around a model that is already trained."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_imbalance.core.adapter import ModelAdapter
from lightning_imbalance.core.decision import DecisionRule, check_target
from lightning_imbalance.core.label_set_rule import LabelSetRule
from lightning_imbalance.core.logits import looks_like_probabilities, width_of
from lightning_imbalance.core.modes import evaluating
from lightning_imbalance.core.score_table import ScoreTable
from lightning_imbalance.errors import ConfigurationError, check_choice
from lightning_imbalance.functional.decisions import Target
from lightning_imbalance.functional.logits import two_columns
from lightning_imbalance.functional.offsets import EXPECTED_TAU, Objective


class Decision(NamedTuple):
    """``probabilities`` are calibrated, and ``classes`` are what the decision rule picks: not always the likeliest."""

    probabilities: Tensor
    classes: Tensor


class WithDecisionRule(nn.Module):
    """Wraps a classifier of your own, so that its ``state_dict`` carries a :class:`DecisionRule`.

    Args:
        model: Gives ``(batch, classes)`` logits or a single logit for two classes, bare or as its output's ``logits``.
        num_classes: The number of classes.
        multi_label: Whether each column is a label of its own.
    """

    def __init__(self, model: nn.Module, num_classes: int, multi_label: bool = False) -> None:
        super().__init__()
        self.model = model
        self.rule = (LabelSetRule if multi_label else DecisionRule)(num_classes)
        self._example: Any = None

    def forward(self, inputs: Any, prior: Sequence[float] | Tensor | None = None) -> Decision:
        """Give probabilities, for the natural prior or another, and decisions. A dict is passed as keywords."""
        logits = two_columns(self._outputs(inputs))
        return Decision(self.rule.log_probabilities(logits, prior).exp(), self.rule.decide(logits))

    def fit(
        self,
        validation: Iterable[Any],
        class_counts: Sequence[int] | Tensor,
        target: tuple[Target, float] | None = None,
        positive: int = 1,
        objective: Objective | None = None,
        power: float = 0.0,
    ) -> "WithDecisionRule":
        """Calibrate on validation data, and with an ``objective`` or a ``target`` set the decision.

        Args:
            validation: Batches that are pairs of inputs and labels, or dicts with ``labels``.
            class_counts: The size of each class in the training set, before any rebalancing. For multi-label data, two
                rows: the examples without each label, and those with it.
            target: Such as ``("sensitivity", 0.95)``, for two classes.
            positive: The class that the target is about.
            objective: ``macro_f1``, ``balanced_accuracy`` or ``accuracy``, as in :class:`Rebalance`.
            power: That of the :class:`RebalancedSampler` that the model was trained with.
        """
        multi_label, size = isinstance(self.rule, LabelSetRule), len(self.rule.prior)
        check_choice("objective", objective, (*EXPECTED_TAU, None))
        if target is not None:
            check_target(*target, num_classes=size)
            if objective or multi_label:
                raise ConfigurationError("A `target` goes with neither an `objective` nor multi-label data.")
        device = next(self.model.parameters(), self.rule.prior).device
        counts = torch.as_tensor(class_counts, device=device).float()
        if counts.shape != (shape := (*[2] * multi_label, size)):
            raise ConfigurationError(f"`class_counts` must be shaped {shape}, not {tuple(counts.shape)}.")
        with evaluating(self.to(device)):
            pairs = [self._outputs_and_labels(batch, device) for batch in validation]
        outputs, labels = (torch.cat(own).cpu() for own in zip(*pairs, strict=True))
        if looks_like_probabilities(outputs, multi_label):
            raise ConfigurationError(
                "The model gives probabilities, where logits are needed. Wrap it without its last sigmoid or softmax."
            )
        logits, labels = two_columns(outputs), labels > 0.5 if multi_label else labels.flatten().long()
        self.rule.set_priors(counts, learnt=counts ** (1 - power))  # calibration finds how far training moved it
        self.rule.calibrate(logits, labels)
        if target is not None:
            self.rule.set_operating_point(logits, labels, positive, *target)
        elif objective is not None:
            self.rule.objective = objective
            self.rule.tune(ScoreTable.of_batch(torch.arange(len(labels)), logits, labels), counts)
        return self

    def fold(self) -> nn.Module:
        """Move the decision into the model's last bias, and give the model, which then decides by itself."""
        if self._example is None:
            raise ConfigurationError("Call `fit` before `fold`.")
        with evaluating(self):
            adapter = ModelAdapter(width_of(self._outputs(self._example)))
            adapter.find_head(
                self.model, lambda: two_columns(self._outputs(self._example)), reversed([*self.model.modules()])
            )
        if not adapter.biases:
            raise ConfigurationError("No bias of the model moves its logits, so it cannot hold the decision.")
        offset = self.rule.offset.diff() if adapter.width == 1 else self.rule.offset
        self.model.get_parameter(adapter.biases[0]).data += offset
        self.rule.bias -= self.rule.scale * self.rule.offset  # so that the wrapper gives what it did
        self.rule.offset.zero_()
        return self.model

    def _outputs(self, inputs: Any) -> Tensor:
        outputs = self.model(**inputs) if isinstance(inputs, Mapping) else self.model(inputs)
        return outputs["logits"] if isinstance(outputs, Mapping) else outputs

    def _outputs_and_labels(self, batch: Any, device: torch.device) -> tuple[Tensor, Tensor]:
        if isinstance(batch, Mapping):
            batch = {name: own for name, own in batch.items() if name != "labels"}, batch["labels"]
        self._example = apply_to_collection(batch[0], Tensor, lambda own: own.to(device))
        return self._outputs(self._example), batch[1]
