"""Puts a planned loader in place of each training loader that Lightning asks for, and takes it out again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lightning_imbalance.core.labels import Labels, labels_digest, read_targets
from lightning_imbalance.core.plan import SamplingPlan, Sharding
from lightning_imbalance.errors import ConfigurationError, DataError
from lightning_imbalance.integration import fit_loop
from lightning_imbalance.integration.loader import PlannedLoader, rows_and_draws, sampler_of, single_loader


class PlannedLoading:
    """Makes the plan from the first loader, and checks any later one against it.

    Args:
        trainer: Whose fit it is.
        labels: The user's labels for the data set, if given.
        adopt: Called with each new plan and the user's loader, before the plan's first draw.
        before_epoch: Called when Lightning asks for an epoch's first batch, and may still change the draw.

    Attributes:
        plan: ``None`` until Lightning asks for a loader. Set it to ``None`` to have it made anew.
        digest: Identifies the rows and their labels, as they were read.
    """

    def __init__(
        self,
        trainer: Trainer,
        labels: Labels | None,
        adopt: Callable[[SamplingPlan, DataLoader], None],
        before_epoch: Callable[[], None],
    ) -> None:
        if trainer.overfit_batches:  # type: ignore[attr-defined]
            raise ConfigurationError(
                "`overfit_batches` fixes the batches, which the callback draws. Remove one of them."
            )
        self.plan: SamplingPlan | None = None
        self._trainer = trainer
        self._labels = labels
        self._adopt, self._before_epoch = adopt, before_epoch
        self.digest = ""
        self._keeps_loader = False
        self._planned: PlannedLoader | None = None

    @property
    def planned(self) -> PlannedLoader:
        """What stands in for the user's loader."""
        assert self._planned is not None
        return self._planned

    def recount(self) -> None:
        """Have Lightning count an epoch's batches again, and keep the loader with its workers."""
        self._keeps_loader = True
        fit_loop.reload_training_loader(self._trainer)

    def read_labels_again(self) -> None:
        """Follow the data set, after some of its labels have been filled in."""
        assert self.plan is not None
        self.plan.available = read_targets(self.planned.dataset, self.plan.available.rows)
        self.digest = labels_digest(self.planned.dataset, self.plan.available)
        self.planned.stop_workers()

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Replace the Trainer's training loaders for a while."""
        try:
            with fit_loop.training_loader_replaced(self._trainer, self._replace):
                yield
        finally:
            self._release()

    def _replace(self, loaders: Any) -> PlannedLoader:
        if self._keeps_loader:
            self._keeps_loader = False
            return self.planned
        loader, trainer = single_loader(loaders), self._trainer
        batches: Any = loader.batch_sampler
        sharding = Sharding(batches.batch_size, batches.drop_last, trainer.global_rank, trainer.world_size)
        rows, draws = rows_and_draws(sampler_of(loader))
        if (plan := self.plan) is None:
            plan = SamplingPlan(read_targets(loader.dataset, rows, self._labels), sharding, draws / len(rows))
            self.digest = labels_digest(loader.dataset, plan.available)
        else:
            self._check_same_data(plan, loader, rows)
            plan.sharding = sharding
        self._release()
        self._planned = PlannedLoader(loader, plan, self._first_batch)
        if self.plan is None:
            self.plan = plan
            self._adopt(plan, loader)
        return self._planned

    def _first_batch(self) -> int:
        self._before_epoch()
        return fit_loop.batches_begun(self._trainer)

    def _check_same_data(self, plan: SamplingPlan, loader: DataLoader, rows: torch.Tensor) -> None:
        if loader.dataset is self.planned.dataset and torch.equal(rows, plan.available.rows):
            return
        reloaded = labels_digest(loader.dataset, read_targets(loader.dataset, rows, self._labels))
        if reloaded != self.digest:
            raise DataError(
                "The reloaded training loader has other rows or labels, so the plan no longer fits it. "
                "Keep the training set the same within one fit."
            )

    def _release(self) -> None:
        if self._planned is not None:
            self._planned.stop_workers()
            fit_loop.forget_training_loader(self._trainer, self._planned, self._planned.original)
            self._planned = None


def agree_on_seeds(trainer: Trainer, generator: torch.Generator | None, data_digest: str) -> list[int]:
    """Draw a seed on every rank, and check on the way that all have the same data.

    A seed from each rank's own generator keeps ranks that shared a random stream together, and the others apart.
    """
    own = int(torch.randint(2**31, (), generator=generator, device="cpu"))
    seeds, digests = zip(*fit_loop.gather_objects(trainer, (own, data_digest)), strict=True)
    if len(set(digests)) > 1:
        raise DataError(
            "The ranks have different training rows or labels. Give every rank the whole training set, split "
            "with the same seed; the callback shards it."
        )
    return list(seeds)
