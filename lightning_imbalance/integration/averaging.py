"""Reaches the weights that Lightning's averaging callbacks keep beside a module's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from torch import nn

from lightning_imbalance.core.statistics import saved_statistics


def averaged_module(trainer: Trainer) -> nn.Module | None:
    """Give the copy of the module that WeightAveraging validates, saves and ends with."""
    averaging = _callback_with(trainer, "_swap_models")
    return None if averaging is None or averaging._average_model is None else averaging._average_model.module


@contextmanager
def averaged_weights_in_use(trainer: Trainer) -> Iterator[None]:
    """Swap WeightAveraging's weights in, as it does for a validation."""
    averaging = _callback_with(trainer, "_swap_models")
    swap = (lambda _: None) if averaging is None else averaging._swap_models
    swap(trainer.lightning_module)
    try:
        yield
    finally:
        swap(trainer.lightning_module)


def save_averaged_weights(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Make a checkpoint hold what was validated. For a weights-only one, Lightning does not ask WeightAveraging."""
    if (average := averaged_module(trainer)) is None:
        return
    weights = checkpoint["state_dict"]
    validated = average.state_dict() if trainer.state.fn == "fit" and not trainer.state.finished else {}
    validated |= saved_statistics(trainer.lightning_module)  # the average has those that the fit began with
    weights.update({name: value for name, value in validated.items() if name in weights})


def ends_with_other_weights(trainer: Trainer) -> bool:
    """Tell whether StochasticWeightAveraging may replace the weights when training ends."""
    return _callback_with(trainer, "transfer_weights") is not None


def _callback_with(trainer: Trainer, method: str) -> Any:
    # By method and not by class, of which each of the two Lightning packages has its own.
    return next((callback for callback in trainer.callbacks if hasattr(callback, method)), None)  # type: ignore[attr-defined]
