"""Rebalance's passes outside training: for the class means of the head's features, and over the validation data."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_imbalance.callbacks.run import Run
from lightning_imbalance.core.protocols import BatchScores
from lightning_imbalance.core.score_table import ScoreTable
from lightning_imbalance.core.seeding import derive_seed, seeded_generator
from lightning_imbalance.core.stream_plan import StreamPlan
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.functional.class_means import class_mean_head
from lightning_imbalance.functional.logits import two_columns
from lightning_imbalance.functional.offsets import best_classes, objective_scores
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
    before = table.logits.argmax(1)
    move_towards(run, table, means, 1.0)
    decisions = torch.stack([before, best_classes(table.logits, -_log_shares(run)[None])[0]])
    lead = objective_scores(decisions, table.labels, table.logits.shape[1], "balanced_accuracy") - 1 / len(classes)
    if run.trainer.strategy.broadcast(bool(lead[1] <= 2 * lead[0].clamp(min=0))):  # it has been trained, then
        raise UnusableHeadError("class means would do little better on validation data")
    for name in run.adapter.heads:
        run.module.get_submodule(name).load_state_dict(means)


def check_head(run: Run) -> None:
    """Say why the head cannot come from class means, if it cannot."""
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


def class_means(run: Run, seen: tuple[Tensor, Tensor] | None = None) -> Head:
    """Give rank 0's head from class means, under the prior that training teaches.

    ``seen`` has features and their labels. Without it, a sample is scored.
    """
    check_head(run)
    try:
        sample = None if seen else sample_table(run, run.adapter.heads[0])
    except Exception as error:  # a user's validation_step need not accept training rows
        if isinstance(error, torch.OutOfMemoryError | UnusableHeadError):
            raise
        raise UnusableHeadError(f"training rows could not be scored: {error!r}") from error
    features, labels = (sample.extra, sample.labels) if sample else seen  # type: ignore[misc]
    if not run.trainer.strategy.reduce_boolean_decision(bool(features.isfinite().all())):
        raise UnusableHeadError("its features are not finite")
    weight, bias = run.trainer.strategy.broadcast(class_mean_head(features, labels, max(run.adapter.width, 2)))
    weight, bias = weight / run.adapter.scale, (bias + _log_shares(run)) / run.adapter.scale
    return (
        {"weight": weight.diff(dim=0), "bias": bias.diff()}
        if run.adapter.width == 1
        else {"weight": weight, "bias": bias}
    )


def move_towards(run: Run, table: ScoreTable, means: Head, share: float) -> None:
    """Change the logits of a :func:`validation_table` to those of a head this share of the way to ``means``."""
    change = _change_by(run, means) if table.extra.shape[1] < table.logits.shape[1] else nn.Identity()
    for logits, extra in zip(table.logits.split(1024), table.extra.split(1024), strict=True):
        logits += share * change(extra)


def validation_table(run: Run, means: Head | None) -> ScoreTable | None:
    """Score the first validation loader on all ranks.

    With ``means``, ``extra`` is what they would add to the logits in the head's place; or the features, if those are
    fewer.
    """
    trainer = run.trainer
    if not trainer.enable_validation:
        return None
    run.seed_at("tuning", run.progress.batches)
    change = means and _change_by(run, means)

    def batches() -> Iterator[ScoreTable]:
        scored, seen = score_batches(trainer, run.adapter, fit_loop.validation_batches(trainer), None), 0
        for logits, labels, features in _with_head(run, scored, run.adapter.heads[0] if means else None):
            if labels is None or len(labels) != len(logits):
                raise LookupError
            extra = None if not change else features if features.shape[1] < logits.shape[1] else change(features)
            rows = fit_loop.example_positions(trainer, trainer.val_dataloaders, seen, len(logits))
            yield ScoreTable.of_batch(
                rows, logits if run.adapter.scale == 1 else run.adapter.scale * logits, labels, extra
            )
            seen += len(logits)

    try:
        own = ScoreTable.collected(batches(), fit_loop.validation_length(trainer))
    except LookupError as error:
        raise ConfigurationError(
            "Rebalance needs a label for each row of a validation batch, where a training batch has it. Make the "
            "batches alike, or pass `objective=None, class_mean_head=False, blend=0` to do without validation data."
        ) from error
    return _of_all_ranks(run, own)


def sample_size(num_classes: int) -> int:
    """Give the most examples of a class that its mean is taken from."""
    return min(max(_SAMPLE // num_classes, _FEWEST_OF_A_CLASS), _MOST_OF_A_CLASS)


def sample_table(run: Run, head: str) -> ScoreTable:
    """Score the same number of examples from each class that has enough, with what ``head`` gets as ``extra``."""
    plan = run.plan
    labels, generator = plan.examples.labels, seeded_generator(plan.seed, "head")
    sizes = torch.bincount(labels)
    most = sample_size(len(sizes))
    shuffled = torch.randperm(len(labels), generator=generator)
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    sample = by_class[torch.arange(len(labels)) - starts_of(sizes)[labels[by_class]] < most]
    sample = sample[torch.randperm(len(sample), generator=generator)]
    # Batches of even size, because batch normalisation cannot take a last one of a single row.
    batches = [
        plan.examples.select(part) for part in sample.tensor_split(math.ceil(len(sample) / plan.sharding.batch_size))
    ]
    own = range(run.trainer.global_rank, len(batches), run.trainer.world_size)
    scored = run.score([batches[index] for index in own], [derive_seed(plan.seed, "head", index) for index in own])
    tables = (
        ScoreTable.of_batch(batches[index].rows, logits, batches[index].labels if held is None else held, features)
        for index, (logits, held, features) in zip(own, _with_head(run, scored, head), strict=True)
    )
    failure: Exception | None = None
    try:
        table = ScoreTable.collected(tables, len(own))
    except Exception as error:  # the other ranks must hear of it, or they would wait for this one
        failure = error
    if not run.trainer.strategy.reduce_boolean_decision(failure is None):
        raise failure or UnusableHeadError("another rank could not score training rows")
    if (whole := _of_all_ranks(run, table)) is None:
        raise UnusableHeadError("no training row could be scored")
    return whole


def _of_all_ranks(run: Run, own: ScoreTable | None) -> ScoreTable | None:
    tables = [table for table in fit_loop.gather_objects(run.trainer, own) if table is not None]
    return table if tables and len((table := ScoreTable.joined(tables)).rows) else None


def _change_by(run: Run, means: Head) -> Callable[[Tensor], Tensor]:
    """Give what takes features to the change in their logits, if ``means`` took the head's place."""
    head = run.module.get_submodule(run.adapter.heads[0]).state_dict()
    weight, bias = (run.adapter.scale * (own.to(head[name].device) - head[name].float()) for name, own in means.items())
    return lambda features: two_columns(
        F.linear(features.float(), weight.to(features.device), bias.to(features.device))
    )


def _with_head(
    run: Run, scored: Iterable[tuple[BatchScores, Tensor | None]], watched: str | None
) -> Iterator[tuple[Tensor, Tensor | None, Tensor]]:
    """Give each batch's logits and labels, and if a head is ``watched``, what went into that."""
    calls: list[Tensor] = []
    head = None if watched is None else run.module.get_submodule(watched)
    with nullcontext() if head is None else head.register_forward_pre_hook(lambda _, args: calls.append(args[0])):
        for scores, labels in scored:
            features = calls[-1] if calls else scores.logits
            if head is not None and features.numel() != len(scores.logits) * head.in_features:  # type: ignore[operator]
                raise UnusableHeadError("it is given several vectors for each example")
            calls.clear()
            yield two_columns(scores.logits), labels, features.flatten(1)


def _log_shares(run: Run) -> Tensor:
    shares = run.adapter.learnt_prior(run.module, run.plan.expected_draws())
    return log_prior(shares.where(shares > 0, shares[shares > 0].min() / 2))
