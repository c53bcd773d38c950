"""What the model predicted for each draw of an epoch."""

import copy
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_imbalance.core.plan import Sharding
from lightning_imbalance.core.targets import Targets
from lightning_imbalance.errors import DataError
from lightning_imbalance.functional.history import EMPTY
from lightning_imbalance.functional.label_sets import pack_sets
from lightning_imbalance.functional.ragged import concatenated_ranges, length_mask, starts_of

MISMATCH = (
    "A training batch does not hold the labels of the rows that were drawn for it, so its predictions would be "
    "credited to the wrong examples. Make the collate function keep every row, in order (no sorting or dropping), "
    'and check `labels=` if you gave it. If it mixes examples, as mixup does, pass `source="refresh"`.'
)


class EpochPredictions:
    """Collects predictions on the device, batch by batch, and brings them to the host only when asked.

    Attributes:
        units: The unit (example or word) of each prediction, in the order drawn.
        predicted: The label or the packed set predicted at each, or ``EMPTY``.
        confidence: The probability of the true label at each, if it is tracked. For a set it is the lowest.
        num_classes: The width of the logits, or 0 before the first batch.
    """

    def __init__(self, examples: Targets, order: Tensor, sharding: Sharding, track_confidence: bool) -> None:
        self.units = examples.units_of(order)
        dtype = examples.labels.dtype if examples.are_sets else torch.int32
        self.predicted = torch.full((len(self.units), *examples.labels.shape[1:]), EMPTY, dtype=dtype)
        self.confidence = torch.zeros(len(self.units)) if track_confidence else None
        self.num_classes = 0
        self.examples = examples
        self._order = order
        self._sharding = sharding
        self._on_device: dict[str, Tensor] = {}  # made once: a tensor for each step would fragment the heap

    def expected(self, index: int) -> Targets:
        """Give the examples of this rank's batch ``index``."""
        return self.examples.select(self._order[self._sharding.batch(index)])

    def add(self, index: int, logits: Tensor, labels: Tensor | None) -> None:
        """Note one batch, without waiting for the device."""
        size = self._sharding.size_of(index, len(self._order))
        if len(logits) != size or (labels is not None and len(labels) != size):
            raise DataError(MISMATCH)
        self.num_classes = logits.shape[-1]
        are_sets = self.examples.are_sets
        noted = {"predicted": pack_sets(logits > 0) if are_sets else logits.argmax(-1)}
        if labels is not None:
            noted["labels"] = pack_sets(labels) if are_sets else labels
        if self.confidence is not None:
            truth, logits = self._planned_labels(index, logits) if labels is None else labels, logits.float()
            noted["confidence"] = (
                logits.where(truth, -logits).amin(1).sigmoid()
                if are_sets
                else logits.softmax(-1).gather(-1, truth.clamp(min=0)[..., None])[..., 0]
            )
        slots: Any = self._sharding.batch(index)
        if self.examples.are_tags:
            slots, words = (own.to(logits.device, non_blocking=True) for own in self._words(slots, logits.shape[1]))
            noted = {name: values.flatten()[words] for name, values in noted.items()}
        for name, values in noted.items():
            if name not in self._on_device:
                self._on_device[name] = (self._drawn_labels() if name == "labels" else getattr(self, name)).to(
                    values.device
                )
            self._on_device[name][slots] = (
                values if isinstance(slots, slice) else values.to(self._on_device[name].dtype)
            )

    def gather(self, trainer: Trainer) -> None:
        """Bring in what every rank has noted so far, and check the labels. All ranks must call this together."""
        noted, self._on_device = {name: own.cpu() for name, own in self._on_device.items()}, {}
        mismatch = "labels" in noted and not torch.equal(noted["labels"], self._drawn_labels())
        self.predicted = noted.get("predicted", self.predicted)
        if "confidence" in noted:
            self.confidence = noted["confidence"].nan_to_num()
        if trainer.world_size > 1:
            flags = _maximum_over_ranks(trainer, torch.tensor([mismatch, self.num_classes]))
            mismatch, self.num_classes = flags.tolist()
            self.predicted = _maximum_over_ranks(trainer, self.predicted)
            if self.confidence is not None:
                self.confidence = _maximum_over_ranks(trainer, self.confidence)
        if mismatch:
            raise DataError(MISMATCH)

    @property
    def seen(self) -> Tensor:
        """Marks the draws that have a prediction."""
        return self.predicted.reshape(len(self.units), -1)[:, 0] != EMPTY

    def latest(self) -> Tensor:
        """Give each unit's last prediction, or ``EMPTY``."""
        draws = torch.arange(1, len(self.units) + 1, dtype=torch.int32).mul_(self.seen)
        last = torch.zeros(len(self.examples.labels), dtype=torch.int32).scatter_reduce_(0, self.units, draws, "amax")
        return torch.cat([torch.full_like(self.predicted[:1], EMPTY), self.predicted]).index_select(0, last)

    def state_dict(self) -> dict[str, Any]:
        """Give what has been gathered."""
        return {"predicted": self.predicted, "confidence": self.confidence, "num_classes": self.num_classes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carry on from :meth:`state_dict`."""
        vars(self).update(copy.deepcopy(state))

    def _planned_labels(self, index: int, logits: Tensor) -> Tensor:
        expected = self.expected(index)
        labels = expected.as_served
        if expected.lengths is not None:
            words = length_mask(expected.lengths, logits.shape[1])
            labels = torch.zeros_like(words, dtype=torch.long).masked_scatter(words, labels)
        return labels.to(logits.device, non_blocking=True)

    def _drawn_labels(self) -> Tensor:
        return self.examples.labels.index_select(0, self.units)

    def _words(self, draws: slice, width: int) -> tuple[Tensor, Tensor]:
        """Locate a batch's words among the epoch's units, and in the flattened batch."""
        starts, lengths = (own[draws] for own in self._sentences)
        return concatenated_ranges(starts, lengths), concatenated_ranges(torch.arange(len(lengths)) * width, lengths)

    @cached_property
    def _sentences(self) -> tuple[Tensor, Tensor]:
        assert self.examples.lengths is not None
        return starts_of(lengths := self.examples.lengths[self._order]), lengths


def _maximum_over_ranks(trainer: Trainer, values: Tensor) -> Tensor:
    wide = torch.promote_types(values.dtype, torch.int32)  # the backends have no int16
    return trainer.strategy.reduce(values.to(trainer.strategy.root_device, wide), reduce_op="max").to(values)
