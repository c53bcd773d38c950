"""Notes the predictions of each training step."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lightning_imbalance.core.adapter import ModelAdapter
from lightning_imbalance.core.hooks import KeepsOutputs
from lightning_imbalance.core.logits import LogitsExtractor
from lightning_imbalance.errors import ConfigurationError, DataError
from lightning_imbalance.integration.inspection import given_logits
from lightning_imbalance.integration.predictions import MISMATCH, EpochPredictions


class StepRecorder:
    """Reads a step's logits: from the user's function, from ``outputs["logits"]``, or through a forward hook.

    The first batch's labels are checked at once, and the others when the predictions are gathered.
    """

    def __init__(self, module: nn.Module, adapter: ModelAdapter, given: str | LogitsExtractor | None) -> None:
        self._module, self._adapter, self._given = module, adapter, given
        self._hook = KeepsOutputs()
        self._labels: Tensor | None = None
        self._is_checked = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Keep the hook on the module for a while."""
        source = self._adapter.training_logits
        with nullcontext() if source is None else self._hook.attached_to(self._module.get_submodule(source.name)):
            yield

    def before_step(self, batch: Any, index: int, predictions: EpochPredictions) -> None:
        """Note the labels now, because the step may change the batch."""
        labels = self._labels = self._adapter.labels_in(batch, predictions.examples.are_tags)
        self._hook.outputs = []
        is_due = not (self._is_checked or predictions.examples.are_tags)
        if is_due and labels is not None and not torch.equal(labels.cpu(), predictions.expected(index).as_served):
            raise DataError(MISMATCH)

    def after_step(self, batch: Any, outputs: Any, index: int, predictions: EpochPredictions) -> None:
        """Note the predictions, unless the step skipped its batch."""
        seen, self._hook.outputs, source = self._hook.outputs, None, self._adapter.training_logits
        logits = given_logits(self._given, self._module, batch, outputs)
        if logits is None and seen and source is not None:
            logits = source.pick(next(filter(_is_trained, seen), seen[0]))  # not a pseudo-label's pass
            logits = logits if logits is None or self._adapter.scale == 1 else self._adapter.scale * logits
        if not self._is_checked and (logits is not None or (outputs and source is None)):
            self._check(logits, predictions)
        if logits is not None:
            predictions.add(index, logits, self._labels)

    def _check(self, logits: Tensor | None, predictions: EpochPredictions) -> None:
        examples, self._is_checked = predictions.examples, True
        num_classes = examples.width
        if logits is None:
            raise ConfigurationError(
                f"Cannot find the logits in training_step: {self._adapter.why_no_logits}. Return them, as "
                '{"loss": loss, "logits": logits}, or pass `logits=` to the callback with the name of the submodule '
                "that gives them, or with a function (module, batch, outputs) -> logits."
            )
        fits = logits.shape[-1] == num_classes if examples.are_sets else logits.shape[-1] >= num_classes
        if logits.ndim != 2 + examples.are_tags or not fits:
            raise ConfigurationError(
                f"The logits are shaped {tuple(logits.shape)}, but the data has {num_classes} classes. "
                "They need a row for each example and a column for each class."
            )


def _is_trained(output: Any) -> bool:
    return getattr(getattr(output, "logits", output), "requires_grad", False)
