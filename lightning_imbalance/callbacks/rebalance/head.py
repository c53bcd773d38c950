"""Rebalance's passes outside training: for the class means of the head's features, and over the validation data."""

import math
from collections.abc import Iterable, Iterator
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_imbalance.callbacks.run import Run
from lightning_imbalance.core.protocols import BatchScores
from lightning_imbalance.core.score_table import ScoreTable
from lightning_imbalance.core.seeding import derive_seed, seeded_generator
from lightning_imbalance.core.stream_plan import StreamPlan
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.functional.class_means import class_mean_head
from lightning_imbalance.functional.logits import two_columns
from lightning_imbalance.functional.offsets import objective_scores
from lightning_imbalance.functional.priors import log_prior
from lightning_imbalance.functional.ragged import starts_of
from lightning_imbalance.integration import fit_loop
from lightning_imbalance.integration.scoring import score_batches, trial

Head = dict[str, Tensor]
"""The ``weight`` and ``bias`` of a linear layer."""

_SAMPLE, _FEWEST_OF_A_CLASS, _MOST_OF_A_CLASS = 4096, 4, 256
_MOST_FEATURES = 8192  # their covariance takes 256 MB


class UnusableHeadError(Exception):
    """Says why a head has to stay as it is."""


def start_from_class_means(run: Run) -> None:
    """Give an untrained head the class means of its features, if validation rows show them to be far better."""
    # Training will normalise by the batch, not by the statistics of the pretraining data.
    norms = [layer for layer in run.module.modules() if layer.training and hasattr(layer, "track_running_stats")]
    with trial(run.trainer):
        for layer in norms:
            layer.train()
        means = class_means(run)
        run.module.eval()
        table = validation_table(run, means)
    if table is None or len(classes := table.labels.unique()) < 2:
        raise UnusableHeadError("no validation data can show that class means help")
    decisions = torch.stack([table.logits, table.logits + table.extra - _log_shares(run)]).argmax(2)
    lead = objective_scores(decisions, table.labels, table.logits.shape[1], "balanced_accuracy") - 1 / len(classes)
    if run.trainer.strategy.broadcast(bool(lead[1] <= 2 * lead[0].clamp(min=0))):  # it has been trained, then
        raise UnusableHeadError("class means would do little better on validation data")
    for name in run.adapter.heads:
        run.module.get_submodule(name).load_state_dict(means)


def class_means(run: Run) -> Head:
    """Give rank 0's head from the class means of a sample, under the prior that training teaches."""
    if isinstance(run.plan, StreamPlan):
        raise UnusableHeadError("a stream cannot be sampled by class")
    if run.plan.examples.are_sets:
        raise UnusableHeadError("class means need one class for each example")
    layers = [run.module.get_submodule(name) for name in run.adapter.heads]
    if not any(layer.weight.requires_grad for layer in layers) or not run.trainer.enable_validation:  # type: ignore[union-attr]
        untrainable = "it is not a trainable nn.Linear with a bias"
        raise UnusableHeadError(untrainable if run.trainer.enable_validation else "there is no validation data")
    if layers[0].in_features > _MOST_FEATURES:  # type: ignore[operator]
        raise UnusableHeadError(f"it has more than {_MOST_FEATURES:,} inputs")
    try:
        sample = sample_table(run, run.adapter.heads[0])
    except Exception as error:  # a user's validation_step need not accept training rows
        if isinstance(error, torch.OutOfMemoryError | UnusableHeadError):
            raise
        raise UnusableHeadError(f"training rows could not be scored: {error!r}") from error
    if not run.trainer.strategy.reduce_boolean_decision(bool(sample.extra.isfinite().all())):
        raise UnusableHeadError("its features are not finite")
    weight, bias = run.trainer.strategy.broadcast(class_mean_head(sample.extra, sample.labels, sample.logits.shape[1]))
    weight, bias = weight / run.adapter.scale, (bias + _log_shares(run)) / run.adapter.scale
    return (
        {"weight": weight.diff(dim=0), "bias": bias.diff()}
        if run.adapter.width == 1
        else {"weight": weight, "bias": bias}
    )


