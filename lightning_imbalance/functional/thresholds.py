"""A threshold and a calibration for each label of a multi-label model, fitted on validation data."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_imbalance.functional.offsets import EXPECTED_TAU, Objective

_STEP, _REACH = 0.05, 240  # the thresholds that are tried lie up to 12 to either side of the expected one
_SHARED_DEVIATION, _TAU_DEVIATION, _OWN_DEVIATION = 3.0, 0.5, 0.5
_FOLDS = 5
_MOST_LOGITS = 2_000_000  # beyond this, a sample calibrates as well


def tune_thresholds(
    logits: Tensor, labels: Tensor, correction: Tensor, log_odds: Tensor, objective: Objective
) -> tuple[Tensor, Tensor]:
    """Tune an offset for each label, so that ``logits + offset > 0`` serves the objective.

    All labels share a threshold ``shift + tau * log_odds`` on the corrected logits. Each label's own is the mean of
    a grid, weighted by ``exp(positives * score / 2)`` and by a Gaussian around the shared one. So a label with few
    positives stays near that.

    Returns:
        The offsets, and cross-fitted decisions: each example's under offsets that were tuned without its fold.
    """
    logits, labels, correction, log_odds = (v.detach().cpu() for v in (logits, labels, correction, log_odds))
    expected = correction - EXPECTED_TAU[objective] * log_odds
    margins, folds, width = logits.float() + expected, torch.arange(len(labels)) % _FOLDS, labels.shape[1]
    grid = _STEP * torch.arange(-_REACH, _REACH + 1)
    cells = ((2 * folds[:, None] + labels.long()) * width + torch.arange(width)) * (len(grid) + 1)
    cells += torch.bucketize(margins.nan_to_num(), grid)
    histograms = torch.bincount(cells.flatten(), minlength=_FOLDS * 2 * width * (len(grid) + 1))
    histograms = histograms.view(_FOLDS, 2, width, -1)
    whole, centred = histograms.sum(0), log_odds - log_odds.mean()
    held_out = torch.stack([_thresholds(whole - own, grid, centred, objective) for own in histograms])
    return expected - _thresholds(whole, grid, centred, objective), margins > held_out[folds]


def _thresholds(histogram: Tensor, grid: Tensor, log_odds: Tensor, objective: Objective) -> Tensor:
    """``histogram`` counts the negatives and the positives of each label between the thresholds of the grid."""
    negatives, positives = totals = histogram.sum(2, keepdim=True)
    false_alarms, hits = totals - histogram.cumsum(2)[..., :-1]
    scores = _scores(hits, false_alarms, positives, negatives, objective).nan_to_num()
    sizes = positives.minimum(negatives)[:, 0].float()
    if not (judged := sizes > 0).any():
        return torch.zeros(len(sizes))
    taus = torch.linspace(-1, 1, 21)
    places = torch.arange(len(grid)) + (taus[:, None, None] * log_odds[judged, None] / _STEP).round().long()
    shared = torch.stack([scores[judged].gather(1, own.clamp(0, len(grid) - 1)).mean(0) for own in places])
    evidence = judged.sum() ** 2 / sizes[judged].reciprocal().sum()
    weights = evidence * shared - (taus[:, None] / _TAU_DEVIATION) ** 2 - (grid / _SHARED_DEVIATION) ** 2
    weights = (weights / 2).flatten().softmax(0).view_as(shared)
    centres = weights.sum(0) @ grid + weights.sum(1) @ taus * log_odds
    return ((sizes[:, None] * scores - ((grid - centres[:, None]) / _OWN_DEVIATION) ** 2) / 2).softmax(1) @ grid


def set_score(decisions: Tensor, labels: Tensor, objective: Objective) -> float:
    """Give the mean over the labels of each one's F1, balanced accuracy or accuracy."""
    labels = labels.bool()
    counts = (decisions & labels).sum(0), (decisions & ~labels).sum(0), labels.sum(0), (~labels).sum(0)
    return float(_scores(*counts, objective).nanmean())


def _scores(hits: Tensor, false_alarms: Tensor, positives: Tensor, negatives: Tensor, objective: Objective) -> Tensor:
    if objective == "macro_f1":
        return 2 * hits / (hits + false_alarms + positives).clamp(min=1)
    if objective == "balanced_accuracy":
        return (hits / positives + 1 - false_alarms / negatives) / 2
    return (hits + negatives - false_alarms) / (positives + negatives)


def helpful_set_calibration(logits: Tensor, labels: Tensor, correction: Tensor) -> tuple[float, Tensor]:
    """Fit ``sigmoid(scale * logits + correction + bias)``, if that clearly lowers the log loss on held-out rows."""
    stride = math.ceil(logits.numel() / _MOST_LOGITS)
    logits, labels, correction = (v.detach().cpu().double() for v in (logits[::stride], labels[::stride], correction))
    gains = torch.zeros(len(labels), dtype=torch.float64)
    for own, other in ((slice(0, None, 2), slice(1, None, 2)), (slice(1, None, 2), slice(0, None, 2))):
        scale, bias = _fit_calibration(logits[other], labels[other], correction)
        before, after = (
            F.binary_cross_entropy_with_logits(values + correction, labels[own], reduction="none").sum(1)
            for values in (logits[own], scale * logits[own] + bias)
        )
        gains[own] = before - after
    if len(gains) > 1 and gains.mean() > gains.std() / math.sqrt(len(gains)):
        return _fit_calibration(logits, labels, correction)
    return 1.0, torch.zeros(len(correction))


@torch.inference_mode(False)
@torch.enable_grad()
def _fit_calibration(logits: Tensor, labels: Tensor, correction: Tensor) -> tuple[float, Tensor]:
    """The bias is a shared term plus one for each label. Gaussian priors hold them where the data is thin."""
    logits, correction, size = logits.clone(), correction.clone(), max(len(labels), 1)
    targets = labels.lerp(1 - labels, 1 / (size + 2))  # rows without an error do not show that there are none
    # Each term in units of its own uncertainty, or the rare labels' would take hundreds of steps.
    units = torch.cat([(1 + labels.sum()).expand(2), 1 + labels.sum(0)]).rsqrt()
    point = torch.zeros(len(units), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([point], max_iter=60, tolerance_change=1e-4, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        values = point * units
        calibrated = values[0].exp() * logits + correction + values[1] + values[2:]
        total = F.binary_cross_entropy_with_logits(calibrated, targets, reduction="sum") + values.square().sum() / 2
        total.backward()
        return total

    optimizer.step(loss)
    values = point.detach() * units
    return float(values[0].exp()), (values[1] + values[2:]).float()
