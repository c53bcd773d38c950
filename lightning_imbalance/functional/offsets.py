"""A logit adjustment whose strength (tau) is tuned on validation data."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lightning_imbalance.functional.decisions import stratified_folds

Objective = Literal["macro_f1", "balanced_accuracy", "accuracy"]
# With calibrated probabilities, taking off the whole prior is best for balanced accuracy. F1 wants some precision too.
EXPECTED_TAU: dict[str, float] = {"macro_f1": 0.5, "balanced_accuracy": 1.0, "accuracy": 0.0}
_TAU_DEVIATION = 1.0
_STEPS = torch.linspace(-2, 2, 41)
_FOLDS, _LOGITS_AT_ONCE = 5, 1 << 15


def expected_offset(correction: Tensor, log_prior: Tensor, objective: Objective) -> Tensor:
    """Give the offset for the tau that theory expects, which serves until there is validation data."""
    return correction - EXPECTED_TAU[objective] * log_prior


def tune_offset(
    logits: Tensor, labels: Tensor, correction: Tensor, log_prior: Tensor, objective: Objective
) -> tuple[Tensor, Tensor]:
    """Tune ``offset = correction - tau * log_prior`` so that ``argmax(logits + offset)`` serves the objective.

    tau is the mean of a grid of values, each weighted by ``exp(m * score / 2)`` and by a Gaussian around the tau that
    theory expects. m is the effective number of examples, ``K ** 2 / sum(1 / n_c)``, which the rare classes govern. So
    thin validation data leaves tau near the expected one.

    Returns:
        The offset, and cross-fitted decisions: each example's under a tau that was tuned without its fold.
    """
    logits, labels, correction, log_prior = (v.detach().cpu() for v in (logits, labels, correction, log_prior))
    taus = EXPECTED_TAU[objective] + _STEPS
    decisions = best_classes(logits, correction - taus[:, None] * log_prior)

    def tuned(rows: Tensor) -> Tensor:
        sizes = torch.bincount(labels[rows])
        if len(sizes := sizes[sizes > 0]) < 2:
            return taus.mean()
        evidence = len(sizes) ** 2 / sizes.reciprocal().sum()
        scores = objective_scores(decisions[:, rows], labels[rows], len(log_prior), objective)
        return (evidence * scores / 2 - (_STEPS / _TAU_DEVIATION) ** 2 / 2).softmax(0) @ taus

    folds = stratified_folds(labels, _FOLDS)
    held_out_taus = torch.stack([tuned(folds != fold) for fold in range(_FOLDS)])
    cross_fitted = best_classes(logits, correction - held_out_taus[:, None] * log_prior).gather(0, folds[None])[0]
    return correction - tuned(folds >= 0) * log_prior, cross_fitted


def best_classes(logits: Tensor, offsets: Tensor) -> Tensor:
    """Give ``argmax(logits + offset)`` for each row of ``offsets``, in chunks that stay in the cache."""
    decisions, step = np.empty((len(offsets), len(logits)), np.int64), max(_LOGITS_AT_ONCE // logits.shape[1], 1)
    for start in range(0, len(logits), step):
        part = logits[start : start + step].float().numpy()
        shifted = np.empty_like(part)
        for own, offset in zip(decisions, offsets.float().numpy(), strict=True):
            np.add(part, offset, out=shifted).argmax(1, out=own[start : start + step])
    return torch.from_numpy(decisions)


def objective_scores(decisions: Tensor, labels: Tensor, num_classes: int, objective: Objective) -> Tensor:
    """Score each row of decisions as scikit-learn does. Macro F1 also counts a class that is only predicted.

    Example:
        >>> objective_scores(torch.tensor([[0, 0, 0], [0, 1, 1]]), torch.tensor([0, 0, 1]), 2, "balanced_accuracy")
        tensor([0.5000, 0.7500])
    """
    if objective == "accuracy":
        return (decisions == labels).float().mean(1)
    blank = torch.zeros(len(decisions), num_classes)
    support = torch.bincount(labels, minlength=num_classes)
    hits = blank.scatter_add(1, decisions, (decisions == labels).float())
    predicted = blank.scatter_add(1, decisions, torch.ones(decisions.shape))
    per_class = hits / support if objective == "balanced_accuracy" else 2 * hits / (support + predicted)
    return per_class.nanmean(1)
