"""The prediction history."""

from typing import Literal, override

import torch
from torch import Tensor

from lightning_imbalance.callbacks.part import Part
from lightning_imbalance.callbacks.run import Run
from lightning_imbalance.callbacks.sampling.warmup import AdaptiveWarmup
from lightning_imbalance.core.labels import Labels
from lightning_imbalance.core.logits import LogitsExtractor
from lightning_imbalance.core.plan import Sharding
from lightning_imbalance.core.seeding import derive_seed
from lightning_imbalance.errors import ConfigurationError, check_choice
from lightning_imbalance.functional.history import history_uncertainty, merge_moments, push_predictions
from lightning_imbalance.functional.label_sets import set_uncertainty
from lightning_imbalance.integration.predictions import EpochPredictions
from lightning_imbalance.integration.scoring import trial

Source = Literal["train", "refresh"]
_MOST_BYTES_OF_SETS = 1_100_000_000  # eight slots for a million rows by 1,000 labels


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
        loader: Of several training loaders, the key or the place of the one to rebalance.

    Attributes:
        predictions: Shaped ``(slots, examples)``, newest last, with -1 in an empty slot. Multi-label ones are packed
            along a third axis, and keep no more slots than fit in 1.1 GB.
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
        loader: str | int | None = None,
    ) -> None:
        check_choice("source", source, ("train", "refresh"))
        if window is not None and window < 2:
            raise ConfigurationError(f"`window` must be 2 or more, not {window}: one prediction has no uncertainty.")
        self.window = window
        self.source = source
        self.count_correct = count_correct
        self.labels, self.loader = labels, loader
        self.logits = logits
        self.reset()

    @override
    def reset(self) -> None:
        self.predictions: Tensor | None = None
        self.moments: Tensor | None = None
        self.num_classes = 0
        self._cached: tuple[Tensor, Tensor] | None = None

    @override
    def connect(self, run: Run) -> None:
        run.needs |= {"labels", "predictions" if self.source == "train" else "scoring"}

    def uncertainty(self, run: Run) -> Tensor:
        """Give each example's uncertainty (U). A sentence's is the mean over its labelled words."""
        examples = run.plan.examples
        if self.predictions is None:
            return torch.zeros(len(examples), dtype=torch.float64)
        if self._cached is None or self._cached[0] is not self.predictions:
            labels = None if self.count_correct else examples.labels
            per_unit = (
                set_uncertainty(self.predictions, examples.labels, self.count_correct)
                if examples.are_sets
                else history_uncertainty(self.predictions, self.num_classes, labels)
            )
            self._cached = self.predictions, examples.mean_per_example(per_unit)
        return self._cached[1]

    @override
    def close_epoch(self, run: Run) -> dict[str, float]:
        recorded = run.predictions if self.source == "train" else _second_pass(run)
        recorded.gather(run.trainer)
        if not recorded.num_classes:
            raise ConfigurationError(
                "No logits were seen in a whole epoch. Return them from training_step, as "
                '{"loss": loss, "logits": logits}.'
            )
        self.add(recorded, self._slots(run))
        return {"sampling/uncertainty": float(self.uncertainty(run).mean())}

    def add(self, recorded: EpochPredictions, slots: int | None) -> None:
        """Take in an epoch's predictions, keeping ``slots`` for each example."""
        self.num_classes = recorded.num_classes
        latest = recorded.latest()
        if self.predictions is None:
            small = recorded.examples.are_sets or self.num_classes <= torch.iinfo(torch.int16).max
            self.predictions = torch.empty(0, *latest.shape, dtype=torch.int16 if small else torch.int32)
        if recorded.examples.are_sets:
            slots = min(slots or len(self.predictions) + 1, max(_MOST_BYTES_OF_SETS // latest.nbytes, 2))
        self.predictions = push_predictions(self.predictions, latest, slots)
        if recorded.confidence is not None:
            seen = recorded.seen
            moments = torch.zeros(3, len(latest)) if self.moments is None else self.moments
            self.moments = merge_moments(moments, recorded.units[seen], recorded.confidence[seen])

    def _slots(self, run: Run) -> int | None:
        warmup = run.find(AdaptiveWarmup)
        if self.window is not None or warmup is None or warmup.length is None:
            return self.window
        return max(warmup.length, 2)


def _second_pass(run: Run) -> EpochPredictions:
    plan = run.plan
    sharding = Sharding(plan.sharding.batch_size, False, plan.sharding.rank, plan.sharding.world_size)
    order = sharding.pad(torch.arange(len(plan.examples)))
    recorded = EpochPredictions(plan.examples, order, sharding, "confidence" in run.needs)
    indices = range(sharding.num_batches(len(order)))
    batches = [recorded.expected(index) for index in indices]
    seeds = [derive_seed(plan.seed, "refresh", plan.epoch, index, sharding.rank) for index in indices]
    with trial(run.trainer):
        for index, (scores, labels) in enumerate(run.score(batches, seeds)):
            # The data set also has tags that the plan may hide.
            recorded.add(index, scores.logits, None if plan.examples.are_tags else labels)
    return recorded
