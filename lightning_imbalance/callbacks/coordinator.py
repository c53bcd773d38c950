"""Runs the parts of one Trainer in order, around one plan."""

from dataclasses import asdict
from typing import Any, override

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import DataLoader

from lightning_imbalance.callbacks.base import PortableCallback, unversioned, versioned
from lightning_imbalance.callbacks.findings import announce, inspect_module
from lightning_imbalance.callbacks.progress import Progress
from lightning_imbalance.callbacks.run import Run, methods_of
from lightning_imbalance.core.adapter import GivesAdapter, ModelAdapter
from lightning_imbalance.core.labels import content_digest
from lightning_imbalance.core.plan import SamplingPlan
from lightning_imbalance.core.stream_plan import StreamPlan
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.integration import fit_loop, rounds
from lightning_imbalance.integration.inspection import labels_of_the_loss
from lightning_imbalance.integration.planned_loading import PlannedLoading, agree_on_seeds
from lightning_imbalance.integration.step_recorder import StepRecorder


class Coordinator(PortableCallback):
    """Owns a Trainer's :class:`Run`, and calls its parts. The first part to be set up adds it to the Trainer."""

    run: Run

    def __init__(self) -> None:
        self._fitting = self._resuming = self._resumed_at_batch_end = self._knows_module = False
        self._recorder: StepRecorder | None = None

    @classmethod
    def of(cls, trainer: Trainer) -> "Coordinator | None":
        """Find a Trainer's coordinator, which exists once a fit with one of our callbacks has begun."""
        return next((callback for callback in trainer.callbacks if isinstance(callback, cls)), None)  # type: ignore[attr-defined]

    @classmethod
    def install(cls, trainer: Trainer) -> None:
        """Take over the Trainer's next fit. Calling this again in the same fit does nothing."""
        coordinator = cls.of(trainer) or cls()
        if not coordinator._fitting:
            coordinator._begin_fit(trainer)
            # First, so that a step is recorded, and the trained weights are back, before any other callback acts.
            first = [coordinator, *filter(None, [coordinator.run.parts.get("decision")])]
            trainer.callbacks = [*first, *(other for other in trainer.callbacks if other not in first)]  # type: ignore[attr-defined]

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run, progress = self.run, self.run.progress
        run.until_fit_ends.enter_context(isolate_rng())
        if self._resumed_at_batch_end:
            fit_loop.run_validation_if_due(trainer)
        # EarlyStopping and ModelCheckpoint will look for these at the end of a resumed epoch.
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in progress.validated.items()})
        if progress.epoch == progress.batches == 0:
            progress.epochs_before = trainer.current_epoch
        if progress.batches or self._resumed_at_batch_end or progress.adapter is not None:
            self._start()  # a validation, or an epoch's end, may come before any batch
        run.share_class_counts()

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close_epoch()  # one that was cut short is still open
        self.run.share_class_counts()
        self.run.seed_at("epoch")

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        run = self.run
        if isinstance(run.plan, StreamPlan):
            self._start()  # no planned loader has
            if (labels := run.adapter.labels_in(run.loading.named.part_of(batch))) is not None:
                run.plan.count(labels)
        leaves_warmup = run.plan.probabilities is not None and run.epochs_done and not run.progress.weighted_batches
        if leaves_warmup and run.parts["sampler"].rebalances:  # the model now learns other shares than validation has
            rounds.forget_losses(trainer)
        run.seed_at("step", batch_idx)
        if self._recorder is not None:
            self._recorder.before_step(
                run.loading.named.part_of(batch), batch_idx % run.plan.num_batches, run.predictions
            )

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        run = self.run
        run.progress.batches = batch_idx + 1
        run.progress.weighted_batches += run.plan.probabilities is not None
        if self._recorder is not None and batch is not None:
            self._recorder.after_step(batch, outputs, batch_idx % run.plan.num_batches, run.predictions)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fitting and not trainer.sanity_checking:
            self._settle_counts()
            self.run.seed_at("validation", self.run.progress.batches)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fitting:
            self.run.validated_names = list(trainer.callback_metrics)
            if not trainer.sanity_checking:
                self.run.progress.validated = fit_loop.scalar_metrics(trainer)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._settle_counts()
        if fit_loop.epoch_is_complete(trainer):  # one that was cut short may be taken up again
            self._close_epoch()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_predictions()
        if {"warmup", "sampler"} <= self.run.parts.keys() and not self.run.progress.weighted_batches:
            rank_zero_info("Training ended within the warm-up, so it was plainly shuffled throughout.")

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end_fit()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._end_fit()

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if not self._fitting:
            return
        state, methods = checkpoint.get("callbacks", {}).get(self.state_key, {}), _method_names(trainer)
        if (saved := state.get("methods", methods)) != methods:
            raise ConfigurationError(
                f"The checkpoint was trained with {' + '.join(saved)}, but this Trainer has {' + '.join(methods)}. "
                "Resume with the same callbacks, or load only the weights."
            )
        if state.get("progress", {}).get("batches"):
            fit_loop.reopen_saved_epoch(checkpoint)
        self._resuming = True
        self._resumed_at_batch_end = fit_loop.complete_saved_batch(checkpoint)
        fit_loop.silence_mid_epoch_warning()

    @override
    def state_dict(self) -> dict[str, Any]:
        run = self.run
        if self._fitting:
            self._save_predictions()
            self._settle_counts()
        if run.loading.plan is not None:
            run.progress.layout = [run.plan.sharding.batch_size, run.plan.sharding.world_size]
        return versioned(methods=_method_names(run.trainer), progress=asdict(run.progress))

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        run = self.run
        run.progress = Progress.of(unversioned(state_dict)["progress"])
        run.loading.plan = run.recorded = None
        run.has_started = self._knows_module = False
        if run.progress.adapter is not None:
            run.adapter = ModelAdapter(**run.progress.adapter)

    def _begin_fit(self, trainer: Trainer) -> None:
        earlier = getattr(self, "run", None)
        run = self.run = Run(trainer, Progress() if earlier is None else earlier.progress)
        run.progress.adapter = None  # the module may have been changed since an earlier fit
        if isinstance(run.module, GivesAdapter):
            run.adapter = run.module.model_adapter()
        try:
            for part in run.parts.values():
                part.connect(run)
            if earlier is None or trainer.global_step == 0 or run.module is not earlier.module:
                self._start_afresh()
            streams = all(part.takes_streams for part in run.parts.values())
            run.loading = PlannedLoading(
                trainer, run.given("labels"), self._adopt, self._start, run.given("loader"), streams
            )
            run.until_fit_ends.enter_context(run.loading.in_force())
        except BaseException:
            run.until_fit_ends.close()
            raise
        self._fitting = True

    def _start_afresh(self) -> None:
        self.run.progress = Progress()
        for part in self.run.parts.values():
            part.reset()

    def _end_fit(self) -> None:
        self._fitting = self._resuming = self._resumed_at_batch_end = self._knows_module = False
        self._recorder = None
        self.run.until_fit_ends.close()

    def _adopt(self, plan: SamplingPlan, loader: DataLoader) -> None:
        run = self.run
        labels = run.loading.digest
        content = None if isinstance(plan, StreamPlan) else content_digest(loader.dataset, plan.available.rows)
        if self._resuming:
            run.progress.check_resumable(labels, content, plan.sharding)
        elif run.progress.has_other_data(labels, content):
            self._start_afresh()
        run.progress.labels_digest, run.progress.content_digest = labels, content
        seeds = agree_on_seeds(run.trainer, loader.generator, labels)
        run.progress.seeds = run.progress.seeds or seeds
        run.plan, plan.seed = plan, run.progress.seed()
        if (loop := run.parts.get("rows")) is not None:
            loop.choose_rows(run)
        run.plan_epoch()

    def _start(self) -> None:
        """Runs as late as it can, just before the first draw, so that the module has been through its own hooks."""
        run = self.run
        if run.has_started:
            return
        run.has_started = True
        if not self._knows_module:
            self._learn_module()
        if isinstance(run.plan, StreamPlan):
            run.plan.begin(
                max(run.adapter.width, 2, run.plan.examples.width), run.progress.stream_counts, run.module.device
            )
        run.plan_epoch()
        run.share_class_counts()
        for part in run.parts.values():
            part.start(run)

    def _learn_module(self) -> None:
        run, self._knows_module = self.run, True
        if run.needs and not isinstance(run.module, GivesAdapter):
            if run.progress.adapter is None:
                run.adapter = inspect_module(run)
                run.progress.adapter = run.adapter.state_dict()
            if run.adapter.item_field is not None:
                run.plan.relabel(labels_of_the_loss(run.loading.planned.dataset, run.plan.available, run.adapter))
            announce(run)
        elif run.needs:
            run.adapter.find_labels(run.loading.planned.load_here(run.plan.available.rows[:1]))
        if "predictions" in run.needs and self._recorder is None:
            self._recorder = StepRecorder(run.module, run.adapter, run.given("logits"))
            run.until_fit_ends.enter_context(self._recorder.listening())

    def _close_epoch(self) -> None:
        run = self.run
        if run.progress.batches:
            run.log_metrics(
                {name: value for part in run.parts.values() for name, value in part.close_epoch(run).items()}
            )
            run.progress.close_epoch()
            run.recorded = None
            run.plan_epoch()

    def _settle_counts(self) -> None:
        run = self.run
        if isinstance(plan := run.loading.plan, StreamPlan) and run.has_started:
            plan.settle(run.trainer.strategy.reduce(plan.uncounted.clone(), reduce_op="sum"))
            run.progress.stream_counts = plan.counts.cpu()
            run.share_class_counts()

    def _save_predictions(self) -> None:
        if (recorded := self.run.recorded) is not None:
            recorded.gather(self.run.trainer)
            self.run.progress.predictions = recorded.state_dict()


def run_of(trainer: Trainer) -> Run | None:
    """Give the run of a Trainer's latest fit, if it had one of our callbacks."""
    return getattr(Coordinator.of(trainer), "run", None)


def _method_names(trainer: Trainer) -> list[str]:
    return sorted(type(callback).__name__ for callback in methods_of(trainer))
