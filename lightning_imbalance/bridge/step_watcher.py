"""Watches the training steps of a module, for their logits and labels."""

from typing import Any

from torch import Tensor

from lightning_imbalance.bridge.fields import Path
from lightning_imbalance.bridge.logits import LogitsReader
from lightning_imbalance.bridge.plan import Plan
from lightning_imbalance.bridge.sightings import Sightings, copy_labels, find_label_field
from lightning_imbalance.errors import ConfigurationError


class StepWatcher:
    """Feeds each step into a :class:`Sightings`. The first batch is checked at once, the others when gathered.

    Args:
        reader: Finds the logits.
        plan: The plan that its loader follows.
        labels_given: Whether the user gave the labels, in which case a batch need not hold them.
    """

    def __init__(self, reader: LogitsReader, plan: Plan, labels_given: bool) -> None:
        self.reader = reader
        self._labels_given = labels_given
        self._per_word = plan.available.lengths is not None
        self._num_classes = len(plan.available.names) if self._per_word else int(plan.available.labels.max()) + 1
        self._checked = False
        self._label_field: Path | None = None
        self._labels: Tensor | None = None

    def before_step(self, batch: Any, index: int, sightings: Sightings | None) -> None:
        """Note the labels now, because the step may change the batch."""
        if sightings is not None:
            if not self._checked:
                self._label_field = find_label_field(batch, sightings.expected(index), self._labels_given)
            self._labels = copy_labels(batch, self._label_field, self._per_word)
        self.reader.before_step()

    def after_step(self, batch: Any, outputs: Any, index: int, size: int, sightings: Sightings | None) -> None:
        """Note the predictions. Without ``sightings``, only learn where the logits are."""
        logits = self.reader.after_step(batch, outputs, size, self._num_classes)
        if logits is None or sightings is None:
            return
        if not self._checked and (logits.ndim != 2 + self._per_word or logits.shape[-1] < self._num_classes):
            raise ConfigurationError(
                f"The logits are shaped {tuple(logits.shape)}, but the data has {self._num_classes} classes. "
                "They need a row for each example and a column for each class."
            )
        self._checked = True
        sightings.add(index, logits, self._labels)