def validation_table(run: Run, means: Head | None) -> ScoreTable | None:
    """Score the first validation loader on all ranks. ``extra`` is what ``means`` in the head's place would add."""
    trainer, scale, batches, seen = run.trainer, run.adapter.scale, [], 0
    if not trainer.enable_validation:
        return None
    run.seed_at("tuning", run.progress.batches)
    scored = score_batches(trainer, run.adapter, fit_loop.validation_batches(trainer), None)
    try:
        for logits, labels, features, output in _with_head(run, scored, run.adapter.heads[0] if means else None):
            if labels is None or len(labels) != len(logits):
                raise LookupError
            change = None
            if means is not None:
                weight, bias = (values.to(logits.device) for values in means.values())
                change = two_columns(F.linear(features.float(), weight, bias)) - two_columns(output.float())
            rows = fit_loop.example_positions(trainer, trainer.val_dataloaders, seen, len(logits))
            batches.append(
                ScoreTable.of_batch(rows, scale * logits, labels, None if change is None else scale * change)
            )
            seen += len(logits)
    except LookupError as error:
        raise ConfigurationError(
            "Rebalance needs a label for each row of a validation batch, where a training batch has it. Make the "
            "batches alike, or pass `objective=None, class_mean_head=False, blend=0` to do without validation data."
        ) from error
    batches = [batch for own in fit_loop.gather_objects(trainer, batches) for batch in own]
    return table if batches and len((table := ScoreTable.joined(batches)).rows) else None


def sample_table(run: Run, head: str) -> ScoreTable:
    """Score the same number of examples from each class that has enough, with what ``head`` gets as ``extra``."""
    plan = run.plan
    labels, generator = plan.examples.labels, seeded_generator(plan.seed, "head")
    sizes = torch.bincount(labels)
    most = min(max(_SAMPLE // len(sizes), _FEWEST_OF_A_CLASS), _MOST_OF_A_CLASS)
    shuffled = torch.randperm(len(labels), generator=generator)
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    sample = by_class[torch.arange(len(labels)) - starts_of(sizes)[labels[by_class]] < most]
    sample = sample[torch.randperm(len(sample), generator=generator)]
    # Batches of even size, because batch normalisation cannot take a last one of a single row.
    batches = [
        plan.examples.select(part) for part in sample.tensor_split(math.ceil(len(sample) / plan.sharding.batch_size))
    ]
    scored = run.score(batches, [derive_seed(plan.seed, "head", index) for index in range(len(batches))])
    pairs = zip(batches, _with_head(run, scored, head), strict=True)
    return ScoreTable.joined(
        [
            ScoreTable.of_batch(batch.rows, logits, batch.labels if held is None else held, features)
            for batch, (logits, held, features, _) in pairs
        ]
    )


def _with_head(
    run: Run, scored: Iterable[tuple[BatchScores, Tensor | None]], watched: str | None
) -> Iterator[tuple[Tensor, Tensor | None, Tensor, Tensor]]:
    """Give each batch's logits and labels, and if a head is ``watched``, what went into that and what came out."""
    calls: list[tuple[Tensor, Tensor]] = []
    head = None if watched is None else run.module.get_submodule(watched)
    with (
        nullcontext() if head is None else head.register_forward_hook(lambda _, args, out: calls.append((args[0], out)))
    ):
        for scores, labels in scored:
            features, output = calls[-1] if calls else (scores.logits, scores.logits)
            if head is not None and features.numel() != len(scores.logits) * head.in_features:  # type: ignore[operator]
                raise UnusableHeadError("it is given several vectors for each example")
            calls.clear()
            yield two_columns(scores.logits), labels, features.flatten(1), output.flatten(1)


def _log_shares(run: Run) -> Tensor:
    shares = run.adapter.learnt_prior(run.module, run.plan.expected_draws())
    return log_prior(shares.where(shares > 0, shares[shares > 0].min() / 2))
