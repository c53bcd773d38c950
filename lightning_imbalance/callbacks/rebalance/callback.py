"""Our own method for classifiers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Literal, get_args, override

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only
from torch import Tensor, nn

from lightning_imbalance.callbacks.base import versioned
from lightning_imbalance.callbacks.part import Part
from lightning_imbalance.callbacks.rebalance.features import TrainingFeatures
from lightning_imbalance.callbacks.rebalance.head import Head, UnusableHeadError, check_head, start_from_class_means
from lightning_imbalance.callbacks.rebalance.migration import from_format_1
from lightning_imbalance.callbacks.rebalance.sampling import TemperedSampling
from lightning_imbalance.callbacks.rebalance.tuning import Tuner
from lightning_imbalance.callbacks.run import Run
from lightning_imbalance.core.folding import Fold
from lightning_imbalance.core.hooks import ShiftsLogits
from lightning_imbalance.core.labels import Labels
from lightning_imbalance.core.stream_plan import StreamPlan
from lightning_imbalance.errors import ConfigurationError, check_choice
from lightning_imbalance.functional.label_sets import log_odds
from lightning_imbalance.functional.offsets import EXPECTED_TAU, Objective
from lightning_imbalance.functional.priors import log_prior
from lightning_imbalance.integration import averaging, fit_loop, rounds


class Rebalance(Part):
    """Fits the head to class means, samples rare classes more often, and tunes the decision on validation data.

    The decision is folded into the head's weights for each validation, in every checkpoint, and at the end of ``fit``.
    So the weights alone decide as the Trainer did. Each change to the head is kept only if it helps on validation data.

    Args:
        objective: ``macro_f1``; ``balanced_accuracy``, which calls rare classes sooner at a cost in precision; or
            ``accuracy``. ``monitor`` takes the one that picks the checkpoints, or else ``macro_f1``. ``None`` leaves
            the decision alone.
        power: Examples are drawn in proportion to ``n_c ** -power``. 0 leaves sampling to another callback, or to none.
        class_mean_head: Whether to start an untrained head from the class means of the features.
        blend: After each epoch, try the head this share of the way to the class means. Those come from the features
            of the epoch's own steps.
        labels: The class id of every row of the loader's data set, if they cannot be found or are slow to read.
        logits: The name of the submodule that returns the logits, if it cannot be found.
        loss_weights: The loss's weight for each class, if it cannot be measured.
        loader: Of several training loaders, the key or the place of the one to rebalance.

    Attributes:
        offsets: What is still to add to the logits. The weights hold the decision, so these are zeros, except from a
            checkpoint of version 0.1 whose head has no bias.
    """

    role = "decision"
    takes_streams = True
    saved = ("has_started", "offset", "means", "tuned_at", "offsets", "offsets_layer")
    _run: Run

    def __init__(
        self,
        objective: Objective | Literal["monitor"] | None = "macro_f1",
        power: float = 0.5,
        class_mean_head: bool = True,
        blend: float = 0.5,
        labels: Labels | None = None,
        logits: str | None = None,
        loss_weights: list[float] | None = None,
        loader: str | int | None = None,
    ) -> None:
        check_choice("objective", objective, (*EXPECTED_TAU, "monitor", None))
        if not 0 <= blend <= 1:
            raise ConfigurationError(f"`blend` is a share from 0 to 1, not {blend}.")
        if not (objective or power or class_mean_head or blend):
            raise ConfigurationError("Rebalance has nothing to do with all of its parts switched off.")
        self._follows_monitor = objective == "monitor"
        self.objective: Objective | None = "macro_f1" if objective == "monitor" else objective
        self.class_mean_head, self.blend = class_mean_head, blend
        self.labels, self.logits, self.loss_weights, self.loader = labels, logits, loss_weights, loader
        self._sampling = [TemperedSampling(power)] if power else []
        self._shift, self._evaluation_hooks = ShiftsLogits(), ExitStack()
        self._features, self._keeps_features = TrainingFeatures(), False
        self._before_validation: list[Tensor] = []
        self._validates_other_weights = False
        self._score: float | None = None
        super().__init__()

    @property
    @override
    def plan_parts(self) -> Sequence[Part]:
        return [*self._sampling, self]

    @override
    def reset(self) -> None:
        self.has_started = False
        self.offset: Tensor | None = None  # for each column of the logits
        self.means: Head | None = None  # what the head is blended with
        self.tuned_at: int | None = None  # the global step of the latest validation
        self.offsets = torch.zeros(())
        self.offsets_layer: str | None = None
        self._fold = Fold()
        self._features.clear()

    @override
    def connect(self, run: Run) -> None:
        if self._follows_monitor and (monitored := rounds.monitored_score(run.trainer)):
            self.objective = next((name for name in get_args(Objective) if monitored[0].endswith(name)), "macro_f1")
        self._run, self._tuner = run, Tuner(run, self.objective, self.blend, self._features)
        self._is_shifting = self._is_hooked = self._keeps_features = False
        run.needs |= {"labels", *["decision"] * bool(self.objective), *["scoring"] * self._changes_head}
        run.until_fit_ends.enter_context(self._tuner.in_charge())
        run.until_fit_ends.enter_context(fit_loop.before_validation_batches(run.trainer, self._begin_validation))
        run.until_fit_ends.enter_context(fit_loop.checkpoints_made_by(run.trainer, self._checkpoint))

    @override
    def start(self, run: Run) -> None:
        if run.plan.available.are_tags:
            raise ConfigurationError("Rebalance is for classifiers. For tagging, use SABI or WeightedSampling.")
        self._unfold()
        self.offsets, self.offsets_layer = torch.zeros(run.adapter.width or ()), None
        self._is_shifting = self._tuner.teaches
        if (self._is_shifting or self._stream_power) and not self._is_hooked:
            self._is_hooked = True
            run.until_fit_ends.enter_context(
                self._shift.attached_to(run.module.get_submodule(str(run.adapter.last_layer)))
            )
            if self._is_shifting:
                rank_zero_info("Rebalance: no bias moves the logits, so training teaches them the decision.")
        if self.blend and not self._keeps_features:
            with suppress(UnusableHeadError):
                check_head(run)
                head = run.module.get_submodule(run.adapter.heads[0])
                run.until_fit_ends.enter_context(self._features.hook.attached_to(head))
                self._keeps_features = True
        if self.class_mean_head and not self.has_started:
            try:
                start_from_class_means(run)
                rank_zero_info("Rebalance: the head starts from the class means.")
            except UnusableHeadError as cause:
                rank_zero_info(f"Rebalance: the head starts as it is, because {cause}.")
        self.has_started = True
        self._expect()

    @override
    def close_epoch(self, run: Run) -> dict[str, float]:
        self._expect()
        self._features.clear()
        if averaging.averaged_module(run.trainer) is None:  # whatever saves the module now gets the decision
            self._fold_into(run.module)
        return {}

    # Training runs on the weights as it left them

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._unfold()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._unfold()
        self._features.hook.inputs = [] if self._keeps_features else None
        if self._is_shifting and self.offset is not None:
            self._shift.shift = -self.offset.to(pl_module.device, non_blocking=True)
        if self._stream_power:
            self._shift.shift = self._prior_shift() + (0 if self._shift.shift is None else self._shift.shift)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._shift.shift = None
        self._features.after_step(self._run, batch_idx)

    # All else gets the decision

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self.on_test_start(trainer, pl_module)
        elif not trainer.sanity_checking:
            self._unfold()
            self._before_validation = self._head_weights()

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._score is not None:
            pl_module.log(f"rebalance/val_{self.objective}", self._score, sync_dist=True, reduce_fx="max")  # all agree
        if self._validates_other_weights:  # before they are swapped back into their average
            self._unfold()
        self._score, self._validates_other_weights = None, False

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_last = trainer.global_step == trainer.max_steps or trainer.current_epoch + 1 == trainer.max_epochs
        if is_last and self.tuned_at != trainer.global_step and not self._is_shifting:  # it ends without a validation
            self._unfold()
            if not self._run.progress.weights_are_final:
                with averaging.averaged_weights_in_use(trainer):
                    self._tune()
                self.close_epoch(self._run)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fold_into(self._evaluated_module)
        if self._changes_head and not self._run.progress.weights_are_final:
            rank_zero_info(f"Rebalance: {self._tuner.outcome(self.offset, self.means, self.tuned_at is not None)}")

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if averaging.ends_with_other_weights(trainer) and not self._fold.is_in(pl_module):
            self.means = None
            self._fold_into(pl_module)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._shift.shift = None
        self._evaluation_hooks.close()
        if trainer.state.fn == "fit" and hasattr(self, "_run"):
            with suppress(RuntimeError):  # the device may be what failed
                self._fold_into(self._evaluated_module)

    @override
    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.offsets_layer is not None:
            (hook := ShiftsLogits()).shift = self.offsets
            self._evaluation_hooks.enter_context(hook.attached_to(pl_module.get_submodule(self.offsets_layer)))

    @override
    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluation_hooks.close()

    on_predict_start = on_test_start
    on_predict_end = on_validation_end = on_test_end

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        callbacks = checkpoint.get("callbacks", {})
        if callbacks.get(self.state_key, {}).get("format") == 1:
            callbacks[self.state_key] = versioned(**from_format_1(callbacks[self.state_key], pl_module, callbacks))

    @override
    def state_dict(self) -> dict[str, Any]:
        features = self._features.of_all_ranks(self._run) if self._keeps_features else None
        return {**super().state_dict(), "fold": dict(vars(self._fold)), "features": features}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._fold = Fold(**vars(self).pop("fold"))
        features = vars(self).pop("features", None)
        self._features.restore(features if rank_zero_only.rank == 0 else None)  # type: ignore[attr-defined]

    @property
    def _changes_head(self) -> bool:
        return bool(self.objective or self.class_mean_head or self.blend)

    @property
    def _evaluated_module(self) -> nn.Module:
        average = None if self._validates_other_weights else averaging.averaged_module(self._run.trainer)
        return self._run.module if average is None else average

    @property
    def _stream_power(self) -> float:
        return self._run.plan.power if isinstance(self._run.plan, StreamPlan) else 0.0

    def _prior_shift(self) -> Tensor:
        """Give what the loss adds to the logits, so that they need not learn that part of the stream's prior."""
        adapter, counts = self._run.adapter, self._run.plan.latest  # type: ignore[attr-defined]
        shift = self._stream_power / adapter.scale * (log_odds(counts) if adapter.multi_label else log_prior(counts))
        return shift.diff() if adapter.width == 1 else shift

    def _head_weights(self) -> list[Tensor]:
        adapter = self._run.adapter
        names = [*adapter.biases[:1], *(f"{name}.weight" for name in adapter.heads[:1])]
        return [self._run.module.get_parameter(name).detach().clone() for name in names]

    def _expect(self) -> None:
        if self.tuned_at is None and self.objective:
            self.offset = self._tuner.expected_offset()

    def _begin_validation(self) -> None:
        """Runs after every hook that may swap in averaged weights."""
        trainer = self._run.trainer
        if not trainer.sanity_checking and self in trainer.callbacks:  # type: ignore[attr-defined]  # a tuner removes them
            unchanged = all(
                torch.equal(*pair) for pair in zip(self._before_validation, self._head_weights(), strict=True)
            )
            self._validates_other_weights = averaging.averaged_module(trainer) is not None or not unchanged
            self._score = self._tune()
            self._fold_into(self._run.module)

    def _tune(self) -> float | None:
        averages = self._validates_other_weights or averaging.averaged_module(self._run.trainer) is not None
        if not (self.objective or self.blend) or (tuned := self._tuner.tune(self.offset, averages)) is None:
            return None
        self.offset, self.means, score = tuned
        self.tuned_at = self._run.trainer.global_step
        return score if self.objective else None

    def _fold_into(self, module: nn.Module) -> None:
        if self._fold.is_in(module):
            return
        self._unfold()
        if not self._run.progress.weights_are_final:
            is_current = self.tuned_at == self._run.trainer.global_step  # or the features have moved on
            self._fold = Fold.into(module, self._tuner.changes(self.offset, self.means if is_current else None))

    def _unfold(self) -> None:
        if self._fold.folded and not self._run.progress.weights_are_final:
            for module in filter(None, (self._run.module, averaging.averaged_module(self._run.trainer))):
                self._fold.undo(module)
        if self._fold.folded:
            self._fold = Fold()

    def _checkpoint(self, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        with ExitStack() as afterwards:
            if not self._fold.is_in(module := self._evaluated_module):
                afterwards.callback(self._unfold)
                self._fold_into(module)
            checkpoint = make()
            averaging.save_averaged_weights(self._run.trainer, checkpoint)
            weights = checkpoint.get("state_dict", {})
            weights.update({name: weights[name].detach().clone() for name in self._fold.folded if name in weights})
            return checkpoint
