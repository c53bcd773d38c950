"""Makes one ``fit`` behave like several: each round has its own optimiser, best checkpoint and early stopping."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_imbalance.integration.fit_loop import wrapped


def set_max_epochs(trainer: Trainer, epochs: int | None) -> None:
    """Move the Trainer's limit."""
    trainer.fit_loop.max_epochs = epochs


@contextmanager
def without_validation(trainer: Trainer) -> Iterator[None]:
    """Keep Lightning from asking for a validation loader, even for its sanity check."""
    before, trainer.limit_val_batches = trainer.limit_val_batches, 0
    try:
        yield
    finally:
        trainer.limit_val_batches = before


def monitored_score(trainer: Trainer) -> tuple[str, float] | None:
    """Find the score that picks checkpoints or stops training, with 1 if higher is better and -1 if lower is."""
    return next(((item.monitor, 1.0 if item.mode == "max" else -1.0) for item in _monitors(trainer)), None)


def reset_monitors(trainer: Trainer, checkpoints: bool = True) -> None:
    """Make EarlyStopping, and ModelCheckpoint too with ``checkpoints``, forget the scores of earlier rounds."""
    for callback in _monitors(trainer):
        worst = torch.tensor(-math.inf if callback.mode == "max" else math.inf)
        if callback in trainer.early_stopping_callbacks:
            callback.wait_count, callback.stopped_epoch, callback.best_score = 0, 0, worst
        elif checkpoints:
            callback.best_k_models, callback.kth_value, callback.best_model_score = {}, worst, None
            callback.kth_best_model_path = callback.best_model_path = ""


def forget_losses(trainer: Trainer) -> None:
    """Let the next loss beat all earlier ones. Until it does, the checkpoints of those stay."""
    for callback in _monitors(trainer):
        if callback.mode == "min" and "loss" in callback.monitor.lower():
            if callback in trainer.early_stopping_callbacks:
                callback.wait_count, callback.best_score = 0, torch.tensor(math.inf)
            else:
                worst = torch.tensor(math.inf, device=trainer.strategy.root_device)
                callback.best_k_models = dict.fromkeys(callback.best_k_models, worst)


@contextmanager
def early_stops_redirected(trainer: Trainer, on_stop: Callable[[], None]) -> Iterator[None]:
    """Call ``on_stop`` where EarlyStopping would end the fit. Other stops, such as ``max_time``, still end it."""

    def check_for_round(check: Callable[[], None]) -> None:
        stopping, trainer.should_stop = trainer.should_stop, False
        check()
        stopping, trainer.should_stop = trainer.should_stop, stopping
        if stopping:
            on_stop()

    with ExitStack() as stoppers:
        for stopper in trainer.early_stopping_callbacks:
            stoppers.enter_context(wrapped(stopper, "_run_early_stopping_check", check_for_round))
        yield


class OptimizerReset:
    """Gives a Trainer fresh optimisers and schedulers. Make it before they have stepped or been restored."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._first = [(item, copy.deepcopy(item.state_dict())) for item in self._current()]

    def __call__(self) -> None:
        """Call ``configure_optimizers`` again."""
        self._trainer.strategy.setup_optimizers(self._trainer)
        # With LightningCLI's --optimizer, it returns the same objects as before.
        self._first = [(item, state) for item, state in self._first if any(item is new for new in self._current())]
        for item, state in self._first:
            item.load_state_dict(copy.deepcopy(state))

    def _current(self) -> list[Any]:
        return [*self._trainer.optimizers, *(config.scheduler for config in self._trainer.lr_scheduler_configs)]


def _monitors(trainer: Trainer) -> list[Any]:
    callbacks = [*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks]
    return [callback for callback in callbacks if getattr(callback, "monitor", None)]
