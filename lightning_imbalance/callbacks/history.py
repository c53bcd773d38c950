"""The prediction history."""

from typing import Literal, override

import torch
from torch import Tensor

from lightning_imbalance.bridge.labels import Labels
from lightning_imbalance.bridge.logits import LogitsExtractor
from lightning_imbalance.bridge.plan import Sharding
from lightning_imbalance.bridge.scoring import score_examples
from lightning_imbalance.bridge.seeding import derive_seed
from lightning_imbalance.bridge.sightings import Sightings
from lightning_imbalance.callbacks.coordinator import Coordinator
from lightning_imbalance.callbacks.part import Part
from lightning_imbalance.callbacks.warmup import AdaptiveWarmup
from lightning_imbalance.errors import ConfigurationError, check_choice
from lightning_imbalance.functional.history import EMPTY, history_uncertainty, merge_moments, push_predictions
from lightning_imbalance.nn.modes import evaluating

Source = Literal["train", "refresh"]


class PredictionHistory(Part):
    """Keeps each training example's latest predicted labels, and from them its uncertainty (SABI's eq. 4 to 7).

    Logs the mean as ``sampling/uncertainty``.

    Args:
        window: The predictions kept for each example (q). By default, as many as the warm-up had epochs.
        source: ``"train"`` reads predictions from the training forward pass, at no cost. ``"refresh"`` runs a second
            pass over the training set after each epoch, as the paper does. Use it with mixup, and wherever the
            training logits depend on the label.
        count_correct: Let right predictions add to the uncertainty too, as Recency Bias does.
        labels: The class id of every row of the loader's data set, if they cannot be found or are slow to read.
        logits: The name of the submodule that returns the logits, or a function ``(module, batch, outputs)`` that
            gives them after a training step.

    Attributes:
        predictions: Shaped ``(slots, examples)``, newest last, with -1 in an empty slot.
        moments: The count, mean and variance of each example's true-class probability, if a sampler needs them.
    """

    role = "history"
    saved = ("predictions", "moments", "num_classes")

    def __init__(
        self,
        window: int | None = None,
        source: Source = "train",
        count_correct: bool = False,
        labels: Labels | None = None,
        logits: str | LogitsExtractor | None = None,
    ) -> None:
        check_choice("source", source, ("train", "refresh"))
        if window is not None and window < 2:
            raise ConfigurationError(f"`window` must be 2 or more, not {window}: one prediction has no uncertainty.")
        self.window = window
        self.source = source
        self.count_correct = count_correct
        self.labels = labels
        self.logits = logits
        self.reset()

    @override
    def reset(self) -> None:
        self.predictions: Tensor | None = None
        self.moments: Tensor | None = None
        self.num_classes = 0
        self._cached: tuple[Tensor, Tensor] | None = None

    @override
    def connect(self, run: Coordinator) -> None:
        run.records_steps |= self.source == "train"
        run.scores_examples |= self.source == "refresh"

    def uncertainty(self, run: Coordinator) -> Tensor:
        """Give each example's uncertainty (U). A sentence's is the mean over its labelled words."""
        examples = run.plan.examples
        if self.predictions is None:
            return torch.zeros(len(examples), dtype=torch.float64)
        if self._cached is None or self._cached[0] is not self.predictions:
            labels = None if self.count_correct else examples.labels
            per_unit = history_uncertainty(self.predictions, self.num_classes, labels)
            self._cached = self.predictions, examples.mean_per_example(per_unit)
        return self._cached[1]

    @override
    def close_epoch(self, run: Coordinator) -> dict[str, float]:
        sightings = run.sightings if self.source == "train" else _second_pass(run)
        sightings.gather(run.trainer)
        if not sightings.num_classes:
            raise ConfigurationError(
                "No logits were seen in a whole epoch. Return them from training_step, as "
                '{"loss": loss, "logits": logits}.'
            )
        self.add(sightings, self._slots(run))
        return {"sampling/uncertainty": float(self.uncertainty(run).mean())}

    def add(self, sightings: Sightings, slots: int | None) -> None:
        """Take in an epoch's predictions, keeping ``slots`` for each example."""
        self.num_classes = sightings.num_classes
        latest = sightings.latest()
        if self.predictions is None:
            small = self.num_classes <= torch.iinfo(torch.int16).max
            self.predictions = torch.empty(0, len(latest), dtype=torch.int16 if small else torch.int32)
        self.predictions = push_predictions(self.predictions, latest, slots)
        if sightings.confidence is not None:
            seen = sightings.predicted != EMPTY
            moments = torch.zeros(3, len(latest)) if self.moments is None else self.moments
            self.moments = merge_moments(moments, sightings.units[seen], sightings.confidence[seen])

    def _slots(self, run: Coordinator) -> int | None:
        warmup = run.find(AdaptiveWarmup)
        if self.window is not None or warmup is None or warmup.length is None:
            return self.window
        return max(warmup.length, 2)


def _second_pass(run: Coordinator) -> Sightings:
    plan = run.plan
    sharding = Sharding(plan.sharding.batch_size, False, plan.sharding.rank, plan.sharding.world_size)
    order = sharding.pad(torch.arange(len(plan.examples)))
    sightings = Sightings(plan.examples, order, sharding, run.tracks_confidence)
    indices = range(sharding.num_batches(len(order)))
    batches = [sightings.expected(index) for index in indices]
    seeds = [derive_seed(plan.seed, "refresh", plan.epoch, index, sharding.rank) for index in indices]
    per_word = plan.examples.lengths is not None  # the data set also has tags that the plan may hide
    with evaluating(run.trainer.lightning_module):
        scored = score_examples(run.trainer, run.loader, batches, seeds, run.origin)
        for index, (scores, labels) in enumerate(scored):
            sightings.add(index, scores.logits, None if per_word else labels)
    return sightings
