"""Has a user's module inspected for what a run needs, and says what was found or what to give instead."""

import torch
from lightning.pytorch.utilities import rank_zero_info

from lightning_imbalance.callbacks.run import Run
from lightning_imbalance.core.adapter import ModelAdapter
from lightning_imbalance.core.stream_plan import StreamPlan
from lightning_imbalance.core.targets import Targets
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.integration.inspection import Inspection


def inspect_module(run: Run) -> ModelAdapter:
    """Give the adapter of a module that has none of its own, or refuse the module."""
    targets, labels_given = run.plan.available, run.given("labels") is not None
    inspection = Inspection(
        run.trainer, run.loading.planned, run.plan, run.given("logits"), run.loading.named.whole_batch
    )
    adapter = inspection.adapter
    inspection.find_training_logits()
    if targets.are_tags:
        return adapter
    weights = run.given("loss_weights")
    if "labels" in run.needs and not (labels_given and weights is not None):
        is_measured = inspection.measure_loss(may_relabel=not labels_given, at_last_layer="decision" in run.needs)
        if not (is_measured or (labels_given and "decision" not in run.needs) or _has_one_class(targets)):
            raise ConfigurationError(_unproved(inspection, "decision" in run.needs)) from inspection.failure
    if weights is not None:
        adapter.loss_weights = _checked(weights, len(targets.class_counts))
    elif isinstance(run.plan, StreamPlan):
        adapter.loss_weights = _for_all_classes(adapter, targets)
    if "scoring" in run.needs:
        inspection.find_head()
    if "decision" in run.needs and not (adapter.biases or inspection.last_layer_moves_logits()):
        cause = "no bias or last layer moves them" if adapter.training_logits else adapter.why_no_logits
        raise ConfigurationError(
            f"Rebalance cannot put its decision into the logits: {cause}. Have one submodule return them and name it "
            "with `logits=`, or pass `objective=None` to leave the decision alone."
        )
    return adapter


def announce(run: Run) -> None:
    """Say what the run takes the labels, the loss and the logits to be."""
    adapter, counts = run.adapter, run.plan.examples.class_counts
    if run.plan.available.are_tags:
        return
    if "labels" in run.needs:
        where = "".join(f"[{key!r}]" for key in adapter.batch_field or ())
        where = "as given" if run.given("labels") is not None or not where else f"batch{where}"
        where += ", renumbered as the loss receives them" if adapter.label_map is not None else ""
        kind, least = "labels, any number a row," if adapter.multi_label else "classes", counts[counts > 0].min()
        sizes = f"{int((counts > 0).sum()):,} {kind} of {int(least):,} to {int(counts.max()):,} rows"
        sizes = "counted as they pass" if isinstance(run.plan, StreamPlan) else sizes
        rank_zero_info(f"Labels: {where}; {sizes}. {_loss_in_words(adapter)}")
    if (source := adapter.training_logits) is not None and run.needs - {"labels"}:
        head = f", whose head is {adapter.heads[0]!r}" if adapter.heads else ""
        rank_zero_info(f"Logits: the output of {source.name or 'forward'!r}{head}.")


def _loss_in_words(adapter: ModelAdapter) -> str:
    if adapter.loss_weights is None:
        return "The loss's class weights could not be measured."
    if (ratio := adapter.weight_ratio) > 1:
        return f"The loss weights one class {ratio:.3g} times as much as another."
    return "The loss weights all classes alike."


def _checked(weights: list[float], num_classes: int) -> torch.Tensor:
    checked = torch.as_tensor(weights).float().cpu().flatten()
    if len(checked) < num_classes or not ((checked > 0) & checked.isfinite()).all():
        raise ConfigurationError(f"`loss_weights` needs a number above 0 for each of the {num_classes} classes.")
    return checked


def _for_all_classes(adapter: ModelAdapter, first: Targets) -> torch.Tensor | None:
    """A stream's first rows may lack some classes, whose weights then cannot be measured."""
    if adapter.weight_ratio > 1 and int((first.class_counts > 0).sum()) < max(adapter.width, 2):
        raise ConfigurationError(
            "The loss has class weights, and the stream's first rows lack some classes. Pass `loss_weights=`."
        )
    return adapter.loss_weights if adapter.weight_ratio > 1 else torch.ones(max(adapter.width, 2))


def _has_one_class(targets: Targets) -> bool:
    return not targets.are_sets and len(targets.labels.unique()) < 2


def _unproved(inspection: Inspection, needs_weights: bool) -> str:
    if inspection.adapter.multi_label and inspection.failure is None:
        return (
            "The targets are multi-label rows of zeros and ones, but the loss does not judge each of them by itself. "
            "Use a binary cross-entropy, or single-label targets with a softmax. If the step mixes its examples, pass "
            "`labels=` with every row's zeros and ones, and to Rebalance `loss_weights=` with each label's pos_weight."
        )
    cause = (
        "No single field of the data set is what the loss receives as its classes. Is this a regression, or a loss "
        "without logits?"
        if inspection.failure is None
        else f"A trial of training_step, to see which classes the loss receives, raised {inspection.failure!r}."
    )
    weights = ", and `loss_weights=` with the loss's weight for each class" if needs_weights else ""
    return f"{cause} If the rows do have classes, pass `labels=` with the class id of every row{weights}."
