"""Offsets for the logits, tuned for an objective at each validation."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, override

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_imbalance.bridge.class_weights import learnt_prior
from lightning_imbalance.bridge.fields import Path, usual_label_path
from lightning_imbalance.bridge.heads import ValidationLogits, offsets_added
from lightning_imbalance.bridge.sightings import find_label_field
from lightning_imbalance.callbacks.coordinator import Coordinator
from lightning_imbalance.callbacks.part import Part
from lightning_imbalance.errors import DataError, check_choice
from lightning_imbalance.functional.offsets import (
    EXPECTED_TAU,
    Objective,
    expected_offset,
    objective_scores,
    tune_offset,
)
from lightning_imbalance.functional.priors import log_prior
from lightning_imbalance.protocols import TunesItsDecision


class TunedDecision(Part):
    """Has one of our classifiers tune its own decision. For any other module, keeps the offsets and applies them.

    Attributes:
        offsets: To be added to a stranger's logits.
        head: The name of the submodule to whose output they are added.
    """

    role = "decision"
    saved = ("offsets", "head", "label_field", "is_planned")

    def __init__(self, objective: Objective) -> None:
        check_choice("objective", objective, EXPECTED_TAU)
        self.objective = objective
        self._hooks = ExitStack()
        self._validation: ValidationLogits | None = None
        self.reset()

    @override
    def reset(self) -> None:
        self.offsets: Tensor | None = None
        self.head: str | None = None
        self.label_field: Path | None = None
        self.is_planned = False

    @override
    def connect(self, run: Coordinator) -> None:
        if isinstance(module := run.trainer.lightning_module, TunesItsDecision):
            module.tune_for(self.objective)
            run.until_fit_ends.callback(module.tune_for, None)
        else:
            run.looks_for_logits = True

    @override
    def on_batch_start(self, run: Coordinator, batch: Any) -> None:
        if self.label_field is None:
            self.label_field = _label_field(run, batch)

    @override
    def on_batch_end(self, run: Coordinator) -> None:
        if self.is_planned:
            return
        is_ours = isinstance(run.trainer.lightning_module, TunesItsDecision)
        if not (is_ours or run.has_looked_for_logits):
            return
        self.is_planned = True
        how = "tuned at each validation" if run.trainer.enable_validation else "untuned, as there is no validation"
        what = f"Rebalance: the logits get offsets for {self.objective}, {how}."
        if is_ours:
            rank_zero_info(what)
        elif run.origin is None or run.origin.head is None:
            rank_zero_info(
                "Rebalance: the logits get no offsets, because no single submodule returns them. See `logits=`."
            )
        else:
            self.head = run.origin.head
            self._keep(expected_offset(*_priors(run), self.objective), run)
            rank_zero_info(
                f"{what} `validate`, `test` and `predict` add them to the output of {self.head!r}. "
                "Outside a Trainer with this callback, add its `offsets` yourself."
            )

    def begin_evaluation(self, trainer: Trainer, module: LightningModule) -> None:
        """Collect the logits of a fit's validation, or add the offsets to those of any other evaluation."""
        self.end_evaluation()
        if self.head is None or self.offsets is None or self.label_field is None or trainer.sanity_checking:
            return
        if trainer.state.fn == "fit":
            self._validation = ValidationLogits(trainer, self.label_field)
            self._hooks.enter_context(self._validation.listening_to(module.get_submodule(self.head)))
        else:
            self._hooks.enter_context(self.applied_to(module))

    def applied_to(self, module: LightningModule) -> AbstractContextManager[None]:
        """Give the context within which a stranger's logits include the offsets."""
        if self.head is None or self.offsets is None:
            return nullcontext()
        return offsets_added(module.get_submodule(self.head), self.offsets)

    def note_validation_batch(self, batch: Any, loader_index: int) -> None:
        """Keep the batch's logits and labels."""
        if self._validation is not None:
            self._validation.add(batch, loader_index)

    def tune(self, trainer: Trainer, module: LightningModule) -> None:
        """Set the offsets from the validation that has just run, and log their cross-fitted score."""
        if self._validation is None or (run := Coordinator.of(trainer)) is None:
            return
        logits, labels = self._validation.gathered()
        offset, decisions = tune_offset(logits, labels, *_priors(run), self.objective)
        self._keep(offset, run)
        score = float(objective_scores(decisions[None], labels, len(offset), self.objective))
        module.log(f"rebalance/val_{self.objective}", score, sync_dist=True, reduce_fx="max")  # equal on all ranks

    def end_evaluation(self) -> None:
        """Take the hooks off the module."""
        self._validation = None
        self._hooks.close()

    def _keep(self, offset: Tensor, run: Coordinator) -> None:
        self.offsets = offset.diff() if run.origin is not None and run.origin.width == 1 else offset


def _priors(run: Coordinator) -> tuple[Tensor, Tensor]:
    """Give what takes the logits back to the natural prior, and the log of that prior."""
    assert run.origin is not None
    width = max(run.origin.width, 2)
    natural = log_prior(torch.bincount(run.plan.examples.labels, minlength=width))
    return natural - log_prior(learnt_prior(run.trainer.lightning_module, run.plan, width)), natural


def _label_field(run: Coordinator, batch: Any) -> Path:
    drawn = run.plan.batch(run.progress.batches)
    try:
        return find_label_field(batch, drawn, optional=True) or usual_label_path(batch)
    except DataError:  # the collate function sorts or mixes the rows, which does no harm here
        return usual_label_path(batch)
