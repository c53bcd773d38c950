"""One fit, as this package's callbacks see it."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_imbalance.callbacks.progress import Progress
from lightning_imbalance.core.adapter import ModelAdapter
from lightning_imbalance.core.plan import SamplingPlan
from lightning_imbalance.core.protocols import BatchScores, TakesClassCounts
from lightning_imbalance.core.seeding import derive_seed, seed_globals
from lightning_imbalance.core.statistics import prior_aware_layers
from lightning_imbalance.core.targets import Targets
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.integration import fit_loop
from lightning_imbalance.integration.planned_loading import PlannedLoading
from lightning_imbalance.integration.predictions import EpochPredictions
from lightning_imbalance.integration.scoring import score_batches

# The order in which an epoch is closed, and each job in words.
ROLES = {
    "history": "keep the prediction history",
    "warmup": "decide when warm-up ends",
    "pressure": "set the selection pressure",
    "sampler": "set the sampling weights",
    "head": "start the head",
    "decision": "tune the decision",
    "rows": "choose the labelled rows",
}


class Run:
    """The plan, the view of the module and the progress that a Trainer's parts share.

    Attributes:
        parts: The callback that has each of ``ROLES``, in that order.
        needs: What the parts ask for: ``labels`` as the loss receives them, the ``predictions`` of the training steps,
            their ``confidence``, ``scoring`` outside a training step, or a ``decision`` that the weights can hold.
        round_epochs: Set by an active-learning loop, in place of the Trainer's limit.
        has_started: Whether the parts have been started, for this fit or this round.
        validated_names: The metrics that the latest validation logged, be it the sanity check.
        until_fit_ends: Undoes whatever is put on it when the fit ends, however it ends.
    """

    plan: SamplingPlan
    loading: PlannedLoading

    def __init__(self, trainer: Trainer, progress: Progress) -> None:
        self.trainer, self.module, self.progress = trainer, trainer.lightning_module, progress
        self.parts = _parts_by_role(trainer)
        self.adapter = ModelAdapter()
        self.needs: set[str] = set()
        self.round_epochs: int | None = None
        self.has_started = False
        self.validated_names: list[str] | None = None
        self.until_fit_ends = ExitStack()
        self.recorded: EpochPredictions | None = None

    def find[P](self, kind: type[P]) -> P | None:
        """Find the part of this kind."""
        return next((part for part in self.parts.values() if isinstance(part, kind)), None)

    def need[P](self, kind: type[P], user: object) -> P:
        """Find the part of this kind, without which ``user`` cannot work."""
        if (part := self.find(kind)) is None:
            raise ConfigurationError(
                f"{type(user).__name__} needs a {kind.__name__} callback. Add one, or use a whole method such as SABI."
            )
        return part

    def given(self, argument: str) -> Any:
        """Give what the user passed for this argument to any of the parts."""
        values = (getattr(part, argument, None) for part in self.parts.values())
        return next((value for value in values if value is not None), None)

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
    def predictions(self) -> EpochPredictions:
        """Those of the open epoch."""
        if self.recorded is None:
            plan = self.plan
            self.recorded = EpochPredictions(plan.examples, plan.order, plan.layout, "confidence" in self.needs)
            if self.progress.predictions is not None:
                self.recorded.load_state_dict(self.progress.predictions)
        return self.recorded

    @property
    def class_names(self) -> list[str]:
        """The names of the classes that sampling balances: the module's if it has them, or the data set's."""
        examples, own = self.plan.examples, getattr(self.module, "class_names", None)
        fits = isinstance(own, list) and not examples.are_tags and len(own) >= len(examples.class_names)
        return own if fits else examples.class_names  # type: ignore[return-value]

    def plan_epoch(self) -> None:
        """Have the sampler set the next draw."""
        sampler = self.parts.get("sampler")
        self.plan.begin_epoch(self.epochs_done, None if sampler is None else sampler.probabilities(self))

    def share_class_counts(self) -> None:
        """Tell the module, and our layers within it, what this epoch draws from."""
        for taker in (*prior_aware_layers(self.module), *[self.module] * isinstance(self.module, TakesClassCounts)):
            taker.set_class_counts(*self.plan.priors())  # type: ignore[operator]

    def begin_round(self, examples: Targets) -> None:
        """Train on other examples from now on, with the other parts starting afresh."""
        self.plan.examples, self.has_started, progress = examples, False, self.progress
        progress.round_start, progress.weighted_batches, progress.weights_are_final = progress.epoch, 0, False
        self.enter_round(progress.round + 1)
        for role, part in self.parts.items():
            if role != "rows":
                part.reset()
        self.plan_epoch()

    def enter_round(self, number: int) -> None:
        """Seed the plan as that of this round."""
        self.progress.round = number
        self.plan.seed = self.progress.seed()

    def score(self, batches: list[Targets], seeds: list[int]) -> Iterator[tuple[BatchScores, Tensor | None]]:
        """Score batches of training examples, within a ``trial``. The labels that each batch held come second."""
        loaded = self.loading.planned.load([batch.rows for batch in batches], seeds, self.trainer.val_dataloaders)
        return score_batches(self.trainer, self.adapter, loaded, len(batches), self.plan.available.are_tags)

    def seed_at(self, *position: int | str) -> None:
        """Seed the global generators from the position in the run. They are put back when the fit ends."""
        seed = derive_seed(self.progress.seed(self.trainer.global_rank), self.epochs_done, *position)
        seed_globals(seed, self.trainer.strategy.root_device)

    def log_metrics(self, values: dict[str, float]) -> None:
        """Send values to every logger."""
        for logger in self.trainer.loggers:
            logger.log_metrics({"epoch": self.trainer.current_epoch, **values}, step=self.trainer.global_step)


def methods_of(trainer: Trainer) -> list[Any]:
    """List the parts and whole methods that the user has added."""
    return [callback for callback in trainer.callbacks if getattr(callback, "plan_parts", None)]  # type: ignore[attr-defined]


def _parts_by_role(trainer: Trainer) -> dict[str, Any]:
    parts = {}
    for role in reversed(ROLES):  # two whole methods clash in every role, and the last says most
        owners = [(owner, part) for owner in methods_of(trainer) for part in owner.plan_parts if part.role == role]
        if len(owners) > 1:
            names = " and ".join(type(owner).__name__ for owner, _ in owners)
            raise ConfigurationError(f"{names} both {ROLES[role]}. Keep one of them.")
        if owners:
            parts[role] = owners[0][1]
    return dict(reversed(parts.items()))
