"""Runs the parts of one Trainer in order, around one plan."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, TypeVar, override

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import DataLoader

from lightning_imbalance.bridge import fit_loop
from lightning_imbalance.bridge.labels import content_digest, labels_digest, read_training_set
from lightning_imbalance.bridge.logits import LogitsReader, Origin
from lightning_imbalance.bridge.plan import Plan
from lightning_imbalance.bridge.seeding import agree_on_seeds, derive_seed, seed_globals
from lightning_imbalance.bridge.sightings import Sightings
from lightning_imbalance.bridge.step_watcher import StepWatcher
from lightning_imbalance.bridge.takeover import Takeover
from lightning_imbalance.bridge.training_set import TrainingSet
from lightning_imbalance.callbacks.base import PortableCallback, unversioned, versioned
from lightning_imbalance.callbacks.progress import Progress
from lightning_imbalance.callbacks.roles import method_names, parts_by_role
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.protocols import ScoresBatches, TakesClassCounts

if TYPE_CHECKING:
    from lightning_imbalance.callbacks.part import Part

P = TypeVar("P", bound="Part")


class Coordinator(PortableCallback):
    """Owns a Trainer's plan and calls its parts. The first part to be set up adds it to the Trainer.

    Attributes:
        records_steps: Set by a part that wants the predictions of the training steps.
        tracks_confidence: Set by a part that also wants the probability of the true class.
        scores_examples: Set by a part that runs the module outside a training step.
        looks_for_logits: Set by a part that can use the submodule that gives the logits, and can do without.
        round_epochs: Set by an active-learning loop, in place of the Trainer's limit.
        until_fit_ends: Undoes whatever is put on it when the fit ends, however it ends.
    """

    trainer: Trainer
    plan: Plan
    _takeover: Takeover

    def __init__(self) -> None:
        self.progress = Progress()
        self.roles: dict[str, Part] = {}
        self.records_steps = self.tracks_confidence = self.scores_examples = self.looks_for_logits = False
        self.round_epochs: int | None = None
        self.until_fit_ends = ExitStack()
        self._module: LightningModule | None = None
        self._fitting = self._resuming = self._resumed_at_batch_end = False
        self._watcher: StepWatcher | None = None
        self._sightings: Sightings | None = None

    @classmethod
    def of(cls, trainer: Trainer) -> Coordinator | None:
        """Find a Trainer's coordinator, which exists once a fit with one of our callbacks has begun."""
        return next((callback for callback in trainer.callbacks if isinstance(callback, cls)), None)  # type: ignore[attr-defined]

    @classmethod
    def install(cls, trainer: Trainer) -> None:
        """Take over the Trainer's next fit. Calling this again in the same fit does nothing."""
        if (coordinator := cls.of(trainer)) is None:
            coordinator = cls()
            # First, so that a step is recorded before any other callback can save a checkpoint.
            trainer.callbacks = [coordinator, *trainer.callbacks]  # type: ignore[attr-defined]
        if not coordinator._fitting:
            coordinator._begin_fit(trainer)

    # What parts may ask

    def find(self, kind: type[P]) -> P | None:
        """Find the part of this kind."""
        part = self.roles.get(kind.role)
        return part if isinstance(part, kind) else None

    def need(self, kind: type[P], user: Part) -> P:
        """Find the part of this kind, without which ``user`` cannot work."""
        if (part := self.find(kind)) is None:
            raise ConfigurationError(
                f"{type(user).__name__} needs a {kind.__name__} callback. Add one, or use a whole method such as SABI."
            )
        return part

    @property
    def loader(self) -> DataLoader:
        """The user's own training loader."""
        return self._takeover.original

    @property
    def epochs_done(self) -> int:
        """The epochs closed in this round, or in the run if it has no rounds."""
        return self.progress.epoch - self.progress.round_start

    @property
    def planned_epochs(self) -> int | None:
        """The epochs that this round, or the run, is set to have."""
        limit = fit_loop.epoch_limit(self.trainer, self.plan.num_batches)
        return self.round_epochs or (None if limit is None else limit - self.progress.epochs_before)

    @property
    def sightings(self) -> Sightings:
        """The open epoch's predictions."""
        if self._sightings is None:
            self._sightings = Sightings(self.plan.examples, self.plan.order, self.plan.sharding, self.tracks_confidence)
            if self.progress.sightings is not None:
                self._sightings.load_state_dict(self.progress.sightings)
        return self._sightings

    @property
    def class_names(self) -> list[str]:
        """The names of the classes that sampling balances: the module's if it has them, or the data set's."""
        examples, own = self.plan.examples, getattr(self._module, "class_names", None)
        fits = isinstance(own, list) and examples.lengths is None and len(own) >= len(examples.class_names)
        return own if fits else examples.class_names  # type: ignore[return-value]

    @property
    def origin(self) -> Origin | None:
        """Where the module's logits appear."""
        return None if self.progress.origin is None else Origin(**self.progress.origin)

    @property
    def has_looked_for_logits(self) -> bool:
        """Whether :attr:`origin` is final, which takes a training step."""
        return self._watcher is not None and self._watcher.reader.has_searched

    def begin_round(self, examples: TrainingSet) -> None:
        """Train on other examples from now on, with the sampling parts starting afresh."""
        self.plan.examples = examples
        self.progress.round_start, self.progress.weighted_batches = self.progress.epoch, 0
        self.enter_round(self.progress.round + 1)
        for role, part in self.roles.items():
            if role != "rows":
                part.reset()
        self._plan_epoch()

    def enter_round(self, number: int) -> None:
        """Seed the plan as that of this round."""
        self.progress.round = number
        self.plan.seed = self.progress.seed()

    def relabel(self, dataset: Any) -> None:
        """Read the training data set's labels again, after some have been filled in."""
        self.plan.available = read_training_set(dataset, self.plan.available.rows)
        self.progress.labels_digest, self.progress.content_digest = labels_digest(dataset, self.plan.available), None

    def seed_at(self, *position: int | str) -> None:
        """Seed the global generators from the position in the run. They are put back when the fit ends."""
        seed = derive_seed(self.progress.seed(self.trainer.global_rank), self.epochs_done, *position)
        seed_globals(seed, self.trainer.strategy.root_device)

    def log_metrics(self, values: dict[str, float]) -> None:
        """Send values to every logger."""
        for logger in self.trainer.loggers:
            logger.log_metrics({"epoch": self.trainer.current_epoch, **values}, step=self.trainer.global_step)

    # Lightning's hooks

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.until_fit_ends.enter_context(isolate_rng())
        if self._resumed_at_batch_end:
            fit_loop.run_validation_if_due(trainer)
        # EarlyStopping and ModelCheckpoint will look for these at the end of a resumed epoch.
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in self.progress.validated.items()})
        if self.progress.epoch == self.progress.batches == 0:
            self.progress.epochs_before = trainer.current_epoch
        for part in self.roles.values():
            part.on_start(self)
        self._share_class_counts()
        needs_logits = self.records_steps or (self.scores_examples and not isinstance(pl_module, ScoresBatches))
        if needs_logits or self.looks_for_logits:
            reader = LogitsReader(pl_module, self._given("logits"), self.origin, needs_logits)
            self._watcher = StepWatcher(reader, self.plan, labels_given=self._given("labels") is not None)
            self.until_fit_ends.callback(reader.close)

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close_epoch()  # one that was cut short is still open
        for part in self.roles.values():
            part.on_epoch_start(self)
        self._share_class_counts()
        self.seed_at("epoch")

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        for part in self.roles.values():
            part.on_batch_start(self, batch)
        self.seed_at("step", batch_idx)
        if self._watcher is not None:
            self._watcher.before_step(batch, batch_idx, self.sightings if self.records_steps else None)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.progress.batches = batch_idx + 1
        self.progress.weighted_batches += self.plan.probabilities is not None
        if self._watcher is not None and batch is not None:
            size = self.plan.sharding.size_of(batch_idx, len(self.plan.order))
            self._watcher.after_step(batch, outputs, batch_idx, size, self.sightings if self.records_steps else None)
            if self.progress.origin is None and self._watcher.reader.origin is not None:
                self.progress.origin = asdict(self._watcher.reader.origin)
        for part in self.roles.values():
            part.on_batch_end(self)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fitting and not trainer.sanity_checking:
            self.seed_at("validation", self.progress.batches)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fitting:
            if not trainer.sanity_checking:
                self.progress.validated = fit_loop.scalar_metrics(trainer)
            for part in self.roles.values():
                part.on_validation(self)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if fit_loop.epoch_is_complete(trainer):  # one that was cut short may be taken up again
            self._close_epoch()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_sightings()
        for part in self.roles.values():
            part.on_end(self)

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
        state = checkpoint.get("callbacks", {}).get(self.state_key, {})
        if (saved := state.get("methods", method_names(self.trainer))) != method_names(self.trainer):
            raise ConfigurationError(
                f"The checkpoint was trained with {' + '.join(saved)}, but this Trainer has "
                f"{' + '.join(method_names(self.trainer))}. Resume with the same callbacks, or load only the weights."
            )
        if state.get("progress", {}).get("batches"):
            fit_loop.reopen_saved_epoch(checkpoint)
        self._resuming = True
        self._resumed_at_batch_end = fit_loop.complete_saved_batch(checkpoint)
        fit_loop.silence_mid_epoch_warning()

    @override
    def state_dict(self) -> dict[str, Any]:
        if self._fitting:
            self._save_sightings()
        if self._takeover.plan is not None:
            self.progress.layout = [self.plan.sharding.batch_size, self.plan.sharding.world_size]
        return versioned(methods=method_names(self.trainer), progress=asdict(self.progress))

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.progress = Progress(**unversioned(state_dict)["progress"])
        self._takeover.plan = self._sightings = None

    # The steps behind them

    def _begin_fit(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.roles = parts_by_role(trainer)
        self.records_steps = self.tracks_confidence = self.scores_examples = self.looks_for_logits = False
        for part in self.roles.values():
            part.connect(self)
        if trainer.global_step == 0 or trainer.lightning_module is not self._module:
            self._start_afresh()
        self._module = trainer.lightning_module
        self._takeover = Takeover(trainer, self._given("labels"), self._adopt)
        self._fitting, self._sightings = True, None
        self.until_fit_ends.enter_context(self._takeover.in_force())

    def _start_afresh(self) -> None:
        self.progress = Progress()
        for part in self.roles.values():
            part.reset()

    def _end_fit(self) -> None:
        self._fitting = self._resuming = self._resumed_at_batch_end = False
        self._watcher = None
        self.until_fit_ends.close()

    def _adopt(self, plan: Plan, loader: DataLoader) -> None:
        labels, content = (
            labels_digest(loader.dataset, plan.available),
            content_digest(loader.dataset, plan.available.rows),
        )
        if self._resuming:
            self.progress.check_resumable(labels, content, plan.sharding)
        elif self.progress.has_other_data(labels, content):
            self._start_afresh()
        self.progress.labels_digest, self.progress.content_digest = labels, content
        seeds = agree_on_seeds(self.trainer, loader.generator, labels)
        self.progress.seeds = self.progress.seeds or seeds
        self.plan, plan.seed = plan, self.progress.seed()
        for part in self.roles.values():
            part.on_data(self)
        self._plan_epoch()

    def _plan_epoch(self) -> None:
        sampler: Any = self.roles.get("sampler")
        self.plan.begin_epoch(self.epochs_done, None if sampler is None else sampler.probabilities(self))

    def _close_epoch(self) -> None:
        if not self.progress.batches:
            return
        values = {name: value for part in self.roles.values() for name, value in part.close_epoch(self).items()}
        self.log_metrics(values)
        self.progress.close_epoch()
        self._sightings = None
        self._plan_epoch()

    def _save_sightings(self) -> None:
        if self._sightings is not None:
            self._sightings.gather(self.trainer)
            self.progress.sightings = self._sightings.state_dict()

    def _share_class_counts(self) -> None:
        if isinstance(self._module, TakesClassCounts):
            self._module.set_class_counts(self.plan.examples.class_counts, self.plan.expected_draws())

    def _given(self, argument: str) -> Any:
        values = (getattr(part, argument) for part in self.roles.values())
        return next((value for value in values if value is not None), None)
