"""Scores for active learning. Word-level inputs are ``(batch, words)``, with the real words first."""

import torch
from torch import Tensor


def token_uncertainty(probabilities: Tensor) -> Tensor:
    """DDSUD's ``-log max_c p_c``."""
    return -probabilities.amax(-1).clamp(min=1e-30).log()


def entropy(probabilities: Tensor) -> Tensor:
    """The entropy over the last dimension."""
    return torch.special.entr(probabilities).sum(-1)


def span_means(values: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """Average each row from its start to just before its end."""
    positions = torch.arange(values.shape[1], device=values.device)
    inside = (positions >= starts[:, None]) & (positions < ends[:, None])
    return values.where(inside, 0).sum(1) / (ends - starts).clamp(min=1)


def pointer_spans(uncertainty: Tensor, lengths: Tensor, min_length: int) -> tuple[Tensor, Tensor]:
    """Find DDSUD's subsequences, as starts and ends.

    The head moves right while that raises the span's mean, then the tail left likewise, down to ``min_length``.
    Dropping a word raises the mean exactly when the word is below it, so every step can be judged at once.

    Example:
        >>> spans = pointer_spans(torch.tensor([[0.0, 0.1, 0.9, 0.8, 0.0]]), torch.tensor([5]), min_length=2)
        >>> [int(bound) for bound in spans]
        [2, 4]
    """
    positions = torch.arange(uncertainty.shape[1], device=uncertainty.device)
    left = lengths[:, None] - positions  # the span's length with its head here
    values = uncertainty.where(left > 0, 0)
    head_moves = (values * left < values.flip(1).cumsum(1).flip(1)) & (left > min_length)
    starts = head_moves.long().cumprod(1).sum(1)
    kept = positions + 1 - starts[:, None]  # the span's length with its tail here
    tail_moves = (values * kept < values.where(kept > 0, 0).cumsum(1)) & (kept > min_length)
    ends = len(positions) - (tail_moves | (left <= 0)).flip(1).long().cumprod(1).sum(1)
    return starts, ends


def ends_uncertainty(uncertainty: Tensor, lengths: Tensor, size: int) -> Tensor:
    """The larger of the means of the first and of the last ``size`` words (DDSUD's eq. 4)."""
    head = span_means(uncertainty, torch.zeros_like(lengths), lengths.clamp(max=size))
    return head.maximum(span_means(uncertainty, (lengths - size).clamp(min=0), lengths))


def densest_spans(values: Tensor, lengths: Tensor, overhead: float, longest: int) -> tuple[Tensor, Tensor, Tensor]:
    """Find each row's span with the highest ``sum(values) / (length + overhead)``: that ratio, its start and its end.

    Example:
        >>> found = densest_spans(torch.tensor([[0.0, 3, 0, 3, 0]]), torch.tensor([5]), overhead=3, longest=4)
        >>> [value.item() for value in found]
        [1.0, 1, 4]
    """
    sums = torch.nn.functional.pad(values.cumsum(1), (1, longest)).unfold(1, longest + 1, 1)
    widths = torch.arange(1, longest + 1, device=values.device)
    ends = torch.arange(sums.shape[1], device=values.device)[:, None] + widths
    ratios = ((sums[..., 1:] - sums[..., :1]) / (widths + overhead)).where(ends <= lengths[:, None, None], -torch.inf)
    best, place = ratios.flatten(1).max(1)
    return best, place // longest, ends.flatten()[place]


def unit_vectors(embeddings: Tensor) -> Tensor:
    """Scale each row to length 1."""
    return torch.nn.functional.normalize(embeddings.float(), dim=1)


def diversity(embeddings: Tensor, labelled_mean: Tensor) -> Tensor:
    """One less the mean cosine to the labelled set, given the mean of its :func:`unit_vectors`."""
    return 1 - (unit_vectors(embeddings) * labelled_mean).sum(1)


def min_max(values: Tensor) -> Tensor:
    """Scale to ``[0, 1]``. Equal values give zeros."""
    low, high = values.aminmax()
    return (values - low) / (high - low) if high > low else torch.zeros_like(values)


def blend(uncertainty: Tensor, diversities: Tensor, beta: float) -> Tensor:
    """DDSUD's ``Q = beta D + (1 - beta) S``, with D and S each scaled over the pool."""
    return beta * min_max(diversities) + (1 - beta) * min_max(uncertainty)
