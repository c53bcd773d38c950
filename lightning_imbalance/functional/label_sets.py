"""Sets of labels, packed 15 to an int16 code. No code is negative, so a history can mark an empty slot with -1."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_imbalance.functional.history import EMPTY

_BITS = 15
_CODES_AT_ONCE = 1 << 17  # bounds the temporaries, however many rows there are


def pack_sets(has_label: Tensor) -> Tensor:
    """Turn a ``(rows, labels)`` table of booleans into codes.

    Example:
        >>> pack_sets(torch.tensor([[True, False, True]])).tolist()
        [[5]]
    """
    bits = F.pad(has_label.short(), (0, -has_label.shape[-1] % _BITS)).unflatten(-1, (-1, _BITS))
    return (bits << _places(bits)).sum(-1, dtype=torch.int16)


def unpack_sets(codes: Tensor, num_labels: int | None = None) -> Tensor:
    """Undo :func:`pack_sets`."""
    return (codes[..., None] >> _places(codes) & 1).bool().flatten(-2)[..., :num_labels]


def label_pairs(codes: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Give the row and the label of every label that a row has, some rows at a time."""
    for part in _parts(codes):
        rows, columns = codes[part].nonzero().unbind(1)
        owners, bits = unpack_sets(codes[part][rows, columns, None]).nonzero().unbind(1)
        yield part.start + rows[owners], _BITS * columns[owners] + bits


def set_uncertainty(history: Tensor, labels: Tensor, count_correct: bool = False) -> Tensor:
    """Give each row's uncertainty: that of its least certain label, taken as two classes in SABI's eq. 5 to 7.

    Args:
        history: ``(slots, rows, codes)`` predictions.
        labels: ``(rows, codes)`` true labels.
        count_correct: Let right predictions add to the entropy too.
    """
    uncertainty = torch.zeros(len(labels), dtype=torch.float64)
    for part in _parts(labels):
        filled = history[:, part] != EMPTY
        mistakes = (history[:, part] ^ labels[part]) * filled
        rows, columns = mistakes.amax(0).nonzero().unbind(1)
        counts = sum(unpack_sets(slot[rows, columns, None]).short() for slot in mistakes)
        wrong = counts / filled[:, rows, :1].sum(0, dtype=torch.float64)
        entropy = torch.special.entr(wrong) + count_correct * torch.special.entr(1 - wrong)
        uncertainty[part].scatter_reduce_(0, rows, entropy.amax(1) / math.log(2), "amax")
    return uncertainty


def log_odds(counts: Tensor) -> Tensor:
    """Give each label's log-odds from two rows: the examples without it, and those with it."""
    return counts.float().clamp(min=0.5).log().diff(dim=0)[0]


def _places(like: Tensor) -> Tensor:
    return torch.arange(_BITS, dtype=torch.int16, device=like.device)


def _parts(codes: Tensor) -> Iterator[slice]:
    rows = max(_CODES_AT_ONCE // codes.shape[1], 1)
    return (slice(start, start + rows) for start in range(0, len(codes), rows))
