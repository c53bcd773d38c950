"""What the model predicted for each draw of an epoch."""

import copy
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
        self._pending: list[tuple[int, Tensor, Tensor | None, Tensor | None]] = []

    def expected(self, index: int) -> Targets:
        """Give the examples of this rank's batch ``index``."""
        return self.examples.select(self._order[self._sharding.batch(index)])

    def add(self, index: int, logits: Tensor, labels: Tensor | None) -> None:
        """Note one batch, without waiting for the device."""
        size = self._sharding.size_of(index, len(self._order))
        if len(logits) != size or (labels is not None and len(labels) != size):
            raise DataError(MISMATCH)
        self.num_classes = logits.shape[-1]
        confidence = None
        if self.confidence is not None:
            truth = self._planned_labels(index, logits) if labels is None else labels
            confidence = (
                logits.float().where(truth, -logits.float()).amin(1).sigmoid()
                if self.examples.are_sets
                else logits.float().softmax(-1).gather(-1, truth.clamp(min=0)[..., None])[..., 0]
            )
        if self.examples.are_sets:
            self._pending.append(
                (index, pack_sets(logits > 0), None if labels is None else pack_sets(labels), confidence)
            )
        else:
            self._pending.append((index, logits.argmax(-1), labels, confidence))

    def gather(self, trainer: Trainer) -> None:
        """Bring in what every rank has noted so far, and check the labels. All ranks must call this together."""
        mismatch = bool(self._pending) and not self._store_pending()
        self._pending = []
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

    def _store_pending(self) -> bool:
        indices, predicted, labels, confidence = zip(*self._pending, strict=True)
        sizes = torch.tensor([len(batch) for batch in predicted])
        slots = self._sharding.places(torch.tensor(indices), sizes)
        real: Tensor | slice = slice(None)
        if self.examples.lengths is not None:
            lengths = self.examples.lengths[self._order]
            widths = torch.tensor([batch.shape[1] for batch in predicted]).repeat_interleave(sizes)
            real = concatenated_ranges(starts_of(widths), lengths[slots])
            slots = concatenated_ranges(starts_of(lengths)[slots], lengths[slots])

        def on_host(batches: tuple[Tensor, ...]) -> Tensor:
            return torch.cat([batch.flatten() for batch in batches] if self.examples.are_tags else batches).cpu()[real]

        self.predicted.index_copy_(0, slots, on_host(predicted).to(self.predicted.dtype))
        if self.confidence is not None:
            self.confidence[slots] = on_host(confidence).nan_to_num()
        expected = self.examples.labels.index_select(0, self.units.index_select(0, slots))
        return labels[0] is None or torch.equal(on_host(labels), expected)


def _maximum_over_ranks(trainer: Trainer, values: Tensor) -> Tensor:
    wide = torch.promote_types(values.dtype, torch.int32)  # the backends have no int16
    return trainer.strategy.reduce(values.to(trainer.strategy.root_device, wide), reduce_op="max").to(values)
