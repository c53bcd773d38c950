"""Prediction histories. A history is shaped ``(slots, examples)``, with the newest prediction in the last slot."""

import math

import torch
from torch import Tensor

EMPTY = -1
"""A slot that holds no prediction."""


def push_predictions(history: Tensor, predicted: Tensor, window: int | None) -> Tensor:
    """Add one epoch's predictions and keep the last ``window``. An example predicted ``EMPTY`` keeps what it had.

    Example:
        >>> push_predictions(torch.tensor([[0, 0], [1, 1]]), torch.tensor([2, EMPTY]), window=2).tolist()
        [[1, 0], [2, 1]]
    """
    slots = min(len(history) + 1, window or len(history) + 1)
    shifted = torch.cat([history[len(history) + 1 - slots :], predicted.to(history.dtype)[None]])
    unseen = (predicted.reshape(len(predicted), -1)[:, 0] == EMPTY).nonzero()[:, 0]
    for age in range(1, slots + 1):
        shifted[-age, unseen] = history[-age, unseen] if age <= len(history) else EMPTY
    return shifted


def history_uncertainty(history: Tensor, num_classes: int, labels: Tensor | None = None) -> Tensor:
    """Normalised entropy of each example's predictions (SABI's eq. 5 to 7).

    With ``labels``, only wrong predictions add to the entropy, as in SAB. Without, all do, as in Recency Bias.
    The sum over classes is taken over slots instead, ``-sum_slots log(p_slot) / filled``, so the cost does not
    depend on the number of classes.

    Example:
        >>> history = torch.tensor([[0, 1, 0], [0, 1, 1]])
        >>> history_uncertainty(history, 2, labels=torch.tensor([0, 0, 0])).tolist()
        [0.0, 0.0, 0.5]
    """
    entropy = torch.zeros(history.shape[1], dtype=torch.float64)
    if num_classes < 2:
        return entropy
    right = None if labels is None else labels.to(history.dtype)
    for start in range(0, history.shape[1], _CHUNK):
        part = slice(start, start + _CHUNK)
        entropy[part] = _entropy(history[:, part], None if right is None else right[part])
    return entropy.div_(math.log(num_classes))


_CHUNK = 1 << 15  # examples at a time, so that the temporaries stay in the processor's cache


def _entropy(history: Tensor, labels: Tensor | None) -> Tensor:
    counted = history != EMPTY
    filled = counted.sum(0, dtype=torch.int16).clamp_(min=1)
    if labels is not None:
        counted &= history != labels
    matches = torch.zeros_like(history, dtype=torch.int16)
    for slot in history:
        matches += history == slot
    surprise = filled.double().div(matches).log_().mul_(counted)
    return surprise.sum(0).div_(filled)


def merge_moments(moments: Tensor, index: Tensor, values: Tensor) -> Tensor:
    """Add ``values`` of the examples ``index`` to running moments, whose rows are count, mean and variance."""
    count, mean, variance = moments.double()
    offsets = values.double() - mean[index]
    total = count + torch.bincount(index, minlength=len(count))
    shift = torch.bincount(index, offsets, len(count)) / total.clamp(min=1)
    squares = count * variance + torch.bincount(index, offsets.square(), len(count))
    merged = (squares / total.clamp(min=1) - shift.square()).clamp(min=0)
    return torch.stack([total, mean + shift, merged]).to(moments.dtype)
