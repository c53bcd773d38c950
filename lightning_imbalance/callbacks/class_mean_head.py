"""Starts a classifier's last layer from the class means of its features."""

import math
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import override

from lightning_imbalance.bridge.class_weights import learnt_prior
from lightning_imbalance.bridge.scoring import score_examples
from lightning_imbalance.bridge.seeding import derive_seed, seeded_generator
from lightning_imbalance.callbacks.coordinator import Coordinator
from lightning_imbalance.callbacks.part import Part
from lightning_imbalance.functional.class_means import class_mean_head
from lightning_imbalance.functional.offsets import objective_scores
from lightning_imbalance.functional.priors import log_prior
from lightning_imbalance.functional.ragged import starts_of
from lightning_imbalance.nn.modes import evaluating
from lightning_imbalance.protocols import TunesItsDecision

_SAMPLE, _FEWEST_OF_A_CLASS, _MOST_OF_A_CLASS = 4096, 4, 256


class ClassMeanHead(Part):
    """Replaces an untrained ``nn.Linear`` head with :func:`class_mean_head`, from one pass over a sample.

    This happens before the first step, or for a stranger's module after it, which is when its head is known.
    """

    role = "head"
    saved = ("is_done",)

    def __init__(self) -> None:
        self.reset()

    @override
    def reset(self) -> None:
        self.is_done = False

    @override
    def connect(self, run: Coordinator) -> None:
        run.looks_for_logits = not isinstance(run.trainer.lightning_module, TunesItsDecision)

    @override
    def on_batch_start(self, run: Coordinator, batch: Any) -> None:
        module = run.trainer.lightning_module
        if self.is_done or not (isinstance(module, TunesItsDecision) or run.has_looked_for_logits):
            return
        self.is_done = True
        found = None if run.origin is None else run.origin.head
        name = "head" if isinstance(module, TunesItsDecision) else found
        head = None if name is None else module.get_submodule(name)
        if type(head) is not nn.Linear or head.bias is None or not head.weight.requires_grad:
            rank_zero_info("Rebalance: the head stays as it is, because it is not a trainable nn.Linear with a bias.")
        else:
            rank_zero_info(f"Rebalance: the head {name!r} {_start(head, run)}.")


def _start(head: nn.Linear, run: Coordinator) -> str:
    """Set the head's weights if that is safe, and say what was done."""
    try:
        features, logits, labels = _pass_over_sample(head, run)
    except Exception as error:  # a stranger's validation_step need not accept training rows
        if isinstance(run.trainer.lightning_module, TunesItsDecision):
            raise
        return f"stays as it is, because training rows could not be scored: {error!r}"
    shares = learnt_prior(run.trainer.lightning_module, run.plan, logits.shape[1])
    prior = log_prior(shares.where(shares > 0, shares[shares > 0].min() / 2))
    fitted = _better_head(features, logits, labels) if features.isfinite().all() else None
    if (fitted := run.trainer.strategy.broadcast(fitted)) is None:
        return "stays as it is, because class means would do little better"
    weight, bias = fitted[0], fitted[1] + prior
    if head.out_features == 1:
        weight, bias = weight.diff(dim=0), bias.diff()
    with torch.no_grad():
        head.weight.copy_(weight)
        head.bias.copy_(bias)
    return f"starts from the class means of {len(labels):,} examples"


def _better_head(features: Tensor, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor] | None:
    """Fit the head, unless the present one is already half as far above chance: it has been trained, then."""
    weight, bias = class_mean_head(features, labels, logits.shape[1])
    decisions = torch.stack([logits.argmax(1), F.linear(features, weight, bias).argmax(1)])
    present, new = objective_scores(decisions, labels, len(bias), "balanced_accuracy") - 1 / len(labels.unique())
    return (weight, bias) if new > max(2 * present, 0) else None


def _pass_over_sample(head: nn.Linear, run: Coordinator) -> tuple[Tensor, Tensor, Tensor]:
    """Give the head's inputs, the logits and the labels. Every rank scores the whole sample."""
    plan, module = run.plan, run.trainer.lightning_module
    sample = _sample(plan.examples.labels, seeded_generator(plan.seed, "head"))
    # Batches of even size, because batch normalisation cannot take a last one of a single row.
    batches = [
        plan.examples.select(part) for part in sample.tensor_split(math.ceil(len(sample) / plan.sharding.batch_size))
    ]
    seeds = [derive_seed(plan.seed, "head", index) for index in range(len(batches))]
    norms = [layer for layer in module.modules() if layer.training and hasattr(layer, "track_running_stats")]
    inputs: list[Tensor] = []
    rows = []
    with evaluating(module), head.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        for layer in norms:  # training will normalise by the batch, not by the statistics of the pretraining data
            layer.train()
        scored = score_examples(run.trainer, run.loader, batches, seeds, run.origin)
        for batch, (scores, held) in zip(batches, scored, strict=True):
            labels = batch.labels if held is None else held.cpu()
            rows.append((inputs[-1].flatten(1).float().cpu(), scores.logits.float().cpu(), labels))
            inputs.clear()
    features, logits, labels = map(torch.cat, zip(*rows, strict=True))
    return features, logits, labels


def _sample(labels: Tensor, generator: torch.Generator) -> Tensor:
    """Pick the same number of examples from each class that has enough, in a random order."""
    sizes = torch.bincount(labels)
    most = min(max(_SAMPLE // len(sizes), _FEWEST_OF_A_CLASS), _MOST_OF_A_CLASS)
    shuffled = torch.randperm(len(labels), generator=generator)
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    sample = by_class[torch.arange(len(labels)) - starts_of(sizes)[labels[by_class]] < most]
    return sample[torch.randperm(len(sample), generator=generator)]
