"""Calibration and operating points, fitted on validation data."""

import math
from typing import Literal

import numpy as np
import torch
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn import functional as F

Target = Literal["sensitivity", "specificity", "precision"]

_MOST_LOGITS = 5_000_000  # beyond this, a sample calibrates as well


def helpful_calibration(logits: Tensor, labels: Tensor, correction: Tensor, log_prior: Tensor) -> tuple[float, Tensor]:
    """Give :func:`fit_calibration` if it lowers the held-out log loss by over a standard error, or "no change"."""
    if (stride := math.ceil(logits.numel() / _MOST_LOGITS)) > 1:
        by_class = labels.argsort(stable=True)[::stride]
        logits, labels = logits[by_class], labels[by_class]
    logits, correction, log_prior = (values.detach().cpu().double() for values in (logits, correction, log_prior))
    labels, count = labels.cpu(), 5 if len(labels) < 1000 else 2
    folds, gains = stratified_folds(labels, count), torch.zeros(len(labels), dtype=torch.float64)
    for held_out in (folds == fold for fold in range(count) if len(labels) >= count):
        scale, bias = fit_calibration(logits[~held_out], labels[~held_out], correction, log_prior)
        before, after = (
            F.cross_entropy(own + correction, labels[held_out], reduction="none")
            for own in (logits[held_out], scale * logits[held_out] + bias)
        )
        gains[held_out] = before - after
    gains *= _weights(labels, log_prior)
    if len(labels) >= count and gains.mean() > gains.std() / math.sqrt(len(gains)):
        return fit_calibration(logits, labels, correction, log_prior)
    return 1.0, torch.zeros(len(log_prior))


def stratified_folds(labels: Tensor, count: int) -> Tensor:
    """Deal the rows into folds, class by class and in turn, so that the smallest classes are spread as well."""
    return labels.argsort(stable=True).argsort() % count


@threadpool_limits.wrap(1, "blas")  # between its steps, SciPy's idle threads spin on the cores that torch needs
def fit_calibration(logits: Tensor, labels: Tensor, correction: Tensor, log_prior: Tensor) -> tuple[float, Tensor]:
    """Find the ``scale`` and ``bias`` with which ``softmax(scale * logits + correction + bias)`` fits the labels best.

    The bias is a multiple of ``log_prior`` plus a term for each class. Gaussian priors keep all of them near
    "no change" where the data is thin. Examples are weighted so that the classes have the shares of ``log_prior``.
    """
    weights, doubt = _weights(labels, log_prior), _doubt(labels)
    precisions = torch.tensor([1.0, 1.0] + [4.0] * len(log_prior), dtype=torch.float64)

    def unpack(values: Tensor) -> tuple[Tensor, Tensor]:
        return values[0].exp(), values[1] * log_prior + values[2:]

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        values = torch.from_numpy(point)
        scale, bias = unpack(values)
        log_probabilities = (scale * logits + correction + bias).log_softmax(1)
        surprise = -torch.lerp(log_probabilities.gather(1, labels[:, None])[:, 0], log_probabilities.mean(1), doubt)
        loss = surprise @ weights + precisions @ values.square() / 2
        errors = log_probabilities.exp_().sub_(doubt / len(log_prior))
        errors[torch.arange(len(labels)), labels] -= 1 - doubt
        by_class = weights @ errors
        gradient = torch.cat(
            [(scale * weights @ (errors * logits).sum(1))[None], (by_class @ log_prior)[None], by_class]
        )
        return float(loss) / len(labels), ((gradient + precisions * values) / len(labels)).numpy()

    bounds = [(-5, 5)] + [(None, None)] * (len(precisions) - 1)
    best = minimize(objective, np.zeros(len(precisions)), jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-8)
    scale, bias = unpack(torch.from_numpy(best.x))
    return float(scale), bias.float()


def _weights(labels: Tensor, log_prior: Tensor) -> Tensor:
    weights = (log_prior.exp() / torch.bincount(labels, minlength=len(log_prior)))[labels]
    return weights / weights.mean()


def _doubt(labels: Tensor) -> float:
    """Laplace's rule of succession, as in Platt scaling: rows without an error do not show that there are none."""
    return 2 / (len(labels) + 2)


def fit_threshold(scores: Tensor, is_positive: Tensor, target: Target, value: float) -> float:
    """Choose the threshold that meets a target and gives up the least. A score above it is called positive.

    It lies midway between two scores, so that rounding cannot change a decision. If no threshold reaches a
    precision, the most precise is taken.

    Example:
        >>> scores, is_positive = torch.tensor([1.0, 2, 3, 4]), torch.tensor([False, True, False, True])
        >>> fit_threshold(scores, is_positive, "sensitivity", 1.0), fit_threshold(scores, is_positive, "precision", 0.9)
        (1.5, 3.5)
    """
    from sklearn.metrics import roc_curve  # slow to import, and needed only with a target

    positives, negatives = int(is_positive.sum()), int((~is_positive).sum())
    alarm_rate, recall, edges = roc_curve(is_positive.numpy(), scores.double().numpy(), drop_intermediate=False)
    hits, alarms = np.rint(recall * positives), np.rint(alarm_rate * negatives)
    precision = hits / np.maximum(hits + alarms, 1)
    reached = {"sensitivity": hits / positives, "specificity": 1 - alarms / negatives, "precision": precision}[target]
    allowed = np.flatnonzero(reached >= min(value, reached.max()) - 1e-12)
    # Of those, take the fewest false alarms and then the most hits, or for the other targets the reverse.
    keys = (-hits[allowed], alarms[allowed]) if target == "sensitivity" else (alarms[allowed], -hits[allowed])
    chosen = allowed[np.lexsort(keys)[0]]
    edges = np.concatenate([[edges[1] + 2], edges[1:], [edges[-1] - 2]])
    return float(edges[chosen] + edges[chosen + 1]) / 2


def examples_to_support(value: float) -> float:
    """Count the examples that must all be right to show, with 95% confidence, a rate of ``value`` or more.

    Example:
        >>> examples_to_support(0.95)
        59
    """
    return math.ceil(math.log(0.05) / math.log(value)) if value < 1 else math.inf
