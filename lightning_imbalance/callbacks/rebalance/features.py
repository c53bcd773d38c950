"""Keeps some of the features that reach the head in training, so that the blend needs no pass of its own."""

from typing import Any

import torch
from torch import Tensor

from lightning_imbalance.callbacks.rebalance.head import sample_size
from lightning_imbalance.callbacks.run import Run
from lightning_imbalance.core.hooks import KeepsInput
from lightning_imbalance.functional.ragged import starts_of
from lightning_imbalance.integration.fit_loop import gather_objects


class TrainingFeatures:
    """Holds, for each class, the features of the examples that an epoch draws last. Each rank writes its own."""

    def __init__(self) -> None:
        self.hook = KeepsInput()
        self.clear()

    def clear(self) -> None:
        """Forget the epoch."""
        self._slots: Tensor | None = None  # for each draw. The last slot takes those that are not kept.
        self._table: Tensor | None = None  # a row for each slot: the features, and 1 once they are there

    def after_step(self, run: Run, index: int) -> None:
        """Keep what the hook saw, without waiting for the device."""
        seen, self.hook.inputs, layout = self.hook.inputs, None, run.plan.layout
        if not seen:
            return
        if self._slots is None:
            self._choose(run, seen[0].device)
        assert self._slots is not None
        draws = layout.batch(index % run.plan.num_batches)
        if not self._is_kept[draws].any() or seen[0].shape[:-1].numel() != len(slots := self._slots[draws]):
            return
        if self._table is None:
            self._table = seen[0].new_zeros(len(self._labels) + 1, seen[0].shape[-1] + 1, dtype=torch.float32)
        self._table = self._table.to(slots.device)
        self._table[slots] = torch.nn.functional.pad(seen[0].reshape(len(slots), -1).float(), (0, 1), value=1.0)

    def take(self, run: Run) -> tuple[Tensor, Tensor] | None:
        """Give the features of all ranks with their labels, if there are enough, and forget them."""
        if (table := self.of_all_ranks(run)) is None:
            return None
        self._choose(run, torch.device("cpu"))
        self.clear()
        labels = self._labels[is_there := table[:-1, -1] > 0]
        return (table[:-1, :-1][is_there], labels) if labels.unique().equal(self._labels.unique()) else None

    def of_all_ranks(self, run: Run) -> Tensor | None:
        """Give the table as all ranks have filled it. They must call this together."""
        tables = gather_objects(run.trainer, None if self._table is None else self._table.cpu())
        return torch.stack(filled).sum(0) if (filled := [own for own in tables if own is not None]) else None

    def restore(self, table: Any) -> None:
        """Go on from :meth:`of_all_ranks`, on one rank."""
        self._slots, self._table = None, None if table is None else table.clone()

    def _choose(self, run: Run, device: torch.device) -> None:
        order, labels = run.plan.order, run.plan.examples.labels
        last = torch.full((len(labels),), -1).scatter_reduce_(0, order, torch.arange(len(order)), "amax")
        draws = last[last >= 0].sort(descending=True).values
        draws = draws[labels[order[draws]].argsort(stable=True)]
        classes = labels[order[draws]]
        ranks = torch.arange(len(draws)) - starts_of(sizes := torch.bincount(classes))[classes]
        draws, self._labels = (own[ranks < sample_size(len(sizes))] for own in (draws, classes))
        slots = torch.full((len(order),), len(draws)).index_copy_(0, draws, torch.arange(len(draws)))
        self._is_kept, self._slots = (slots < len(draws)).numpy(), slots.to(device, non_blocking=True)
