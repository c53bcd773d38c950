"""Packs the texts of a padded batch into fewer rows, so that the encoder spends no time on padding."""

import math

import numpy as np
import torch
from torch import Tensor

from lightning_imbalance.functional.ragged import concatenated_ranges, length_mask

_ATTENTION_COST = 1 / 1500  # what each position of a row's width adds to the cost of a token, roughly


def place_sequences(lengths: list[int]) -> tuple[list[int], int, int]:
    """Give each sequence's start in a flattened grid, and the grid's rows and width.

    Sequences go longest first into the emptiest row. Wider rows leave smaller gaps but make attention dearer, so
    a few row counts are tried.

    Example:
        >>> place_sequences([4, 1, 3])
        ([0, 7, 4], 2, 4)
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    most = math.ceil(sum(lengths) / max(lengths[order[0]], 1))
    layouts = []
    for rows in {max(count, 1) for count in (most, most - 1, most // 2, most // 3)}:
        fill = np.zeros(rows, dtype=np.int64)
        places = [(0, 0)] * len(lengths)
        for index in order:
            row = int(fill.argmin())
            places[index] = row, int(fill[row])
            fill[row] += lengths[index]
        width = int(fill.max())
        layouts.append((rows * width * (1 + width * _ATTENTION_COST), rows, width, places))
    _, rows, width, places = min(layouts)
    return [row * width + column for row, column in places], rows, width


def pack(input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
    """Pack a right-padded batch. One that is padded otherwise, or has no padding to lose, gives an empty dict.

    Returns:
        ``packed_ids``, with ``packed_positions`` that restart at each text and ``packed_texts`` that say whose each
        token is (-1 for a gap); and ``packed_index``, which leads from each place of the padded batch to its token.
    """
    real = attention_mask.bool()
    lengths = real.sum(1)
    if real.all() or not torch.equal(real, length_mask(lengths, real.shape[1])):
        return {}
    starts, rows, width = place_sequences(lengths.tolist())
    slots = concatenated_ranges(torch.tensor(starts), lengths)
    texts, positions = real.nonzero(as_tuple=True)

    def grid(values: Tensor, gap: int) -> Tensor:
        return values.new_full((rows * width,), gap).index_copy_(0, slots, values).view(rows, width)

    return {
        "packed_ids": grid(input_ids[real], 0),
        "packed_positions": grid(positions, 0),
        "packed_texts": grid(texts, -1),
        "packed_index": torch.zeros_like(input_ids, dtype=torch.long).masked_scatter_(real, slots),
    }
