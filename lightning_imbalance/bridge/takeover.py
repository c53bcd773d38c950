"""Puts a planned loader in place of each training loader that Lightning asks for, and takes it out again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lightning_imbalance.bridge import fit_loop
from lightning_imbalance.bridge.labels import Labels, labels_digest, read_training_set
from lightning_imbalance.bridge.loader import PlannedLoader, rows_and_draws, sampler_of, single_loader
from lightning_imbalance.bridge.plan import Plan, Sharding
from lightning_imbalance.errors import ConfigurationError, DataError


class Takeover:
    """Makes the plan from the first loader, and checks any later one against it.

    Args:
        trainer: Whose fit it is.
        labels: The user's labels for the data set, if given.
        adopt: Called with each new plan and the user's loader, before the plan's first draw.

    Attributes:
        plan: ``None`` until Lightning asks for a loader. Set it to ``None`` to have it made anew.
    """

    def __init__(self, trainer: Trainer, labels: Labels | None, adopt: Callable[[Plan, DataLoader], None]) -> None:
        if trainer.overfit_batches:  # type: ignore[attr-defined]
            raise ConfigurationError(
                "`overfit_batches` fixes the batches, which the callback draws. Remove one of them."
            )
        self.plan: Plan | None = None
        self._trainer = trainer
        self._labels = labels
        self._adopt = adopt
        self._planned: PlannedLoader | None = None

    @property
    def original(self) -> DataLoader:
        """The user's own loader."""
        assert self._planned is not None
        return self._planned.original

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Replace the Trainer's training loaders for a while."""
        try:
            with fit_loop.training_loader_replaced(self._trainer, self._replace):
                yield
        finally:
            self._release()

    def _replace(self, loaders: Any) -> PlannedLoader:
        loader, trainer = single_loader(loaders), self._trainer
        batches: Any = loader.batch_sampler
        sharding = Sharding(batches.batch_size, batches.drop_last, trainer.global_rank, trainer.world_size)
        rows, draws = rows_and_draws(sampler_of(loader))
        if self.plan is None:
            self.plan = Plan(read_training_set(loader.dataset, rows, self._labels), sharding, draws / len(rows))
            self._adopt(self.plan, loader)
        else:
            self._check_same_data(self.plan, loader, rows)
            self.plan.sharding = sharding
        self._release()
        self._planned = PlannedLoader(loader, self.plan, lambda: fit_loop.batches_begun(trainer))
        return self._planned

    def _check_same_data(self, plan: Plan, loader: DataLoader, rows: torch.Tensor) -> None:
        if loader.dataset is self.original.dataset and torch.equal(rows, plan.available.rows):
            return
        reloaded = labels_digest(loader.dataset, read_training_set(loader.dataset, rows, self._labels))
        if reloaded != labels_digest(self.original.dataset, plan.available):
            raise DataError(
                "The reloaded training loader has other rows or labels, so the plan no longer fits it. "
                "Keep the training set the same within one fit."
            )

    def _release(self) -> None:
        if self._planned is not None:
            self._planned.stop_workers()
            fit_loop.forget_training_loader(self._trainer, self._planned, self._planned.original)
            self._planned = None
