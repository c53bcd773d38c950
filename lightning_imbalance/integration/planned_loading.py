"""Puts a planned loader in place of each training loader that Lightning asks for, and takes it out again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lightning_imbalance.core.grouping import Grouping, groups_rows
from lightning_imbalance.core.labels import Labels, labels_digest, read_targets
from lightning_imbalance.core.plan import SamplingPlan, Sharding
from lightning_imbalance.core.stream_plan import StreamPlan
from lightning_imbalance.errors import ConfigurationError, DataError
from lightning_imbalance.integration import fit_loop
from lightning_imbalance.integration.loader import PlannedLoader, rows_and_draws, sampler_of, single_loader
from lightning_imbalance.integration.several_loaders import NamedLoader
from lightning_imbalance.integration.streams import is_stream, look_ahead


class PlannedLoading:
    """Makes the plan from the first loader, and checks any later one against it.

    Args:
        trainer: Whose fit it is.
        labels: The user's labels for the data set, if given.
        adopt: Called with each new plan and the user's loader, before the plan's first draw.
        before_epoch: Called when Lightning asks for an epoch's first batch, and may still change the draw.
        name: That of the loader to replace, among several.
        takes_streams: Whether the methods can do without row ids. A stream stays as it is.

    Attributes:
        plan: ``None`` until Lightning asks for a loader. Set it to ``None`` to have it made anew.
        digest: Identifies the rows and their labels, as they were read.
        named: The latest loader, with any others around it.
    """

    named: NamedLoader

    def __init__(
        self,
        trainer: Trainer,
        labels: Labels | None,
        adopt: Callable[[SamplingPlan, DataLoader], None],
        before_epoch: Callable[[], None],
        name: str | int | None = None,
        takes_streams: bool = False,
    ) -> None:
        if trainer.overfit_batches:  # type: ignore[attr-defined]
            raise ConfigurationError(
                "`overfit_batches` fixes the batches, which the callback draws. Remove one of them."
            )
        self.plan: SamplingPlan | None = None
        self._trainer = trainer
        self._labels, self._name, self._takes_streams = labels, name, takes_streams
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

    def _replace(self, loaders: Any) -> Any:
        if self._keeps_loader:
            self._keeps_loader = False
            return self.named.replaced_by(self.planned)
        self.named = NamedLoader(loaders, self._name)
        is_streamed = self._takes_streams and is_stream(self.named.loader)
        return self.named.replaced_by((self._watch if is_streamed else self._follow_plan)(self.named.loader))

    def _watch(self, loader: DataLoader) -> Any:
        if self.plan is not None:
            return loader
        if self._labels is not None:
            raise ConfigurationError("A stream's labels are counted as they pass, so it takes no `labels=`.")
        sample, loader = look_ahead(loader)
        first = read_targets(sample.dataset, torch.arange(len(sample.dataset)))  # type: ignore[arg-type]
        self.plan = StreamPlan(first, Sharding(sample.batch_size or 1))
        self._planned = PlannedLoader(sample, self.plan, self._first_batch)
        self._adopt(self.plan, sample)
        return loader

    def _follow_plan(self, given: Any) -> PlannedLoader:
        loader, trainer = single_loader(given), self._trainer
        batches: Any = loader.batch_sampler
        if (grouping := Grouping(batches, loader.dataset) if groups_rows(batches) else None) is None:
            sharding = Sharding(batches.batch_size, batches.drop_last, trainer.global_rank, trainer.world_size)
            rows, draws = rows_and_draws(sampler_of(loader))
        else:
            sharding = Sharding(grouping.batch_size, False, trainer.global_rank, trainer.world_size)
            rows, draws = grouping.rows, len(grouping.rows)
        if (plan := self.plan) is None:
            plan = SamplingPlan(read_targets(loader.dataset, rows, self._labels), sharding, draws / len(rows))
            self.digest = labels_digest(loader.dataset, plan.available)
        else:
            self._check_same_data(plan, loader, rows)
            plan.sharding = sharding
        plan.grouping = grouping
        self._release()
        self._planned = PlannedLoader(loader, plan, self._first_batch)
        if self.plan is None:
            self.plan = plan
            self._adopt(plan, loader)
        return self._planned

    def _first_batch(self) -> int:
        self._before_epoch()
        begun, size = fit_loop.batches_begun(self._trainer), len(self.planned)
        return begun % size if begun < self._trainer.num_training_batches else begun  # beside a longer one, it cycles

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
