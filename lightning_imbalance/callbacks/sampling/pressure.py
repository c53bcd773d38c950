"""The selection pressure, which says how strongly uncertain examples are preferred."""

from typing import Literal, override

from lightning_imbalance.callbacks.part import Part
from lightning_imbalance.callbacks.run import Run
from lightning_imbalance.callbacks.sampling.history import PredictionHistory
from lightning_imbalance.callbacks.sampling.warmup import AdaptiveWarmup
from lightning_imbalance.errors import ConfigurationError, check_choice
from lightning_imbalance.functional.sampling import decayed_pressure, entropy_pressure


class SelectionPressure(Part):
    """Sets the pressure s: a wholly uncertain example is drawn s times as often as a certain one.

    From the end of warm-up on, logs the next epoch's value as ``sampling/pressure``.

    Args:
        initial: The pressure at the end of warm-up (s0).
        schedule: ``"entropy"`` lowers it with the mean uncertainty H, as ``s0 ** (H / H0)`` (SABI's eq. 15). H0 is
            the first H above 0 from the end of warm-up on. ``"exponential"`` lowers it to 1 by the last epoch, as
            Recency Bias does.
    """

    role = "pressure"
    saved = ("uncertainty", "reference")

    def __init__(self, initial: float = 100.0, schedule: Literal["entropy", "exponential"] = "entropy") -> None:
        check_choice("schedule", schedule, ("entropy", "exponential"))
        if not initial >= 1:
            raise ConfigurationError(f"The selection pressure must be 1 or more, not {initial}.")
        self.initial = initial
        self.schedule = schedule
        self.reset()

    @override
    def reset(self) -> None:
        self.uncertainty = self.reference = 0.0

    @override
    def connect(self, run: Run) -> None:
        self._history = run.need(PredictionHistory, self)
        self._warmup = run.need(AdaptiveWarmup, self)

    @override
    def start(self, run: Run) -> None:
        if self.schedule == "exponential" and run.planned_epochs is None:
            raise ConfigurationError(
                "The selection pressure falls to 1 by the last epoch, which must be known. "
                "Set the Trainer's `max_epochs` or `max_steps`."
            )

    def value(self, run: Run, epoch: int) -> float:
        """Give the pressure for the epoch that comes next, counted from 0."""
        if self.schedule == "entropy":
            return entropy_pressure(self.initial, self.uncertainty, self.reference)
        assert self._warmup.length is not None and run.planned_epochs is not None
        return decayed_pressure(self.initial, epoch, self._warmup.length, run.planned_epochs - 1)

    @override
    def close_epoch(self, run: Run) -> dict[str, float]:
        if self._warmup.length is None:
            return {}
        self.uncertainty = float(self._history.uncertainty(run).mean())
        self.reference = self.reference or self.uncertainty
        return {"sampling/pressure": self.value(run, run.epochs_done + 1)}
