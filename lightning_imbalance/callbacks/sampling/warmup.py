"""The warm-up, during which epochs are plainly shuffled."""

import math
from typing import override

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_imbalance.callbacks.part import Part
from lightning_imbalance.callbacks.run import Run
from lightning_imbalance.errors import ConfigurationError, some_of
from lightning_imbalance.functional.sampling import loss_has_settled
from lightning_imbalance.integration.fit_loop import epochs_within_max_steps

LOSS_NAMES = [
    name
    for stage in ("val", "valid", "validation", "eval", "dev")
    for name in (f"{stage}_loss", f"{stage}/loss", f"loss/{stage}", f"loss_{stage}", f"{stage}.loss", f"{stage} loss")
]


class AdaptiveWarmup(Part):
    """Ends the warm-up when the validation loss changes less than it did the time before (SABI's eq. 10).

    That takes three validated epochs at the least. Logs ``sampling/warmup`` (1 for a warm-up epoch) and, once,
    ``sampling/warmup_epochs``.

    Args:
        epochs: A fixed length, in place of the rule. It needs no validation.
        max_epochs: A cap on the length.
        max_fraction: A cap as a share of the run's epochs, so that a short run still leaves warm-up. It never cuts
            the warm-up below two epochs.
        monitor: The name of the validation loss. By default ``val_loss``, ``val/loss`` or another usual name.

    Attributes:
        length: The epochs that the warm-up took, or ``None`` while it lasts.
    """

    role = "warmup"
    saved = ("length", "losses")

    def __init__(
        self,
        epochs: int | None = None,
        max_epochs: int | None = None,
        max_fraction: float | None = None,
        monitor: str | None = None,
    ) -> None:
        if any(value is not None and value < 1 for value in (epochs, max_epochs)):
            raise ConfigurationError("The warm-up must last one epoch or more.")
        if max_fraction is not None and not 0 < max_fraction <= 1:
            raise ConfigurationError(f"The warm-up's share of the run must be in (0, 1], not {max_fraction}.")
        self.epochs = epochs
        self.max_epochs = max_epochs
        self.max_fraction = max_fraction
        self.monitor = monitor
        self.reset()

    @override
    def reset(self) -> None:
        self.length: int | None = None
        self.losses: list[float] = []

    @override
    def start(self, run: Run) -> None:
        trainer = run.trainer
        if self.epochs is None and not trainer.enable_validation:
            raise ConfigurationError(
                "The adaptive warm-up follows the validation loss, but this fit does not validate. Give a validation "
                "loader and a validation_step that logs 'val_loss', or fix the warm-up's length: `warmup_epochs=3`."
            )
        if self.epochs is None and run.validated_names is not None:  # those of the sanity check
            self._loss_name(run.validated_names)
        limits = run.planned_epochs, epochs_within_max_steps(trainer, run.plan.num_batches)
        available = min((limit for limit in limits if limit is not None), default=math.inf)
        shortest = min(self._cap(run), self.epochs or 3 * (trainer.check_val_every_n_epoch or 1))
        if self.length is None and available <= shortest and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            rank_zero_warn(
                f"The warm-up takes at least {shortest} epochs and this run has {available}, so every epoch will be "
                "plainly shuffled. Train for longer, or shorten the warm-up with `warmup_epochs=`."
            )

    @override
    def close_epoch(self, run: Run) -> dict[str, float]:
        if self.length is not None:
            return {"sampling/warmup": 0}
        if self.epochs is None and ((validated := run.progress.validated) or run.validated_names == []):
            loss = torch.tensor(validated[self._loss_name(list(validated))], device=run.trainer.strategy.root_device)
            self.losses = [*self.losses, float(run.trainer.strategy.reduce(loss, reduce_op="mean"))]
        epochs = run.epochs_done + 1
        if epochs < self._cap(run) and not loss_has_settled(self.losses):
            return {"sampling/warmup": 1}
        self.length = epochs
        rank_zero_info(f"Warm-up ended after {epochs} epochs.")
        return {"sampling/warmup": 1, "sampling/warmup_epochs": epochs}

    def _cap(self, run: Run) -> float:
        caps = [self.epochs or math.inf, self.max_epochs or math.inf]
        if self.max_fraction is not None and run.planned_epochs is not None:
            caps.append(max(round(self.max_fraction * run.planned_epochs), 2))
        return min(caps)

    def _loss_name(self, logged: list[str]) -> str:
        if self.monitor in logged:
            return self.monitor
        plain = {name.lower().removesuffix("/dataloader_idx_0").removesuffix("_epoch"): name for name in logged}
        if self.monitor is None and (usual := next((name for name in LOSS_NAMES if name in plain), None)):
            return plain[usual]
        raise ConfigurationError(
            f"The adaptive warm-up needs the validation loss, logged as {self.monitor or 'val_loss'!r}. "
            f"The logged metrics are: {some_of(logged, 30) or 'none'}. Log it in validation_step, or name it with "
            "`monitor=`."
        )
