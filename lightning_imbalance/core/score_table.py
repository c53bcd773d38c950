"""What a model gave for the rows of a data set."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class ScoreTable(NamedTuple):
    """Logits and labels by row, on the CPU.

    Attributes:
        rows: The number of each row in its data set or loader.
        logits: ``(rows, classes)``. A binary model's single logit is given as two.
        labels: The class id of each row, or for multi-label data a boolean for each label.
        extra: Whatever else was kept for each row, such as its features.
    """

    rows: Tensor
    logits: Tensor
    labels: Tensor
    extra: Tensor

    @classmethod
    def of_batch(cls, rows: Tensor, logits: Tensor, labels: Tensor, extra: Tensor | None = None) -> "ScoreTable":
        """Keep a batch's first ``len(rows)`` rows. Any further ones are the repeats with which DDP pads a shard."""
        values = (
            logits.float(),
            labels.long() if labels.ndim == 1 else labels,
            (logits[:, :0] if extra is None else extra).float(),
        )
        return cls(rows, *(column[: len(rows)].to("cpu", copy=True) for column in values))

    @classmethod
    def joined(cls, tables: Sequence["ScoreTable"]) -> "ScoreTable":
        """Join batches, or the tables of all ranks, in the order of the rows. Rows without a class are left out."""
        whole = cls(*map(torch.cat, zip(*tables, strict=True)))
        order = whole.rows.argsort(stable=True)
        if whole.labels.ndim == 1:
            order = order[((whole.labels >= 0) & (whole.labels < whole.logits.shape[1]))[order]]
        return cls(*(column[order] for column in whole))
