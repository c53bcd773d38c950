"""Weights, margins and offsets that follow from the sizes of the classes. An empty class never gets the advantage."""

import torch
from torch import Tensor


def _without_empty(counts: Tensor) -> Tensor:
    """Treat an empty class like the largest, so that it sets no scale."""
    return torch.where(counts > 0, counts, counts.max().clamp(min=1)).float()


def frequency_weights(counts: Tensor, alpha: Tensor | float = 1.0) -> Tensor:
    """WSFSA's ``w_c = (N / n_c) ** alpha``, divided by its maximum.

    Example:
        >>> frequency_weights(torch.tensor([40, 10])).tolist()
        [0.25, 1.0]
    """
    weights = (counts.sum().clamp(min=1) / _without_empty(counts)) ** alpha
    return weights / weights.max()


def class_balanced_weights(counts: Tensor, beta: float = 0.9999) -> Tensor:
    """The inverse effective number of examples, ``(1 - beta) / (1 - beta ** n_c)``, scaled to a mean of 1."""
    weights = 1 / (1 - beta ** _without_empty(counts).cpu().double())
    return (weights / weights.mean()).float().to(counts.device)


def ldam_margins(counts: Tensor, largest: float = 0.5) -> Tensor:
    """LDAM's margins, proportional to ``n_c ** -0.25``.

    Example:
        >>> ldam_margins(torch.tensor([16, 1])).tolist()
        [0.25, 0.5]
    """
    return largest * frequency_weights(counts, 0.25)


def log_prior(counts: Tensor) -> Tensor:
    """The logarithm of each class's share, less its mean, which no softmax notices. Equal shares give zeros."""
    logs = _without_empty(counts).log()
    return logs - logs.mean()


def frequency_groups(counts: Tensor) -> dict[str, Tensor]:
    """Divide the classes into the most frequent 20% (head), the middle 60% (body) and the rarest 20% (tail).

    Head and tail have one class at the least.
    """
    order = counts.argsort(descending=True, stable=True)
    edge = max(len(counts) // 5, 1)
    return {"head": order[:edge], "body": order[edge:-edge], "tail": order[-edge:]}
