"""Tunes a backbone for as long as that beats leaving it frozen."""

from typing import Any, override

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_imbalance.callbacks.coordinator import run_of
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.metrics.scores import lower_is_better


class AutoTuning(EarlyStopping):
    """Stops training adapters when that does not pay, and ends the fit with the best weights, tuned or not.

    It is for this package's classifiers, with ``tuning="lora"`` and a ``frozen_share``.

    Args:
        monitor: The validation score. The command sets it to ``--monitor``.
        patience: Stop after this many validations of the adapters in a row that beat neither the best score nor
            their own earlier ones. Adapters often start below the frozen head, and pass it a few epochs later.
    """

    def __init__(self, monitor: str = "val/macro_f1", patience: int = 2) -> None:
        super().__init__(monitor, patience=patience, check_on_train_epoch_end=False)
        self.follow(monitor)
        self._best_weights: dict[str, Tensor] = {}
        self._best_scores: dict[str, float] = {}
        self._tuned_scores: list[float] = []

    def follow(self, monitor: str) -> None:
        """Judge by another score. Call it before the fit."""
        self.monitor, self.mode = monitor, "min" if lower_is_better(monitor) else "max"
        self.best_score = self.best_score.abs() * (1 if self.mode == "min" else -1)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if getattr(pl_module, "tuning", None) != "lora":
            raise ConfigurationError("AutoTuning needs a TextClassifier or an ImageClassifier with `tuning='lora'`.")

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        best_before, stage = self.best_score, "tuned" if pl_module.is_adapted else "frozen"
        if stage == "frozen" or self._is_catching_up(trainer):  # frozen epochs cost next to nothing
            self.wait_count = -1
        super().on_validation_end(trainer, pl_module)
        self.wait_count = max(self.wait_count, 0)
        if self.best_score.item() != best_before.item():
            self._best_weights = {name: value.to("cpu", copy=True) for name, value in pl_module.state_dict().items()}
            self._best_scores = {**({} if stage == "frozen" else self._best_scores), stage: self.best_score.item()}

    def _is_catching_up(self, trainer: Trainer) -> bool:
        """Note the adapters' score, and say whether it is their best so far, and not their first."""
        if trainer.state.fn != "fit" or trainer.sanity_checking or self.monitor not in trainer.callback_metrics:
            return False
        score, earlier = float(trainer.callback_metrics[self.monitor]), self._tuned_scores
        self._tuned_scores = [*earlier, score]
        return bool(earlier) and (score < min(earlier) if self.mode == "min" else score > max(earlier))

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._best_weights or ((run := run_of(trainer)) and run.progress.weights_are_final):
            return
        pl_module.load_state_dict(self._best_weights)
        scores = " and ".join(f"{score:.4f} {stage}" for stage, score in self._best_scores.items())
        kept = "the adapters are kept" if "tuned" in self._best_scores else "tuning did not beat that, and is left out"
        rank_zero_info(f"AutoTuning: {self.monitor} is {scores}: {kept}.")

    @override
    def state_dict(self) -> dict[str, Any]:
        return {
            **super().state_dict(),
            "best_weights": self._best_weights,
            "best_scores": self._best_scores,
            "tuned_scores": self._tuned_scores,
        }

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._best_weights, self._best_scores = state_dict["best_weights"], state_dict["best_scores"]
        self._tuned_scores = state_dict["tuned_scores"]
