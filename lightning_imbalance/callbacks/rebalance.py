"""Our recommended method for classifiers."""

from typing import Any, override

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_imbalance.bridge.class_weights import weighted_loss
from lightning_imbalance.bridge.labels import Labels
from lightning_imbalance.callbacks.class_mean_head import ClassMeanHead, HeadBlend
from lightning_imbalance.callbacks.coordinator import Coordinator
from lightning_imbalance.callbacks.part import Method
from lightning_imbalance.callbacks.tuned_decision import TunedDecision
from lightning_imbalance.callbacks.weighted_sampling import WeightedSampling
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.functional.offsets import Objective


class Rebalance(Method):
    """Fits the head to class means, samples rare classes more often, and tunes the decision on validation data.

    It says which parts it can apply. This package's classifiers save the decision with their weights. For any
    other module it is in this callback's state: ``validate``, ``test`` and ``predict`` apply it, and :attr:`offsets`
    has it for use elsewhere.

    Args:
        objective: ``macro_f1`` or ``balanced_accuracy``, which calls rare classes sooner at a cost in precision.
            ``None`` leaves the decision alone.
        power: Examples are drawn in proportion to ``n_c ** -power``. 0 leaves sampling to another callback, or to none.
        class_mean_head: Whether to start an untrained head from the class means of the features.
        blend: After each epoch, move the head this share of the way to the class means, for validation and
            checkpoints. That takes a pass over a sample, which 0 saves.
        labels: The class id of every row of the loader's data set, if they cannot be found or are slow to read.
        logits: The name of the submodule that returns the logits, if it cannot be found.
    """

    def __init__(
        self,
        objective: Objective | None = "macro_f1",
        power: float = 0.5,
        class_mean_head: bool = True,
        blend: float = 0.5,
        labels: Labels | None = None,
        logits: str | None = None,
    ) -> None:
        self.objective = objective
        self._decision = TunedDecision(objective or "macro_f1")
        parts = [
            _TemperedSampling(power) if power else None,
            ClassMeanHead() if class_mean_head else None,
            HeadBlend(blend) if blend else None,
            self._decision if objective else None,
        ]
        super().__init__(*filter(None, parts))
        if not self.parts:
            raise ConfigurationError("Rebalance has nothing to do with all of its parts switched off.")
        for part in self.parts:
            part.labels, part.logits = labels, logits

    @property
    def offsets(self) -> Tensor | None:
        """What to add to your own module's logits, one for each column. ``None`` if there is nothing to add."""
        return self._decision.offsets

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = Coordinator.of(trainer)
        if run is not None and run.plan.available.lengths is not None:
            raise ConfigurationError("Rebalance is for classifiers. For tagging, use SABI or WeightedSampling.")

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._decision.begin_evaluation(trainer, pl_module)

    @override
    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._decision.note_validation_batch(batch, dataloader_idx)

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._decision.tune(trainer, pl_module)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._decision.end_evaluation()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._decision.end_evaluation()

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end


class _TemperedSampling(WeightedSampling):
    """Stands aside for a loss with class weights, where :class:`WeightedSampling` refuses."""

    @override
    def on_start(self, run: Coordinator) -> None:
        if (loss := weighted_loss(run.trainer.lightning_module)) is None:
            rank_zero_info(f"Rebalance: examples are drawn in proportion to their class's size ** -{self.power}.")
        else:
            rank_zero_info(f"Rebalance: sampling stays plain, because the loss {loss!r} has class weights.")

    @override
    def probabilities(self, run: Coordinator) -> Tensor | None:
        return super().probabilities(run) if weighted_loss(run.trainer.lightning_module) is None else None
