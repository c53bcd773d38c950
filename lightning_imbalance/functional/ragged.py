"""Sequences of different lengths, stored end to end."""

import torch
from torch import Tensor


def length_mask(lengths: Tensor, width: int | None = None) -> Tensor:
    """Mark the first ``lengths[i]`` positions of each row."""
    width = int(lengths.max()) if width is None else width
    return torch.arange(width, device=lengths.device) < lengths[:, None]


def starts_of(lengths: Tensor) -> Tensor:
    """Find where each sequence begins."""
    return lengths.cumsum(0) - lengths


def concatenated_ranges(starts: Tensor, lengths: Tensor) -> Tensor:
    """Join ``range(start, start + length)`` for every pair.

    Example:
        >>> concatenated_ranges(torch.tensor([5, 0]), torch.tensor([2, 3])).tolist()
        [5, 6, 0, 1, 2]
    """
    shifts = (starts - starts_of(lengths)).repeat_interleave(lengths)
    return shifts + torch.arange(len(shifts), device=shifts.device)
